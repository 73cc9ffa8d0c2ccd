"""A process's one connection to the shared state, on a thread of its own.

No driver can be trusted to give up in time on a server that hangs, or on a name that does not resolve. So
callers only wait for this thread, and the first whose wait runs out marks the link down for the rest.
Jobs run in order, so a lease that was given back is free for the next that asks.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from stormsail.clock import Clock
from stormsail.fleet.backend import Backend

T = TypeVar("T")

real_time = Clock().monotonic  # The server's time is real even when a test fakes this process's.
log = logging.getLogger("stormsail.fleet")


class LinkDownError(Exception):
    pass


class Link:
    def __init__(self, backend: Backend, timeout: float) -> None:
        self.backend = backend
        self.timeout = timeout
        self.up = True
        self._lock = threading.Lock()
        self._asking: dict[tuple[str, int, int], tuple[list[str], Future[tuple[int, int]]]] = {}
        self._jobs: SimpleQueue[tuple[Callable[[Backend], Any], Future[Any] | None] | None] = SimpleQueue()
        threading.Thread(target=self._work, name="stormsail-fleet-link", daemon=True).start()

    def post(self, job: Callable[[Backend], object]) -> None:
        """Never blocks, even inside the garbage collector."""
        self._jobs.put((job, None))

    def run(self, job: Callable[[Backend], T]) -> T:
        """For background work, which can wait as long as the driver does."""
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future.result()

    def ask(self, job: Callable[[Backend], T]) -> T:
        """For a caller, who gets the answer or LinkDownError within the timeout."""
        if not self.up:
            raise LinkDownError
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return self._await(future)

    def take(self, pool: str, limit: int, holder: str, life: int) -> float:
        """As `ask`: 0 for a lease, else the seconds until one ends. Those that queue go in one trip."""
        if not self.up:
            raise LinkDownError
        key = pool, limit, life

        def take_for_all(backend: Backend) -> tuple[int, int]:
            with self._lock:
                del self._asking[key]
            return backend.take(pool, limit, holders, life)

        with self._lock:
            if key not in self._asking:
                self._asking[key] = [], Future()
                self._jobs.put((take_for_all, self._asking[key][1]))
            holders, future = self._asking[key]
            place = len(holders)
            holders.append(holder)
        granted, wait = self._await(future)
        return 0.0 if place < granted else max(wait, 1) / 1000

    def mark_down(self, problem: str) -> None:
        with self._lock:
            was_up, self.up = self.up, False
        if was_up:
            log.warning(
                "%s cannot be used, so this process guards its calls alone: %s", self.backend, problem
            )

    def mark_up(self) -> None:
        self.up = True
        log.info("%s is back, and guards are shared again", self.backend)

    def close(self) -> None:
        self.up = False
        self.post(lambda backend: backend.close())
        self._jobs.put(None)

    def _await(self, future: Future[T]) -> T:
        try:
            return future.result(self.timeout)
        except TimeoutError:
            self.mark_down(f"no answer in {self.timeout:g} s")
        raise LinkDownError

    def _work(self) -> None:
        while item := self._jobs.get():
            job, future = item
            try:
                result = job(self.backend)
            except Exception as error:
                self.mark_down(self.backend.explain(error))
                if future is not None:
                    future.set_exception(LinkDownError())  # The driver's error may quote a password.
            else:
                if future is not None:
                    future.set_result(result)
