"""What a database must provide. All else in this package is written once, on top of it."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping
from importlib import resources
from typing import Any, Protocol, runtime_checkable

from stormsail.errors import SettingError, StoreError
from stormsail.store.records import RunRow


class Connection(Protocol):
    """Used by one thread at a time. It reconnects by itself on the `begin` that follows a failure."""

    def begin(self, *, writing: bool) -> None:
        """A reading transaction sees one snapshot."""

    def commit(self) -> None: ...

    def rollback(self) -> None:
        """Never raises."""

    def run(self, query: str, /, **parameters: Any) -> list[Any]:
        """The rows of a named query from the .sql files. A parameter may be a list, or a list of rows."""

    def has_news(self) -> bool:
        """Whether another connection may have written since the last call. It must be cheap."""

    def close(self) -> None: ...


@runtime_checkable
class Database(Protocol):
    """Building one does no I/O. Its `str` is fit for a log: it holds no password."""

    in_memory: bool
    url: str

    def prepare(self) -> None:
        """Create or migrate the store. Raises StoreError, having changed nothing, if it is not ours."""

    def connect(self) -> Connection: ...

    def retry_delay(self, error: Exception, failures: int) -> float | None:
        """Seconds until a transaction is worth trying again, or None if it will always fail."""

    def announce(self, worker: str) -> None:
        """Begin whatever lets `known_dead` see that this worker lives."""

    def known_dead(self, workers: Collection[str]) -> list[str]:
        """Those that have surely ended, so that nobody need wait for their leases."""

    def tidy(self, owners: Collection[str]) -> None:
        """Remove what dead workers announced, except for these, whose runs have yet to be freed."""

    def close(self) -> None: ...


def database_at(url: str) -> Database:
    if not isinstance(url, str):
        raise SettingError(f"the store must be a URL such as 'sqlite:///runs.db', not {url!r}")
    scheme, separator, _ = url.partition("://")
    if separator and scheme == "sqlite":
        from stormsail.store.sqlite import SqliteDatabase

        return SqliteDatabase(url)
    # Only the scheme is quoted, since the rest may hold a password.
    problem = f"has the unknown scheme {scheme[:20]!r}" if separator else "has no scheme"
    raise SettingError(f"the store URL {problem}; use 'sqlite:///runs.db'")


@functools.cache
def named_queries(dialect: str) -> Mapping[str, str]:
    """The shared queries, and over them the dialect's own."""
    folder = resources.files("stormsail.store")
    queries: dict[str, str] = {}
    for place in (folder / "queries", folder / dialect):
        for file in place.iterdir():
            if file.name.endswith(".sql"):
                parts = re.split(r"^-- name: (\w+).*$", file.read_text("utf-8"), flags=re.MULTILINE)
                queries.update(zip(parts[1::2], parts[2::2], strict=True))
    columns = ", ".join(RunRow.__struct_fields__)
    return {
        name: re.sub(r"--.*", "", sql).strip().replace("{run_columns}", columns)
        for name, sql in queries.items()
    }


def migrations(dialect: str) -> list[str]:
    """In order. A store's format version is the number of these that it has had."""
    files = (resources.files("stormsail.store") / dialect / "migrations").iterdir()
    return [file.read_text("utf-8") for file in sorted(files, key=lambda file: file.name)]


def refuse_newer(database: Database, found: int, known: int) -> None:
    if found > known:
        raise StoreError(
            f"{database} has store format {found}, and this Stormsail knows formats up to {known}; "
            "upgrade Stormsail"
        )
