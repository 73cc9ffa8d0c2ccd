"""The dependencies that this process shares. Nothing here keeps one alive."""

from __future__ import annotations

import threading
from collections.abc import Callable
from weakref import WeakValueDictionary, ref

from stormsail.fleet.board import Board
from stormsail.fleet.breaker import SharedBreaker
from stormsail.fleet.site import Site
from stormsail.fleet.slots import SharedSlots
from stormsail.fleet.turns import SharedTurns
from stormsail.guards import Bulkhead, Dependency, RateLimit


class Limits:
    """Dependencies of one name have the same."""

    def __init__(self, site: Site, dependency: Dependency) -> None:
        self.slots = SharedSlots(site, dependency.name)
        self.turns = SharedTurns(site, dependency.name, dependency.group)


class Member:
    """What a dependency's guards ask: a `guards.Shared`."""

    def __init__(
        self, dependency: Dependency, breaker: SharedBreaker, limits: Limits, bulkhead: bool
    ) -> None:
        self.dependency = ref(dependency)
        self.breaker = breaker
        self.shares_bulkhead = bulkhead
        self.stop_hearing: Callable[[], object] = dependency.listen(breaker.hear)
        self.limits = limits

    def grant_probe(self) -> bool:
        return self.breaker.grant_probe()

    def take_slot(self, policy: Bulkhead, /) -> bool:
        return not self.shares_bulkhead or self.limits.slots.take(policy)

    def free_slot(self) -> None:
        self.limits.slots.free()

    def take_turn(self, policy: RateLimit, /) -> float:
        return self.limits.turns.take(policy)


class Members:
    def __init__(self, site: Site, board: Board, exclude: frozenset[str], bulkheads: bool) -> None:
        self.changed = True  # Since the last report.
        self._site = site
        self._board = board
        self._exclude = exclude
        self._bulkheads = bulkheads
        self._lock = threading.RLock()
        self._members: WeakValueDictionary[int, Member] = WeakValueDictionary()
        self._limits: WeakValueDictionary[str, Limits] = WeakValueDictionary()
        self._unsettled: dict[SharedBreaker, None] = {}

    def add(self, dependency: Dependency) -> None:
        if dependency.name in self._exclude or dependency.group in self._exclude:
            return
        breaker = SharedBreaker(self._site, dependency, self._attend)
        # Before its first call, and with no I/O.
        breaker.follow(self._board.verdicts.get(dependency.name))
        with self._lock:
            known = self._members.get(id(dependency))
            if known is not None and known.dependency() is dependency:
                return
            limits = self._limits.setdefault(dependency.name, Limits(self._site, dependency))
            member = self._members[id(dependency)] = Member(dependency, breaker, limits, self._bulkheads)
        dependency.share(member)
        self._unsettled[breaker] = None  # A verdict may have come meanwhile.
        if dependency.name == dependency.group:
            self.changed = True

    def all(self) -> list[tuple[Dependency, Member]]:
        with self._lock:
            members = list(self._members.values())
        return [(dependency, member) for member in members if (dependency := member.dependency())]

    def limits(self) -> list[Limits]:
        with self._lock:
            return list(self._limits.values())

    def publish(self) -> None:
        for breaker in list(self._unsettled):
            del self._unsettled[breaker]  # First, so that news which comes meanwhile puts it back.
            settled = False
            try:
                if verdict := breaker.publish():
                    self._board.verdicts[breaker.name] = verdict
                breaker.follow(self._board.verdicts.get(breaker.name))
                settled = breaker.settle()
            finally:
                if not settled:
                    self._unsettled[breaker] = None

    def follow(self) -> None:
        for dependency, member in self.all():
            member.breaker.follow(self._board.verdicts.get(dependency.name))

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        for limits in self.limits():
            limits.slots.after_fork()
            limits.turns.after_fork()
        for _, member in self.all():
            member.breaker.after_fork()

    def remove_all(self) -> None:
        for dependency, member in self.all():
            member.stop_hearing()
            dependency.share(None)

    def _attend(self, breaker: SharedBreaker) -> None:
        self._unsettled[breaker] = None
        self.changed = True
