"""One dependency's rate limit across the fleet.

The server grants each turn. Cut off from it, a process keeps to its share of the limit. The turns that others
took before the cut still count, so until those have ended it has only its own, and its share of the rest.
"""

from __future__ import annotations

import math
import threading
from bisect import bisect
from collections import deque

from stormsail.fleet.backend import Lease, milliseconds
from stormsail.fleet.link import LinkDownError, real_time
from stormsail.fleet.site import Site
from stormsail.guards import RateLimit


class SharedTurns:
    """It remembers this process's turns, to keep to its share alone and to tell a server that lost them."""

    def __init__(self, site: Site, name: str, group: str) -> None:
        self.pool = f"turns:{name}"
        self._site = site
        self._group = group
        self._policy: RateLimit | None = None
        self._full_until = self._counted_at = -math.inf
        self._counted = 0  # The fleet's turns, when they were last counted.
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._turns: deque[tuple[float, str]] = deque()
        self._own = 0  # Of those that were counted.

    def take(self, policy: RateLimit) -> float:
        if policy != self._policy:
            self._policy, self._full_until = policy, -math.inf
        # Turns are never given back, so there is no need to ask before the first one ends.
        if (wait := self._full_until - real_time()) > 0:
            return wait
        holder = self._site.new_holder()
        try:
            # One more, since the server's time is rounded down.
            wait = self._site.link.take(self.pool, policy.limit, holder, milliseconds(policy.per) + 1)
        except LinkDownError:
            return self._record(holder, policy, alone=True)
        if wait:
            self._full_until = real_time() + wait
            return wait
        return self._record(holder, policy, alone=False)

    def hear_count(self, count: int, asked_at: float) -> None:
        with self._lock:
            self._counted, self._counted_at = count, real_time()
            began = self._counted_at - (self._policy.per if self._policy else 0)
            turns = self._turns
            self._own = max(0, bisect(turns, (asked_at,)) - bisect(turns, (began,)))

    def taken_since(self, since: float) -> list[Lease]:
        with self._lock:
            turns = [turn for turn in self._turns if turn[0] >= since]
        began = real_time() - (self._policy.per if self._policy else 0)
        return [Lease(self.pool, holder, milliseconds(at - began)) for at, holder in turns if at > began]

    def _record(self, holder: str, policy: RateLimit, *, alone: bool) -> float:
        workers = self._site.sharers(self._group)
        share, per = share_of(policy, workers)
        with self._lock:
            now, turns = real_time(), self._turns
            while turns and turns[0][0] + per <= now:
                turns.popleft()
            if alone:
                free_at = self._fewer_than(share, per)
                if self._counted > self._own:
                    allowed = self._own + (policy.limit - self._counted) // workers
                    ended_at = self._counted_at + policy.per
                    free_at = max(free_at, min(self._fewer_than(allowed, per), ended_at))
                if free_at > now:
                    return free_at - now
            turns.append((now, holder))
            return 0.0

    def _fewer_than(self, count: int, per: float) -> float:
        """The time from which this process has fewer turns than that."""
        if count <= 0:
            return math.inf
        return self._turns[-count][0] + per if len(self._turns) >= count else -math.inf


def share_of(policy: RateLimit, workers: int) -> tuple[int, float]:
    """Calls and seconds. With more workers than calls, each gets one call in a longer time."""
    if workers <= policy.limit:
        return policy.limit // workers, policy.per
    return 1, policy.per * workers / policy.limit
