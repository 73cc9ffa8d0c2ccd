"""Carries jobs from the event loop to a connection and back.

This is the group commit: whatever is submitted while one transaction is in flight makes up the next, with
no timer. Each connection has its own thread, so a busy event loop does not stop a lease's renewal.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from stormsail import clock
from stormsail.store.transactions import Job, Reader

_MAX_BATCH = 1000
_real_time = clock.Clock().monotonic  # Leases are real even when a test fakes the time.


class Lane:
    """With no thread, for a store in memory."""

    def __init__(self, performer: Reader) -> None:
        self._performer = performer
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.Context()
        self._gathered: list[Job] = []
        self.outstanding = 0

    def submit(self, job: Job) -> None:
        if not self._gathered:
            self._loop.call_soon(self._flush, context=self._context)
        self._gathered.append(job)
        self.outstanding += 1

    def _flush(self) -> None:
        jobs, self._gathered = self._gathered, []
        if jobs:
            self._dispatch(jobs)

    def _dispatch(self, jobs: list[Job]) -> None:
        self._deliver(jobs, self._performer.perform(jobs))

    def _deliver(self, jobs: list[Job], results: list[Any]) -> None:
        self.outstanding -= len(jobs)
        for job, result in zip(jobs, results, strict=True):
            job.done(result)

    async def close(self) -> None:
        self._flush()


class ThreadLane(Lane):
    """Also calls `chore` on its thread, at once and then every `interval` seconds."""

    def __init__(self, performer: Reader, name: str, chore: Callable[[], None], interval: float) -> None:
        super().__init__(performer)
        self._chore = chore
        self._interval = interval
        self._queue: SimpleQueue[list[Job] | None] = SimpleQueue()
        self._ended = asyncio.Event()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def _dispatch(self, jobs: list[Job]) -> None:
        for start in range(0, len(jobs), _MAX_BATCH):
            self._queue.put(jobs[start : start + _MAX_BATCH])

    def _work(self) -> None:
        chore_at = _real_time()
        closing = False
        while not closing and not self._loop.is_closed():
            if _real_time() >= chore_at:
                self._chore()
                chore_at = _real_time() + self._interval
            jobs: list[Job] = []
            with contextlib.suppress(Empty):
                more = self._queue.get(timeout=max(0, chore_at - _real_time()))
                while more is not None:
                    jobs += more
                    if len(jobs) >= _MAX_BATCH or self._queue.empty():
                        break
                    more = self._queue.get()
                closing = more is None
            if jobs:
                self.tell_loop(self._deliver, jobs, self._performer.perform(jobs))
        self._performer.connection.close()
        self.tell_loop(self._ended.set)

    def tell_loop(self, callback: Callable[..., object], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and so this thread will.
            self._loop.call_soon_threadsafe(callback, *args, context=self._context)

    async def close(self) -> None:
        self._flush()
        self._queue.put(None)
        await self._ended.wait()
        self._thread.join()
