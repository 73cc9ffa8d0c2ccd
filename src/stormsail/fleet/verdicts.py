"""What one worker's news does to the fleet's breaker. No I/O here.

Each worker counts its own failures. The first to trip opens the breaker for all, and later trips change
nothing. A probe's result counts only if no other verdict has come since the one that it was sent under.
"""

from __future__ import annotations

from typing import NamedTuple

from stormsail.events import State, Transition
from stormsail.fleet.backend import milliseconds
from stormsail.fleet.records import Verdict, after
from stormsail.guards import Breaker


class News(NamedTuple):
    transition: Transition
    heard_at: float  # By this process's clock.
    under: int | None  # The `at` of the verdict that this worker was following.


def judge(old: Verdict | None, now: int, news: News, age: int, policy: Breaker) -> Verdict | None:
    """The verdict that follows news which is `age` milliseconds old, or None if the old one stands."""
    transition = news.transition
    superseded = old is not None and old.at > (news.under or 0)
    tripped = transition.old is State.CLOSED
    if old is not None and old.state == "forced":
        return None
    if tripped and old is not None and (old.until > now or (superseded and old.at > now - age)):
        return None
    if superseded and not tripped:
        return None
    at, kept = after(old, now), old is not None and old.kept
    if transition.new is State.CLOSED:
        return Verdict("closed", transition.cause, at, kept=kept)
    failed_probes = 0 if tripped else 1 + (old.failed_probes if old else 0)
    until = now - age + milliseconds(policy.cooldown_after(failed_probes))
    if until <= now and tripped:  # It happened while this worker was cut off, and is over.
        return None
    return Verdict("open", transition.cause, at, until, failed_probes, kept=kept)


def worth_restoring(verdict: Verdict, now: int) -> bool:
    return verdict.kept or verdict.until > now
