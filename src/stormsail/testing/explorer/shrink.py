"""Makes a bad schedule simpler for as long as it stays bad."""

from __future__ import annotations

import itertools
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence

from stormsail.testing.explorer.moves import OUTSIDE, Chooser, Ending, Move

_SECONDS = 10


def _size(ending: Ending) -> tuple[int, int, int]:
    return len(ending.faults), ending.switches, len(ending.lines)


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
