"""Timeouts: a coroutine is cancelled, and a plain function is left to finish on a pool."""

from __future__ import annotations

import contextvars
import math
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from stormsail import clock, context
from stormsail.errors import CallTimeoutError, UsageError
from stormsail.guards import deadlines
from stormsail.guards.errors import DeadlineError
from stormsail.threads import ThreadPool

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

_deadline = deadlines.current.get


def limit(timeout: float | None) -> tuple[float, type[CallTimeoutError]]:
    """The seconds that an attempt has, and what to raise after them."""
    own = timeout or math.inf
    seconds = deadlines.within_deadline(own)
    return seconds, DeadlineError if seconds < own else CallTimeoutError


class Watch:
    """One coroutine under a timeout. Leaving the block turns its own cancellation into the error."""

    __slots__ = ("cancelling", "dog", "task")

    cancelling: int
    dog: Watchdog
    task: asyncio.Task[Any]

    __enter__ = object  # Does nothing, and unlike a method costs no Python frame.

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> None:
        dog = self.dog
        if dog.watched.pop(self, None) is not None:
            if dog.single_use:
                dog.stop()
            return
        import asyncio

        # If the caller has cancelled too, that wins.
        if self.task.uncancel() <= self.cancelling and isinstance(error, asyncio.CancelledError):
            raise dog.error(dog.name) from error


class Watchdog:
    """One timer for all calls with the same timeout on one loop. They expire in the order they began."""

    def __init__(self, name: str, loop: asyncio.AbstractEventLoop, error: type[CallTimeoutError]) -> None:
        self.name = name
        self.loop = loop
        self.error = error
        self.clock = clock.active
        self.single_use = error is DeadlineError
        self.watched: dict[Watch, float] = {}
        self.timer: clock.Timer | None = None

    def start(self, delay: float) -> None:
        # An empty context, so that the timer keeps no request's variables alive.
        self.timer = contextvars.Context().run(self.clock.call_later, delay, self._expire)

    def stop(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None

    def _expire(self) -> None:
        self.timer = None
        now = self.clock.monotonic()
        expired = []
        for watch, ends in self.watched.items():
            if ends > now:
                self.start(ends - now)
                break
            expired.append(watch)
        for watch in expired:
            del self.watched[watch]
            watch.task.cancel()


class _PerThread(threading.local):
    def __init__(self) -> None:
        import asyncio

        self.tools = (asyncio.current_task, dict[float, Watchdog]())


class Watchdogs:
    """A dependency's watchdogs, for each thread and timeout."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._local: _PerThread | None = None

    def watch(self, timeout: float | None, now: float) -> Watch:
        local = self._local
        if local is None:
            local = self._local = _PerThread()
        current_task, dogs = local.tools
        task = current_task()
        if task is None:
            raise UsageError(f"the timeout of {self._name} needs an asyncio task to cancel")
        loop = task.get_loop()
        if timeout is None or (_deadline() and deadlines.within_deadline(timeout) < timeout):
            timeout = deadlines.within_deadline(timeout or math.inf)
            dog = Watchdog(self._name, loop, DeadlineError)
        else:
            known = dogs.get(timeout)
            if known is None or known.loop is not loop or known.clock is not clock.active:
                known = dogs[timeout] = Watchdog(self._name, loop, CallTimeoutError)
            dog = known
        watch = Watch()
        watch.task, watch.cancelling, watch.dog = task, task.cancelling(), dog
        dog.watched[watch] = now + timeout
        if dog.timer is None and timeout < math.inf:
            dog.start(timeout)
        return watch


class Job:
    """One plain function on a pool. Its thread and its caller settle each race with an atomic setdefault."""

    __slots__ = ("_claims", "_done", "_error", "_first", "_on_late_end", "_result", "_work", "straggling")

    def __init__(self, on_late_end: Callable[[], object]) -> None:
        self.straggling = False  # The caller has left, and `on_late_end` will be called.
        self._on_late_end = on_late_end
        self._claims: dict[str, Any] = {}
        self._first: Callable[[], object] | None = None
        self._error: BaseException | None = None
        self._done = threading.Lock()
        self._done.acquire()

    def run(
        self,
        pool: ThreadPool,
        name: str,
        timeout: float,
        variables: contextvars.Context,
        work: Callable[[], Any],
        after_queueing: Callable[[], object] | None = None,
    ) -> Any:
        """A job that had to wait for a thread starts only once `after_queueing` has returned."""
        seconds, timeout_error = limit(timeout)
        self._work: tuple[contextvars.Context, Callable[[], Any]] | None = (variables, work)
        if pool.submit(self._execute):
            self._first = after_queueing
        try:
            in_time = clock.active.acquire(self._done, min(seconds, threading.TIMEOUT_MAX))
        except BaseException:
            self._leave()
            raise
        if not in_time and self._leave():
            raise timeout_error(name)
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            self._error = None  # Its traceback holds this job.

    def _leave(self) -> bool:
        """Give up on the function. False if it has ended after all."""
        if self._claims.setdefault("start", "never") == "never":
            self._work = None
            return True
        from concurrent.futures import Future

        ended: Future[None] = Future()
        ended.set_running_or_notify_cancel()
        if self._claims.setdefault("end", ended) is not ended:
            return False
        self.straggling = True
        step = context.step_attempt.get()
        if step is not None:
            step.stragglers.append(ended)
        return True

    def _execute(self) -> None:
        if self._first is not None and (pending := self._work) is not None:
            try:
                pending[0].copy().run(self._first)
            except Exception as error:
                self._work = pending[0], partial(_raise, error)
        if self._claims.setdefault("start", "begun") == "never" or self._work is None:
            return
        variables, work = self._work
        try:
            self._result = variables.run(work)
        except BaseException as error:
            self._error = error
        ended: Future[None] | None = self._claims.setdefault("end", None)
        if ended is None:
            self._done.release()
            return
        self._error = None
        try:
            self._on_late_end()
        finally:
            ended.set_result(None)


def _raise(error: Exception) -> None:
    raise error
