"""One request under a dependency, for callers that do their own I/O: HTTP adapters and generators."""

from __future__ import annotations

import math
from collections.abc import Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from stormsail import clock, context, events
from stormsail.errors import UnavailableError
from stormsail.guards import deadlines, enclosing
from stormsail.guards.circuit import Phase
from stormsail.guards.errors import DeadlineError, FailedResultError
from stormsail.guards.gate import Gate
from stormsail.guards.guard import called_in_saga_body
from stormsail.guards.retry import Retry
from stormsail.guards.waiting import ON_LOOP, ON_THREAD, Waits, run_blocking
from stormsail.outcome import Outcome

if TYPE_CHECKING:
    from stormsail.guards.dependency import Dependency

R = TypeVar("R")

_OK, _REFUSED = Outcome.OK, Outcome.REFUSED
_saga_body = context.saga_body.get
_deadline = deadlines.current.get
_enclosing = enclosing.current.get


class Attempt:
    """One admitted attempt. It ends once: whichever of its endings comes first counts.

    `timeout` is the seconds it has: the dependency's, else the exchange's default. It is `cut` if the
    deadline is nearer than that.
    """

    __slots__ = (
        "_answer",
        "_open",
        "cut",
        "gate",
        "keeps_slot",
        "kept_open",
        "started",
        "ticket",
        "timeout",
    )

    def __init__(self, gate: Gate, ticket: Phase, started: float, timeout: float | None) -> None:
        self._open = [True]
        self.gate = gate
        self.ticket = ticket
        self.kept_open = False
        self.keeps_slot = False  # Something still running will call `gate.release`.
        self.started = started
        self._answer: tuple[Outcome, float] | None = None
        self.timeout = timeout
        self.cut = False
        if _deadline() is not None:
            own = timeout or math.inf
            # Never zero, which would make a socket non-blocking.
            seconds = max(deadlines.within_deadline(own), min(own, 0.001))
            if seconds < own:
                self.timeout, self.cut = seconds, True

    def keep_open(self) -> None:
        """Call from `send` to hold the slot and the verdict until a streamed body ends.

        Then call `succeed`, `fail` or `abandon`. A response that counts as a failure ends the attempt anyway.
        """
        self.kept_open = True
        self.__class__ = _KeptAttempt

    def answered(self, outcome: Outcome) -> None:
        if self.kept_open:
            # Latency runs to the answer's start: how long a stream is read for is up to its reader.
            self._answer = (outcome, clock.active.monotonic() - self.started)
        elif self._open:  # No other thread has it yet.
            self._open.clear()
            self.gate.succeed(self.ticket, self.started, outcome)

    def succeed(self) -> None:
        if self._end():
            self.gate.succeed(self.ticket, self._start(), self._answer[0] if self._answer else _OK)

    def fail(self, error: BaseException, outcome: Outcome | None = None) -> Outcome | None:
        """`outcome` is the adapter's own verdict. A cancellation counts as nothing."""
        if not self._end():
            return None
        if self.cut and isinstance(error, Exception) and not deadlines.within_deadline(math.inf):
            error = DeadlineError(self.gate.name)  # The caller ran out of time, not the dependency.
        return self.gate.fail(self.ticket, self._start(), error, outcome, release=not self.keeps_slot)

    def abandon(self) -> None:
        """Free the slot and count nothing. This happens by itself to one that is kept open and dropped."""
        if self._open and self._end():
            self.gate.abandon(self.ticket)

    def _start(self) -> float:
        return clock.active.monotonic() - self._answer[1] if self._answer else self.started

    def _end(self) -> bool:
        try:
            return bool(self._open) and self._open.pop()
        except IndexError:  # Another thread has just ended it.
            return False


class _KeptAttempt(Attempt):
    """Only one that outlives its exchange can be dropped, so only that pays for a finalizer."""

    __slots__ = ()
    __del__ = Attempt.abandon


class Exchange(Generic[R]):
    """Subclass this, make one for each request, and call `run` or await `run_async`.

    Under `run_async`, `send` and `discard` return awaitables. No thread or timer is used: `send` must apply
    `attempt.timeout` itself. After the last attempt, a response that counts as a failure is returned, and an
    error is raised as it is.
    """

    idempotent = False  # May be repeated after an unknown outcome.
    repeatable = True  # May be sent again at all. Read after each failure.
    default_timeout: float | None = None  # For a dependency that has none.
    joins_enclosing = False  # Inside a function that the same dependency guards, be part of its attempt.

    def send(self, attempt: Attempt) -> Any:
        raise NotImplementedError

    def classify_error(self, error: Exception) -> Outcome | None:
        """None leaves it to the usual rules. The dependency's `classify` and `refusals` come first."""
        return None

    def classify_response(self, response: R) -> Outcome:
        return Outcome.OK

    def retry_after(self, response: R) -> float | None:
        """Asked of a failed response. If that was NOT_SENT, as a 429 is, the whole dependency holds back."""
        return None

    def discard(self, response: R) -> Any:
        """Close a response that the caller will not get."""

    def retry_under(self, gate: Gate) -> Retry | None:
        return gate.settings.retry

    def run(self, dependency: Dependency) -> R:
        return run_blocking(self._run(dependency, ON_THREAD))

    def run_async(self, dependency: Dependency) -> Coroutine[Any, Any, R]:
        return self._run(dependency, ON_LOOP)

    async def _run(self, dependency: Dependency, waits: Waits) -> R:
        if _saga_body() is not None:
            raise called_in_saga_body(f"a call to {dependency.name}")
        failures = 0
        failure: Any = None
        # The last failed response stays open until a retry is admitted, since the caller may yet get it.
        held: list[R] = []
        try:
            while True:
                gate = dependency._gate
                if _enclosing() is not None and self.joins_enclosing:
                    gate = enclosing.gate_inside(gate)
                started = clock.active.monotonic()
                try:
                    ticket = gate.admit(started, not failures)
                    if ticket is None:
                        ticket = await gate.queue(waits, not failures)
                        started = clock.active.monotonic()
                except UnavailableError as rejection:
                    failure = failure if failures else rejection
                    break
                attempt = Attempt(gate, ticket, started, gate.timeout or self.default_timeout)
                try:
                    if held:
                        await self._discard(held.pop(), waits)
                    sent = self._send(attempt, waits)
                    response: R = await sent if waits is ON_LOOP else sent
                    held.append(response)
                    outcome = self.classify_response(response)
                    if outcome is not _OK and outcome is not _REFUSED:
                        raise self._failure(response, outcome, dependency)
                    attempt.answered(outcome)
                    return held.pop()
                except BaseException as error:
                    verdict = self.classify_error(error) if isinstance(error, Exception) else None
                    ending = attempt.fail(error, verdict)
                    if ending is None:
                        raise
                    failure = error
                failures += 1
                retry = self.retry_under(gate) if self.repeatable else None
                pause = gate.pause_before_retry(retry, self.idempotent, failures, failure, ending)
                if pause is None:
                    break
                await waits.sleep(pause)
            if held and isinstance(failure, FailedResultError):
                return held.pop()
            return await self._give_up(failure)
        finally:
            failure = None  # Its traceback holds this frame.
            if held:
                await self._discard(held.pop(), waits)

    def _send(self, attempt: Attempt, waits: Waits) -> Any:
        interceptor = attempt.gate.interceptor
        if interceptor is None:
            return self.send(attempt)
        around: Any = interceptor.around if waits is ON_THREAD else interceptor.around_async
        return around(partial(self.send, attempt))

    def _failure(self, response: R, outcome: Outcome, dependency: Dependency) -> FailedResultError:
        wait = self.retry_after(response)
        if wait and outcome is Outcome.NOT_SENT:
            dependency.hold_back(wait)
        return FailedResultError(dependency.name, response, outcome, wait)

    async def _discard(self, response: R, waits: Waits) -> None:
        try:
            closing = self.discard(response)
            if closing is not None:
                await waits.result(closing)
        except Exception:
            events.log_ignored(self.discard)

    async def _give_up(self, error: Exception) -> R:
        try:
            raise error
        finally:
            del error
