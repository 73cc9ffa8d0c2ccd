"""Finds, creates and migrates a SQLite store."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
from collections.abc import Collection, Iterator

from stormsail.errors import SettingError, StoreError
from stormsail.store.database import migrations, refuse_newer
from stormsail.store.sqlite.connection import SqliteConnection, connect
from stormsail.store.sqlite.presence import Presence

_BUSY = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL}
_DOWN = {
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_NOMEM,
}

# Closing any descriptor of a file drops all of this process's locks on it, so no engine may have one yet.
_creating = threading.Lock()


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class SqliteDatabase:
    def __init__(self, url: str) -> None:
        location, _, options = url.removeprefix("sqlite://").partition("?")
        if location and (not location.startswith("/") or location == "/"):
            raise SettingError(
                "a SQLite URL is sqlite:///relative.db, sqlite:////absolute.db or sqlite:///:memory:; "
                "count the slashes"
            )
        if options not in ("", "shared=true"):
            raise SettingError(f"a SQLite URL takes only the option shared=true, not {options!r}")
        self.in_memory = location in ("", "/:memory:")
        self.path = ":memory:" if self.in_memory else os.path.abspath(os.path.expanduser(location[1:]))
        self.url = f"sqlite:///{self.path}{options and '?'}{options}"
        self._shared = bool(options)
        self._memory: sqlite3.Connection | None = None
        self._presence = Presence(self.path)

    def __str__(self) -> str:
        return self.path

    def prepare(self) -> None:
        try:
            if self.in_memory:
                self._memory = connect(self.path)
                self._migrate(self._memory)
            else:
                self._create_private_file()
                with contextlib.closing(connect(self.path)) as sqlite:
                    self._migrate(sqlite)
        except (sqlite3.Error, OSError) as error:
            if _code(error) in _BUSY:
                raise
            raise StoreError(
                f"{self} cannot be opened as a store: {error}; name a new file, or one of Stormsail's, "
                "in a folder that exists and can be written"
            ) from error

    def _create_private_file(self) -> None:
        # Sensitive values are stored whole. SQLite gives its other files this one's permissions.
        with _creating, contextlib.suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))

    def _migrate(self, sqlite: sqlite3.Connection) -> None:
        scripts = migrations("sqlite")
        version = self._version(sqlite, len(scripts))
        sqlite.execute("PRAGMA journal_mode = WAL")
        if version == len(scripts):
            return
        with sqlite:
            sqlite.execute("BEGIN IMMEDIATE")
            # Another process may have got here first.
            for script in scripts[self._version(sqlite, len(scripts)) :]:
                for statement in _statements(script):
                    sqlite.execute(statement)
            sqlite.execute("CREATE TABLE IF NOT EXISTS stormsail_format (version INTEGER NOT NULL)")
            sqlite.execute("DELETE FROM stormsail_format")
            sqlite.execute("INSERT INTO stormsail_format VALUES (?)", [len(scripts)])

    def _version(self, sqlite: sqlite3.Connection, known: int) -> int:
        tables = {name for (name,) in sqlite.execute("SELECT name FROM sqlite_master")}
        if "stormsail_format" in tables:
            found: int = sqlite.execute("SELECT version FROM stormsail_format").fetchone()[0]
            refuse_newer(self, found, known)
            return found
        if tables and not self._shared:
            raise StoreError(
                f"{self} is another program's database; name a new file, or add ?shared=true to the URL "
                "to keep Stormsail's tables beside your own"
            )
        return 0

    def connect(self) -> SqliteConnection:
        return SqliteConnection(self.path, self._memory)

    def retry_delay(self, error: Exception, failures: int) -> float | None:
        if _code(error) in _BUSY:
            return 0.001
        return min(0.01 * failures, 0.5) if _code(error) in _DOWN else None

    def announce(self, worker: str) -> None:
        if not self.in_memory:
            self._presence.announce(worker)

    def known_dead(self, workers: Collection[str]) -> list[str]:
        return [worker for worker in workers if self._presence.is_dead(worker)]

    def tidy(self, owners: Collection[str]) -> None:
        if not self.in_memory:
            for worker in self.known_dead(set(self._presence.listed()) - set(owners)):
                self._presence.forget(worker)

    def close(self) -> None:
        self._presence.close()
        if self._memory is not None:
            self._memory.close()


def _statements(script: str) -> Iterator[str]:
    """One at a time, since executescript would commit the transaction."""
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
