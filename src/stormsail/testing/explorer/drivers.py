"""Makes each call to a database or a service a place to switch, while a search lasts.

A SQLite or MongoDB transaction is never split: the first shuts out other writers, and the second aborts them.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import sqlite3
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

from stormsail.guards import Retry
from stormsail.isolation.sql import SqlBackend
from stormsail.isolation.updates import Updates
from stormsail.testing.explorer import postgres
from stormsail.testing.explorer.strands import LoopStrand, Strand, ThreadStrand, current_strand
from stormsail.threads import ThreadPool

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
def _redis(strand: Strand, client: Any, command: str, *args: Any, **kwargs: Any) -> Iterator[None]:
    strand.before_call(f"Redis {command}")
    with _inside_driver(strand):
        yield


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
        strand.in_block = outer
        del strand.transactions[block]


@contextlib.contextmanager
def _record_read(strand: Strand, *args: Any) -> Iterator[None]:
    strand.before_call("get")
    with _inside_driver(strand):
        yield


_CALLS: list[tuple[str, str, str, Around]] = [
    ("pymongo", "MongoClient", "_retry_internal", _mongo),
    ("pymongo", "AsyncMongoClient", "_retry_internal", _mongo),
    ("psycopg", "Cursor", "execute", _psycopg),
    ("psycopg", "Cursor", "executemany", _psycopg),
    ("psycopg", "AsyncCursor", "execute", _psycopg),
    ("psycopg", "AsyncCursor", "executemany", _psycopg),
    ("redis", "Redis", "execute_command", _redis),
    ("redis.asyncio", "Redis", "execute_command", _redis),
    ("httpx", "Client", "send", _http),
    ("httpx", "AsyncClient", "send", _http),
    ("httpx2", "Client", "send", _http),
    ("httpx2", "AsyncClient", "send", _http),
    ("requests", "Session", "send", _http),
    ("aiohttp", "ClientSession", "_request", _http),
]


def _switching(around: Around, method: Any) -> Any:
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


def _connecting(method: Any) -> Any:
    """Connecting waits any number of times, and is no place to switch."""
    return classmethod(_switching(lambda strand, *args, **kwargs: _inside_driver(strand), method.__func__))


def _pool_submit(submit: Any) -> Any:
    def steered(pool: ThreadPool, job: Callable[[], object]) -> Any:
        if (strand := current_strand()) is not None:
            job = functools.partial(ThreadStrand(strand, awaited=False).run, job)
        return submit(pool, job)

    return steered


def _executor_submit(submit: Any) -> Any:
    def steered(executor: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        strand = current_strand()
        # A pause on an executor's only thread would stop every other step that uses it.
        if strand is None or executor._max_workers == 1 or function is _socket_lookup():
            return submit(executor, function, *args, **kwargs)
        child = ThreadStrand(strand, awaited=True)
        future = submit(executor, child.run, function, *args, **kwargs)
        future.add_done_callback(lambda _: child.stage.dismiss(child))  # It may be cancelled unstarted.
        return future

    return steered


def _socket_lookup() -> object:
    """Only a new connection looks its host up, so that must not count as a move."""
    return sys.modules["socket"].getaddrinfo


def _anyio_run_sync(run_sync: Any) -> Any:
    async def steered(function: Any, *args: Any, **options: Any) -> Any:
        if (strand := current_strand()) is None:
            return await run_sync(function, *args, **options)
        child = ThreadStrand(strand, awaited=True)
        try:
            return await run_sync(child.run, function, *args, **options)
        finally:
            if child.state == "running":  # It has ended, or was cancelled unstarted.
                child.stage.dismiss(child)

    return steered


def _sleep(sleep: Any) -> Any:
    def steered(seconds: float) -> None:
        strand = current_strand()
        if strand is not None and strand.stage.application.owns(sys._getframe(1)):
            strand.sleep(seconds)
        else:
            sleep(seconds)

    return steered


def _without_jitter(backoff: Any) -> Any:
    return lambda retry, failures: backoff(
        Retry(retry.attempts, delay=retry.delay, max_delay=retry.max_delay, jitter=False), failures
    )


class Patches(contextlib.ExitStack):
    """Only the drivers that the application has loaded are patched."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._done: set[tuple[object, str]] = set()
        self._modules = 0
        self._replace(ThreadPool, "submit", _pool_submit)
        self._replace(ThreadPoolExecutor, "submit", _executor_submit)
        self._replace(time, "sleep", _sleep)
        self._replace(Retry, "backoff", _without_jitter)
        self._replace(SqlBackend, "atomically", functools.partial(_switching, _atomic_block))
        self._replace(Updates, "get", functools.partial(_switching, _record_read))
        self._task_factory: Any = loop.get_task_factory()
        loop.set_task_factory(self._create_task)  # type: ignore[arg-type]
        self.callback(loop.set_task_factory, self._task_factory)
        self.callback(postgres.close_probes)

    def catch_up(self) -> None:
        """Patch what has been imported since the last schedule."""
        if self._modules == len(sys.modules):
            return
        self._modules = len(sys.modules)
        for module, kind, method, around in _CALLS:
            if module in sys.modules:
                self._replace(
                    getattr(sys.modules[module], kind), method, functools.partial(_switching, around)
                )
        if "psycopg" in sys.modules:
            self._replace(sys.modules["psycopg"].AsyncConnection, "connect", _connecting)
        if "anyio.to_thread" in sys.modules:
            self._replace(sys.modules["anyio.to_thread"], "run_sync", _anyio_run_sync)

    def _replace(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        if (owner, name) not in self._done:
            self._done.add((owner, name))
            self.callback(setattr, owner, name, inspect.getattr_static(owner, name))
            setattr(owner, name, wrap(getattr(owner, name)))

    def _create_task(
        self, loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, Any], **options: Any
    ) -> asyncio.Task[Any]:
        parent = current_strand()
        if parent is None or not parent.on_loop:
            return self._plain_task(loop, work, **options)
        strand = LoopStrand(parent.stage, parent.owner, parent)
        strand.in_request = parent.in_request

        async def steered() -> Any:
            return await strand.drive(work)

        def tidy(_: object) -> None:  # It may be cancelled unstarted.
            work.close()
            strand.stage.dismiss(strand)

        task = strand.task = self._plain_task(loop, steered(), **options)
        task.add_done_callback(tidy)
        parent.owner.adopt(strand, work)
        return task

    def _plain_task(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
        if self._task_factory is None:
            return asyncio.Task(work, loop=loop, **options)
        return self._task_factory(loop, work, **options)  # type: ignore[no-any-return]
