"""A service's own database. `run` calls a function with a connection, in one transaction."""

import asyncio
import queue
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from decimal import Decimal
from typing import Any


class Database:
    def transaction(self) -> AbstractContextManager[Any]:
        raise NotImplementedError

    async def run(self, function: Callable[[Any], Any]) -> Any:
        def work() -> Any:
            with self.transaction() as db:
                return function(db)

        return await asyncio.to_thread(work)


class Sqlite(Database):
    def __init__(self, url: str, schema: str) -> None:
        self._db = sqlite3.connect(url.removeprefix("sqlite:///"))
        self._db.row_factory = sqlite3.Row
        self._db.executescript(f"PRAGMA journal_mode = WAL; {schema.format(money='DECIMAL TEXT')}")

    def transaction(self) -> sqlite3.Connection:
        return self._db

    async def run(self, function: Callable[[Any], Any]) -> Any:
        # SQLite has one writer at a time, so threads would only queue.
        with self._db:
            return function(self._db)

    def insert(self, table: str, **row: object) -> None:
        values = [str(value) if isinstance(value, Decimal) else value for value in row.values()]
        with self._db:
            self._db.execute(_insert(table, row, "?"), values)

    def rows(self, table: str) -> list[dict[str, Any]]:
        return [dict(row) for row in self._db.execute(f"SELECT * FROM {table}")]

    def close(self) -> None:
        self._db.close()


class Postgres(Database):
    def __init__(self, url: str, schema: str) -> None:
        self._url = url
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with self.transaction() as db:
            db.execute(schema.format(money="numeric"))

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        import psycopg.rows

        try:
            db = self._idle.get_nowait()
        except queue.Empty:
            db = psycopg.connect(self._url, row_factory=psycopg.rows.dict_row, connect_timeout=5)
        try:
            with db.transaction():
                yield db
        finally:
            if not db.closed:
                self._idle.put(db)

    def insert(self, table: str, **row: object) -> None:
        with self.transaction() as db:
            db.execute(_insert(table, row, "%s"), list(row.values()))

    def rows(self, table: str) -> list[dict[str, Any]]:
        with self.transaction() as db:
            return list(db.execute(f"SELECT * FROM {table}"))

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()


class Mongo(Database):
    def __init__(self, url: str, schema: str) -> None:
        import pymongo

        self._db: Any = pymongo.MongoClient(url).get_default_database("trips")

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        yield self._db  # On MongoDB, `once` and `add` run their own transactions.

    def insert(self, table: str, **row: object) -> None:
        from bson import Decimal128

        self._db[table].create_index("id", unique=True)
        self._db[table].insert_one(
            {k: Decimal128(v) if isinstance(v, Decimal) else v for k, v in row.items()}
        )

    def rows(self, table: str) -> list[dict[str, Any]]:
        return list(self._db[table].find())

    def close(self) -> None:
        self._db.client.close()


AnyDatabase = Sqlite | Postgres | Mongo
_KINDS: dict[str, type[AnyDatabase]] = {
    "sqlite": Sqlite,
    "postgresql": Postgres,
    "postgres": Postgres,
    "mongodb": Mongo,
    "mongodb+srv": Mongo,
}


def connect(url: str, schema: str) -> AnyDatabase:
    kind = _KINDS.get(url.partition("://")[0])
    if kind is None:
        raise ValueError("a database URL must start with sqlite:///, postgresql:// or mongodb://")
    return kind(url, schema)


def _insert(table: str, row: dict[str, object], placeholder: str) -> str:
    return f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join([placeholder] * len(row))})"
