"""Name lookups for coroutines, such that a host whose lookup hangs delays no other.

asyncio runs lookups on its small default pool, which a few hung ones fill. Here all callers that want one
name share one lookup, on a thread that it has to itself. A client looks a name up while it holds a place in
its connection pool, so a request whose lookup is slow backs out of the pool, waits, and goes in again.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import math
import socket
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from stormsail import threads

MAX_LOOKUPS = 256
# How long a lookup may keep a place in a connection pool.
_PATIENCE = 0.05


class _Lookups:
    def __init__(self) -> None:
        self._pool = threads.ThreadPool("stormsail-dns", MAX_LOOKUPS)
        self._reset()
        threads.after_fork(self, _Lookups._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[tuple[Any, ...], Future[list[Any]]] = {}

    def start(self, *question: Any) -> Future[list[Any]]:
        with self._lock:
            answer = self._running.get(question)
            if answer is None:
                answer = Future()
                answer.set_running_or_notify_cancel()  # One caller that leaves must not cancel it for all.
                variables = contextvars.copy_context()
                self._pool.submit(functools.partial(variables.run, self._ask, question, answer))
                self._running[question] = answer
            return answer

    def _ask(self, question: tuple[Any, ...], answer: Future[list[Any]]) -> None:
        try:
            try:
                addresses = socket.getaddrinfo(*question)
            finally:
                with self._lock:
                    del self._running[question]
        except BaseException as error:
            answer.set_exception(error)
        else:
            answer.set_result(addresses)


_lookups = functools.cache(_Lookups)


async def look_up(host: str, port: int, family: int = 0) -> list[Any]:
    """As `socket.getaddrinfo`, for TCP."""
    try:
        return await asyncio.wrap_future(_lookups().start(host, port, family, socket.SOCK_STREAM))
    except socket.gaierror as error:
        # Each caller gets an error of its own to carry its traceback.
        raise socket.gaierror(error.errno, f"DNS lookup of {host} failed: {error.strerror}") from None


class Lookup:
    """One request's wait for a name. One that takes too long is a DNS failure, not the service's timeout."""

    def __init__(self, host: str, seconds: float, ask: Callable[[], Awaitable[Any]]) -> None:
        self.host = host
        self._seconds = seconds
        self._ends = asyncio.get_running_loop().time() + seconds
        self._ask = ask
        self._result: Any = None

    async def answer_soon(self) -> Any:
        if self._seconds < 2 * _PATIENCE:
            return await self.answer()
        try:
            async with asyncio.timeout(_PATIENCE):
                return await self._ask()
        except TimeoutError:
            raise SlowLookup(self) from None

    async def answer(self) -> Any:
        await self.wait()
        if isinstance(self._result, OSError):
            raise self._result
        return self._result

    async def wait(self) -> None:
        """A failure is kept for `answer`, whose caller is the library, which makes it an error of its own."""
        if self._result is not None:
            return
        try:
            async with asyncio.timeout_at(None if self._ends == math.inf else self._ends):
                self._result = await self._ask()
        except TimeoutError:
            problem = f"DNS lookup of {self.host} got no answer in {self._seconds:.3g} s"
            self._result = socket.gaierror(socket.EAI_AGAIN, problem)
        except OSError as error:
            self._result = error


class SlowLookup(BaseException):
    """Carries a request out of its pool. It is no failure, so no handler on the way may take it for one."""

    def __init__(self, lookup: Lookup) -> None:
        self.lookup = lookup


def text(address: tuple[Any, ...]) -> str:
    """A socket address's host, with the scope that a link-local IPv6 one needs."""
    return f"{address[0]}%{address[3]}" if len(address) > 3 and address[3] else str(address[0])
