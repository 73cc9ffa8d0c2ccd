"""Makes a bad schedule simpler for as long as it stays bad."""

from __future__ import annotations

import itertools
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence

from stormsail.testing.explorer.moves import OUTSIDE, Chooser, Ending, Fault, Move

_SECONDS = 10


# Plainest first.
_FAULTS: tuple[Fault, ...] = ("twice", "fails", "loses_reply", "late", "crashes_after", "crash")


def _size(ending: Ending) -> tuple[int, ...]:
    oddness = sum(_FAULTS.index(move.fault) for move in ending.faults)
    return len(ending.faults), ending.switches, len(ending.splits), oddness, len(ending.lines)


def _preferring(wanted: Sequence[Move]) -> Chooser:
    """Takes the earliest of these moves that is on offer, so that a rearranged schedule can be followed."""
    left = list(wanted)

    def choose(offered: Sequence[Move]) -> int:
        for position, move in enumerate(left):
            if move in offered:
                return offered.index(left.pop(position))
        return 0

    return choose


def _simpler(ending: Ending) -> Iterator[list[Move]]:
    moves = [choice.offered[choice.taken] for choice in ending.choices]
    for index, move in enumerate(moves):
        if move.fault or move.run == OUTSIDE:
            plain = [] if move.run == OUTSIDE else [move._replace(fault="")]
            yield [*moves[:index], *plain, *moves[index + 1 :]]
        if move.fault and move.run != OUTSIDE:
            for plainer in _FAULTS[: _FAULTS.index(move.fault)]:
                yield [*moves[:index], move._replace(fault=plainer), *moves[index + 1 :]]
    for split, _ in ending.splits:  # The step whole, where it began or where it ended.
        own = [
            index
            for index, move in enumerate(moves)
            if (move.run, move.subject) == (split.run, split.subject)
        ]
        whole, others = [moves[i] for i in own], [move for i, move in enumerate(moves) if i not in own]
        for place in (own[0], own[-1] - len(own) + 1) if own else ():
            yield [*others[:place], *whole, *others[place:]]
    turns = [list(turn) for _, turn in itertools.groupby(moves, lambda move: move.run)]
    for count in range(1, len(turns)):
        yield [move for turn in turns[:count] for move in turn]
    for one, turn in enumerate(turns):
        other = next((i for i in range(one + 1, len(turns)) if turns[i][0].run == turn[0].run), None)
        if other is not None:
            joined, between = [turn + turns[other]], turns[one + 1 : other]
            for middle in (joined + between, between + joined):
                yield [move for turn in (*turns[:one], *middle, *turns[other + 1 :]) for move in turn]


async def shrink(ending: Ending, play: Callable[[Chooser], Awaitable[Ending]]) -> Ending:
    assert ending.problem is not None
    kind, deadline = ending.problem[0], time.monotonic() + _SECONDS
    candidates = _simpler(ending)
    while time.monotonic() < deadline and (moves := next(candidates, None)) is not None:
        tried = await play(_preferring(moves))
        if tried.problem is not None and tried.problem[0] == kind and _size(tried) < _size(ending):
            ending, candidates = tried, _simpler(tried)
    return ending
