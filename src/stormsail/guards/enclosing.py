"""A guarded client's requests inside a guarded function of the same dependency.

The function's attempt is what the breaker admits and counts, and what is retried. Its requests share its
slot, one at a time, and the first uses its turn of the rate limit. Any others take their own, since the
service sees each of them.
"""

from __future__ import annotations

import math
from contextlib import suppress
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, Any

from stormsail import outcome
from stormsail.guards import deadlines
from stormsail.guards.circuit import UNCOUNTED, Phase
from stormsail.guards.errors import DeadlineError
from stormsail.guards.gate import Gate, put_step_in_doubt
from stormsail.outcome import Outcome

if TYPE_CHECKING:
    from stormsail.guards.waiting import Waits

# One attempt of a function: [its gate, or None once it has ended, its timeout, the attempt around it].
# Its first request appends a Loan. A list, because every guarded call makes one and an object costs more.
Mark = list[Any]
current: ContextVar[Mark | None] = ContextVar("stormsail.enclosing", default=None)


class Loan:
    """What an attempt lends to its requests, and what they tell it."""

    def __init__(self) -> None:
        self.slot = [True]
        self.turn = [True]
        self.sent = False  # Whether any may have reached the service.
        self.failure: tuple[Exception, Outcome] | None = None  # How the latest failed, if it did.


def gate_inside(gate: Gate) -> Any:
    """The gate for a request: a stand-in if the running code is in an attempt at the same dependency."""
    mark = current.get()
    while mark is not None:
        around = mark[0]
        if around is not None and around.circuit is gate.circuit:
            if len(mark) == 3:
                mark.append(Loan())  # If two threads race, both use the first.
            return _Inside(gate, mark[1], mark[3])
        mark = mark[2]
    return gate


def leave(mark: Mark, token: Token[Mark | None], error: BaseException) -> Outcome | None:
    """End an attempt that raised. Returns its outcome, if its requests know better than its error does."""
    mark[0] = None
    with suppress(ValueError):  # The garbage collector closes a dropped coroutine from any context.
        current.reset(token)
    if len(mark) == 3:
        return None
    loan: Loan = mark[3]
    if loan.sent:
        return Outcome.UNKNOWN if outcome.classify(error) is Outcome.NOT_SENT else None
    return Outcome.NOT_SENT if loan.failure and loan.failure[0] is error else None


def succeed(mark: Mark, gate: Gate, ticket: Phase, started: float) -> None:
    """A function that returns a 503 response, or swallows a timeout, has not seen a healthy service."""
    failure = mark[3].failure
    if failure is None:
        gate.succeed(ticket, started)
    else:
        gate.fail(ticket, started, *failure)


class _Inside:
    """As much of a Gate as an Exchange uses, for one request."""

    interceptor = None  # It runs around the function.

    def __init__(self, gate: Gate, timeout: float | None, loan: Loan) -> None:
        self.name = gate.name
        self.settings = gate.settings
        self.timeout = timeout
        self.watchdogs = gate.watchdogs
        self._gate = gate
        self._loan = loan

    def admit(self, now: float, first: bool) -> None:
        if not deadlines.within_deadline(math.inf):
            raise DeadlineError(self.name)

    async def queue(self, waits: Waits, first: bool) -> Phase:
        self._borrowed = _claim(self._loan.slot)
        if not self._borrowed:
            await self._gate._wait_for_slot(waits)
        try:
            if not _claim(self._loan.turn):
                await self._gate._wait_for_turn(waits)
        except BaseException:
            self.release()
            raise
        return UNCOUNTED

    def release(self) -> None:
        if self._borrowed:
            self._loan.slot.append(True)
        else:
            self._gate.release()

    def abandon(self, ticket: Phase) -> None:
        self.release()

    def succeed(self, ticket: Phase, started: float, ending: Outcome) -> None:
        self.release()
        self._loan.sent, self._loan.failure = True, None

    def fail(
        self, ticket: Phase, started: float, error: BaseException, ending: Outcome | None, *, release: bool
    ) -> Outcome | None:
        self.release()
        ending = self._gate.outcome_of(error, ending) if isinstance(error, Exception) else Outcome.UNKNOWN
        if ending is not Outcome.NOT_SENT:
            self._loan.sent = True
        if ending is Outcome.UNKNOWN:
            put_step_in_doubt()
        if not isinstance(error, Exception):
            return None
        answered = ending in (Outcome.OK, Outcome.REFUSED)
        self._loan.failure = None if answered else (error, ending)
        return None if answered else ending

    def pause_before_retry(self, *args: object) -> None:
        """Never: its retries would multiply the function's."""


def _claim(held: list[bool]) -> bool:
    try:
        return held.pop()
    except IndexError:
        return False
