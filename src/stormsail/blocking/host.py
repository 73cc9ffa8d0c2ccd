"""Keeps an engine open on an event loop of its own, once in each process."""

from __future__ import annotations

import asyncio
import concurrent.futures.thread
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from stormsail import sagas
from stormsail.errors import EngineClosedError, UsageError

T = TypeVar("T")

_hosts: set[Host] = set()
_inherited: list[Host] = []  # Kept, so that a child never finalises its parent's connections.


class Host:
    def __init__(self, engine: sagas.Engine) -> None:
        self.engine = engine
        self.pid = os.getpid()
        self._opened: Future[None] = Future()
        self._closed: Future[None] = Future()
        self._thread = threading.Thread(target=self._serve, name="stormsail-engine", daemon=True)
        _watch_process()
        self._thread.start()
        self._opened.result()
        _hosts.add(self)

    def _serve(self) -> None:
        try:
            asyncio.run(self._keep_open())
        except BaseException as error:
            (self._closed if self._opened.done() else self._opened).set_exception(error)
        else:
            self._closed.set_result(None)

    async def _keep_open(self) -> None:
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        # One task both enters and leaves the resources, as some context managers require.
        async with self.engine:
            self._opened.set_result(None)
            await self._stop.wait()

    @property
    def usable(self) -> bool:
        return self.pid == os.getpid() and not self._closed.done()

    def call(self, start: Callable[[sagas.Engine], Coroutine[Any, Any, T]]) -> T:
        if threading.current_thread() is self._thread:
            raise UsageError(
                "a saga's body or an `async def` step cannot wait on its own blocking engine; use spawn(...)"
            )
        coroutine = start(self.engine)
        try:
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        except RuntimeError:
            coroutine.close()
            raise EngineClosedError("the engine has just closed") from None
        # A request that reaches the loop as it stops is never answered.
        either: list[Future[Any]] = [future, self._closed]
        concurrent.futures.wait(either, return_when="FIRST_COMPLETED")
        with contextlib.suppress(CancelledError):
            if future.done():
                return future.result()
        raise EngineClosedError("the engine has closed; its runs are in the store")

    def close(self) -> None:
        if self.usable:
            _hosts.discard(self)
            with contextlib.suppress(RuntimeError):  # Another thread has closed it.
                self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()
            self._closed.result()


@functools.cache
def _watch_process() -> None:
    def close_all() -> None:
        for host in list(_hosts):
            host.close()

    def disown() -> None:
        _inherited.extend(_hosts)
        _hosts.clear()

    # By the time atexit runs, steps could start no thread and resolve no name, and would fail for that.
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(close_all)  # type: ignore[attr-defined]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=disown)
