"""The vocabulary of a schedule: the moves that it is made of, and how it ended."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from stormsail.store.changes import NewRun
from stormsail.testing.explorer.report import Kind
from stormsail.values.failures import Failure

Fault = Literal["", "fails", "loses_reply", "twice", "late", "crashes_after", "crash", "not_sent"]

OUTSIDE = ""  # The run of a move that belongs to none: time passing, or a crash.


class Move(NamedTuple):
    """The same on every run of a schedule, so it holds no values."""

    run: str
    kind: Literal["begin", "go_on", "arrive", "commit", "signal", "cancel", "time", "crash"]
    subject: str = ""  # A command's id, such as "step:charge#1", or a signal's name.
    path: tuple[int, ...] = ()
    label: str = ""
    fault: Fault = ""


# Gives an index. The first move is the one that switches least.
Chooser = Callable[[Sequence[Move]], int]


class Choice(NamedTuple):
    offered: tuple[Move, ...]
    taken: int
    staying: str | None  # The run that moved last, if it could have gone on.
    just_locked: bool  # That run's last move only took a lock.

    def cost(self, index: int) -> int:
        """How far a move strays from running each saga to its end, with nothing going wrong."""
        move = self.offered[index]
        if move.fault == "crash":
            return 1
        usual = self.offered[0]
        strays = index > 0 and (
            move.kind in ("time", "signal", "cancel")
            or (self.staying is not None and (move.run, move.subject) != (usual.run, usual.subject))
        )
        return strays + bool(move.fault)


@dataclass
class Line:
    """A move as it was played. `notes` are what came of it, each for the run that it names."""

    move: Move
    calls: list[str] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)
    changed: bool = False  # Whether the observed state did. Known only when a finding is explained.


@dataclass
class RunState:
    name: str
    origin: NewRun
    parent: str | None = None
    status: str = "pending"
    stored: bool = False
    failure: Failure | None = None  # Why it is undone.
    without_undo: set[str] = field(default_factory=set)
    undone: set[str] = field(default_factory=set)
    cut_off: set[str] = field(default_factory=set)  # Steps that failed for good by the explorer's doing.

    @property
    def ended(self) -> bool:
        return self.status in ("completed", "undone", "rejected")


@dataclass
class Ending:
    runs: dict[str, RunState] = field(default_factory=dict)
    completed: list[str] = field(default_factory=list)  # In the order that they did.
    choices: list[Choice] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    lockers: dict[str, set[str]] = field(default_factory=dict)  # The runs that asked for each key.
    state: Any = None
    observed: bool = False
    problem: tuple[Kind, str] | None = None
    cut_short: bool = False  # It grew so long that its later moves were not varied.
    timer_withheld: bool = False  # A timer could have gone off early, but too many already had.

    @property
    def schedule(self) -> tuple[int, ...]:
        return tuple(choice.taken for choice in self.choices)

    @property
    def switches(self) -> int:
        runs = [line.move.run for line in self.lines if line.move.run != OUTSIDE]
        return sum(one != other for one, other in itertools.pairwise(runs))

    @property
    def splits(self) -> list[tuple[Move, Move]]:
        """Each move that takes up a half-done step, with the other step's move that came just before."""
        moves = [line.move for line in self.lines if line.move.kind in ("begin", "go_on")]
        return [
            (move, before)
            for before, move in itertools.pairwise(moves)
            if move.kind == "go_on" and (before.run, before.subject) != (move.run, move.subject)
        ]

    @property
    def faults(self) -> list[Move]:
        return [line.move for line in self.lines if line.move.fault]
