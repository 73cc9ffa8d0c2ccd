"""Lists a scenario's schedules, each once, the simplest first.

A schedule is the index taken at each choice, and 0 from there on. Playing one shows its neighbours: those
that share its start and then take another move. When none is left, the search is complete.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from stormsail.testing.explorer.moves import OUTSIDE, Choice, Ending, Move
from stormsail.testing.explorer.table import describe


class DivergedError(Exception):
    """A schedule that was run again did not offer the same moves."""


class Branch(NamedTuple):
    """The first `depth` of an earlier schedule's choices, and then the move `taken`."""

    earlier: Sequence[Choice] = ()
    depth: int = -1
    taken: int = 0
    cost: int = 0

    @classmethod
    def repeating(cls, ending: Ending) -> Branch:
        choices = ending.choices
        return cls(choices, len(choices) - 1, choices[-1].taken) if choices else cls()


class Follower:
    """Chooses along a branch, and checks that it is offered what was offered before."""

    def __init__(self, branch: Branch) -> None:
        self._branch = branch
        self._position = -1

    def __call__(self, offered: Sequence[Move]) -> int:
        self._position = position = self._position + 1
        earlier, depth, index, _ = self._branch
        if position > depth:
            return 0
        if tuple(offered) != earlier[position].offered:
            was, now = (_listed(moves) for moves in (earlier[position].offered, offered))
            raise DivergedError(f"could first go on with [{was}] and then with [{now}]")
        return index if position == depth else earlier[position].taken

    def check_arrived(self) -> None:
        if self._position < self._branch.depth:
            raise DivergedError("ended sooner the second time")


def _listed(moves: Sequence[Move]) -> str:
    return "; ".join(f"{move.run} {describe(move)}".strip() for move in moves if not move.fault)


class Frontier:
    def __init__(self, seed: int = 0) -> None:
        self._random = random.Random(seed)
        self._by_cost: defaultdict[int, list[Branch]] = defaultdict(list, {0: [Branch()]})
        self._contending: set[str] = set()  # Runs that have asked for the same key as another.
        self._set_aside: defaultdict[str, list[Branch]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._by_cost)

    def take(self, *, anywhere: bool = False) -> Branch:
        """One of the cheapest, or with `anywhere` one of any cost, which is how deep schedules get a turn."""
        cost = self._random.choice(sorted(self._by_cost)) if anywhere else min(self._by_cost)
        branches = self._by_cost[cost]
        index = self._random.randrange(len(branches)) if cost else 0
        branches[index], branches[-1] = branches[-1], branches[index]
        if len(branches) == 1:
            del self._by_cost[cost]
        return branches.pop()

    def extend(self, branch: Branch, ending: Ending) -> None:
        self._contending.update(run for runs in ending.lockers.values() if len(runs) > 1 for run in runs)
        for run in self._contending & self._set_aside.keys():
            for waiting in self._set_aside.pop(run):
                self._by_cost[waiting.cost].append(waiting)
        for depth, choice in enumerate(ending.choices[branch.depth + 1 :], branch.depth + 1):
            for index, move in enumerate(choice.offered[1:], 1):
                new = Branch(ending.choices, depth, index, branch.cost + choice.cost(index))
                locker = choice.staying if choice.just_locked else None
                # While no other run wants its keys, switching just after a lock is switching just before it.
                if locker and locker not in self._contending and move.run not in (locker, OUTSIDE):
                    self._set_aside[locker].append(new)
                else:
                    self._by_cost[new.cost].append(new)
