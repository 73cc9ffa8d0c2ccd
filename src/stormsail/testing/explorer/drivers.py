"""Makes each call to a database or a service a place to switch, while a search lasts.

A SQLite or MongoDB transaction is never split: the first shuts out other writers, and the second aborts them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from stormsail.isolation.sql import SqlBackend
from stormsail.isolation.updates import Updates
from stormsail.testing.explorer import postgres
from stormsail.testing.explorer.strands import LoopStrand, Strand, current_strand

# Entered around one call, with the strand and then the call's own arguments.
Around = Callable[..., contextlib.AbstractContextManager[object]]

_REAL_SLEEP = time.sleep
_WATCHED = frozenset({"execute", "executemany", "executescript", "sleep"})


def profile(frame: FrameType, event: str, function: Any) -> None:
    """sqlite3's classes cannot be patched, and its connections may be older than the search."""
    if event == "c_call" and function.__name__ in _WATCHED and (strand := current_strand()) is not None:
        # Python profiles nothing while this function runs, and other steps will run before it returns.
        sys.call_tracing(_before_builtin, (strand, function, frame))


def _before_builtin(strand: Strand, function: Any, frame: FrameType) -> None:
    target = getattr(function, "__self__", None)
    if function is _REAL_SLEEP and strand.stage.application.owns(frame):
        strand.offer_switch("")
    elif isinstance(target, sqlite3.Connection | sqlite3.Cursor):
        connection = target if isinstance(target, sqlite3.Connection) else target.connection
        _before_sqlite(strand, connection)


def _before_sqlite(strand: Strand, connection: sqlite3.Connection) -> None:
    strand.before_call("sqlite3")
    # A transaction that it found open is not this step's, and may never end.
    if not _in_transaction(connection):
        strand.transactions[connection] = functools.partial(_in_transaction, connection)


def _in_transaction(connection: sqlite3.Connection) -> bool:
    try:
        return connection.in_transaction
    except sqlite3.ProgrammingError:  # It is closed.
        return False


@contextlib.contextmanager
def _inside_driver(strand: Strand) -> Iterator[None]:
    sys.setprofile(None)
    strand.in_driver = True
    try:
        yield
    finally:
        strand.in_driver = False
        sys.setprofile(profile)


@contextlib.contextmanager
def _mongo(strand: Strand, client: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    call = dict(zip(("func", "session", "bulk", "operation"), args, strict=False)) | kwargs
    operation, session = call["operation"], call["session"]
    strand.before_call(f"MongoDB {getattr(operation, 'value', operation)}")
    if session is not None and session.in_transaction:
        strand.transactions[session] = lambda: session.in_transaction and not session._starting_transaction
    with _inside_driver(strand):
        yield


@contextlib.contextmanager
def _aiosqlite(strand: Strand, connection: Any, function: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    if "execute" in getattr(function, "__name__", ""):
        _before_sqlite(strand, connection._conn)
    with _inside_driver(strand):
        yield


def _connecting(strand: Strand, *args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[None]:
    """A pool does this only now and then, so it is no place to switch."""
    return _inside_driver(strand)


@contextlib.contextmanager
def _redis(strand: Strand, client: Any, command: str, *args: Any, **kwargs: Any) -> Iterator[None]:
    strand.before_call(f"Redis {command}")
    with _inside_driver(strand):
        yield


def _redis_pipeline(
    strand: Strand, pipeline: Any, *args: Any, **kwargs: Any
) -> contextlib.AbstractContextManager[None]:
    return _redis(strand, pipeline, "pipeline")


@contextlib.contextmanager
def _psycopg(strand: Strand, cursor: Any, query: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    with postgres.statement(strand, cursor.connection, query), _inside_driver(strand):
        yield


@contextlib.contextmanager
def _http(strand: Strand, client: Any, request: Any = None, *args: Any, **kwargs: Any) -> Iterator[None]:
    """The service may be in this process, so its own calls are places to switch too."""
    outer = strand.in_request
    if not outer:
        strand.before_call(f"HTTP {getattr(request, 'method', request)}")
        strand.fresh = True
    strand.in_request = True
    try:
        yield
    finally:
        strand.in_request, strand.fresh = outer, False


@contextlib.contextmanager
def _atomic_block(strand: Strand, backend: SqlBackend, *args: Any, **kwargs: Any) -> Iterator[None]:
    """`once`, `add`, `save` or `transition`. Only the user's own statements inside it can race."""
    connection = backend._connection
    strand.before_call("sqlite3" if connection.dialect == "sqlite" else "PostgreSQL")
    block = object()
    whole = connection.dialect == "sqlite" or (strand.on_loop and not connection.is_async)
    strand.transactions[block] = lambda: whole
    outer, strand.in_block = strand.in_block, True
    try:
        yield
    finally:
        strand.in_block, strand.fresh = outer, False
        del strand.transactions[block]


@contextlib.contextmanager
def _record_read(strand: Strand, *args: Any) -> Iterator[None]:
    strand.before_call("get")
    with _inside_driver(strand):
        yield


CALLS: list[tuple[str, str, str, Around]] = [
    (SqlBackend.__module__, "SqlBackend", "atomically", _atomic_block),
    (Updates.__module__, "Updates", "get", _record_read),
    ("pymongo", "MongoClient", "_retry_internal", _mongo),
    ("pymongo", "AsyncMongoClient", "_retry_internal", _mongo),
    ("psycopg", "Cursor", "execute", _psycopg),
    ("psycopg", "Cursor", "executemany", _psycopg),
    ("psycopg", "AsyncCursor", "execute", _psycopg),
    ("psycopg", "AsyncCursor", "executemany", _psycopg),
    ("psycopg", "AsyncConnection", "connect", _connecting),
    ("psycopg", "Connection", "commit", postgres.ending),
    ("psycopg", "Connection", "rollback", postgres.ending),
    ("psycopg", "Transaction", "__exit__", postgres.ending),
    ("psycopg", "AsyncConnection", "commit", postgres.ending),
    ("psycopg", "AsyncConnection", "rollback", postgres.ending),
    ("psycopg", "AsyncTransaction", "__aexit__", postgres.ending),
    ("aiosqlite", "Connection", "_execute", _aiosqlite),
    ("aiosqlite", "Connection", "_connect", _connecting),
    ("aiosqlite", "Connection", "close", _connecting),
    ("redis", "Redis", "execute_command", _redis),
    ("redis.asyncio", "Redis", "execute_command", _redis),
    ("redis.client", "Pipeline", "execute", _redis_pipeline),
    ("redis.client", "Pipeline", "immediate_execute_command", _redis),
    ("redis.asyncio.client", "Pipeline", "execute", _redis_pipeline),
    ("redis.asyncio.client", "Pipeline", "immediate_execute_command", _redis),
    ("httpx", "Client", "send", _http),
    ("httpx", "AsyncClient", "send", _http),
    ("httpx2", "Client", "send", _http),
    ("httpx2", "AsyncClient", "send", _http),
    ("requests", "Session", "send", _http),
    ("aiohttp", "ClientSession", "_request", _http),
]


def switching(around: Around, method: Any) -> Any:
    if inspect.ismethod(method):
        return classmethod(switching(around, method.__func__))

    def blocking(*args: Any, **kwargs: Any) -> Any:
        if (strand := current_strand()) is None:
            return method(*args, **kwargs)
        with around(strand, *args, **kwargs):
            if isinstance(strand, LoopStrand) and strand.waits_for_lock and strand.stage.is_anyone_midway():
                # It may wait for a paused step's lock, which only this loop can get released.
                call = functools.partial(method, *args, **kwargs)
                return strand.wait_for(strand.stage.loop.run_in_executor(None, call), "running")
            return method(*args, **kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        if (strand := current_strand()) is None:
            return await method(*args, **kwargs)
        with around(strand, *args, **kwargs):
            return await method(*args, **kwargs)

    return awaited if inspect.iscoroutinefunction(method) else blocking
