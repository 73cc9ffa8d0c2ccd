"""Keeps one dependency's breaker in step with the fleet's verdict."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from weakref import ref

from stormsail.events import State, Transition
from stormsail.fleet import orders, records
from stormsail.fleet.backend import Backend, Lease, milliseconds
from stormsail.fleet.link import LinkDownError, real_time
from stormsail.fleet.records import Verdict
from stormsail.fleet.site import Site
from stormsail.fleet.verdicts import News, judge
from stormsail.guards import Dependency

_ASK_AGAIN_SECONDS = 0.1


class SharedBreaker:
    """`hear` and `grant_probe` run on callers' threads, and the rest on the fleet's."""

    def __init__(self, site: Site, dependency: Dependency, attend: Callable[[SharedBreaker], object]) -> None:
        self.name = dependency.name
        self._site = site
        self._dependency = ref(dependency)
        self._attend = attend
        self._verdict: Verdict | None = None
        self._news: News | None = None
        self._order: Transition | None = None  # A `force_open` or `release` made in this process.
        self._imposed: deque[str] = deque(maxlen=4)  # The causes of those that the fleet made here.
        self._probe: tuple[str, int | None] | None = None  # Its lease's holder, and the verdict it is under.
        self._denied_until = -math.inf
        now = dependency.snapshot()
        if now.state is State.OPEN:
            observing = now.available
            self.hear(
                Transition(self.name, State.CLOSED, now.state, now.cause or "", None, observing, now.source)
            )

    def after_fork(self) -> None:
        self._probe = None

    @property
    def _following(self) -> int | None:
        return self._verdict.at if self._verdict else None

    def hear(self, transition: Transition) -> None:
        if transition.source == "operator" and transition.cause not in self._imposed:
            self._order, self._news = transition, None
        elif transition.source == "breaker" and self._counts(transition):
            self._news = News(transition, real_time(), self._following)
        self._attend(self)
        if self._order or self._news:
            self._site.wake.set()

    def _counts(self, transition: Transition) -> bool:
        """A breaker that only observes must not open those that enforce, as during a deploy."""
        return transition.new is not State.HALF_OPEN and not transition.observe_only

    def grant_probe(self) -> bool:
        dependency = self._dependency()
        policy = dependency.settings.breaker if dependency else None
        if dependency is None or policy is None or policy.observe_only:
            return True
        if real_time() < self._denied_until:
            return False
        life = milliseconds(max(policy.cooldown, dependency.settings.timeout or 0))
        try:
            granted = self._site.link.ask(lambda backend: self._claim_probe(backend, life))
        except LinkDownError:
            return True
        if not granted:
            self._denied_until = real_time() + _ASK_AGAIN_SECONDS
        return granted

    def _claim_probe(self, backend: Backend, life: int) -> bool:
        holder, under = self._probe[0] if self._probe else self._site.new_holder(), self._following
        granted = backend.take(f"probe:{self.name}", 1, [holder], life)[0] == 1
        if granted:
            self._probe = holder, under
            self._attend(self)
        # Read second: a prober gives up its lease only once its result is written.
        now, found = records.read(backend, Verdict, self.name)
        verdict = found.get(self.name)
        if verdict is not None and verdict.at > (under or 0):
            self._site.wake.set()
            return verdict.state == "closed"
        return granted and (verdict is None or verdict.until <= now)

    def publish(self) -> Verdict | None:
        """Send what has happened here, if anything, and give the verdict that then stands."""
        dependency, link = self._dependency(), self._site.link
        if dependency is None:
            self._order = self._news = None
            return None
        now = dependency.snapshot()
        if now.forced and now.cause not in self._imposed and self._order is None:
            # Forcing a breaker that is already open is no transition, so nothing was heard.
            self._order = Transition(self.name, State.OPEN, State.OPEN, now.cause or "")
        order, news, policy = self._order, self._news, dependency.settings.breaker
        verdict = None
        if order is not None:
            forced, sender = order.new is State.OPEN, self._site.sender
            cause = f"{order.cause} by {sender}"
            _, verdict = link.run(lambda backend: orders.force(backend, self.name, forced, sender, cause))
            if self._order is order:
                self._order = None
        elif news is not None:
            if policy is not None:

                def decide(old: Verdict | None, now: int) -> Verdict | None:
                    return judge(old, now, news, int((real_time() - news.heard_at) * 1000), policy)

                _, verdict = link.run(lambda backend: records.change(backend, Verdict, self.name, decide))
            if self._news is news:
                self._news = None
        return verdict

    def follow(self, verdict: Verdict | None) -> None:
        dependency, old = self._dependency(), self._verdict
        if verdict is None or verdict == old or dependency is None or self._order or self._news:
            return
        self._verdict, self._denied_until = verdict, -math.inf
        if verdict.state == "forced":
            self._imposed.append(verdict.cause)
            dependency.force_open(verdict.cause)
            return
        if old is not None and old.state == "forced":
            cause = verdict.cause if verdict.sender else "released by an operator"
            self._imposed.append(cause)
            dependency.release(cause)
        left = (verdict.until - self._site.now()) / 1000
        if verdict.state == "closed":
            dependency.adopt(State.CLOSED, verdict.cause)
        elif dependency.settings.breaker is not None:
            dependency.adopt(State.OPEN if left > 0 else State.HALF_OPEN, verdict.cause, max(left, 0))

    def settle(self) -> bool:
        """Give back a probe that is over or was never sent. False if this must be looked at again."""
        if self._probe_is_idle():
            self._site.link.run(self._free_probe)
        dependency = self._dependency()
        closed = dependency is None or dependency.state is State.CLOSED
        return closed and not (self._probe or self._order or self._news)

    def _free_probe(self, backend: Backend) -> None:
        if self._probe and self._probe_is_idle():  # A new probe may have asked meanwhile.
            backend.hold([Lease(f"probe:{self.name}", self._probe[0], 0)])
            self._probe = None

    def _probe_is_idle(self) -> bool:
        probe, dependency = self._probe, self._dependency()
        if probe is None or dependency is None:
            return probe is not None
        now = dependency.snapshot()
        return not now.probing and (probe[1] != self._following or now.state is State.HALF_OPEN)
