"""Name lookups for coroutines, such that a host whose lookup hangs delays no other.

asyncio runs lookups on its small default pool, which a few hung ones fill. Here all callers that want one
name share one lookup, on a thread that it has to itself.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import math
import socket
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Any, TypeVar

from stormsail import threads

T = TypeVar("T")

MAX_LOOKUPS = 256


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


async def look_up(host: str, port: int, family: int = 0, flags: int = 0) -> list[Any]:
    """As `socket.getaddrinfo`, for TCP."""
    try:
        return await asyncio.wrap_future(_lookups().start(host, port, family, socket.SOCK_STREAM, 0, flags))
    except socket.gaierror as error:
        # Each caller gets an error of its own to carry its traceback.
        raise socket.gaierror(error.errno, f"DNS lookup of {host} failed: {error.strerror}") from None


async def within(seconds: float, host: str, lookup: Awaitable[T]) -> T:
    """A lookup that takes too long is a DNS failure, not a timeout of the service."""
    try:
        async with asyncio.timeout(None if seconds == math.inf else seconds):
            return await lookup
    except TimeoutError:
        problem = f"DNS lookup of {host} got no answer in {seconds:.3g} s"
        raise socket.gaierror(socket.EAI_AGAIN, problem) from None


def text(address: tuple[Any, ...]) -> str:
    """A socket address's host, with the scope that a link-local IPv6 one needs."""
    return f"{address[0]}%{address[3]}" if len(address) > 3 and address[3] else str(address[0])
