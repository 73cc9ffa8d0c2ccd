"""Decides whether some serial order of the runs that completed gives the state that a schedule did.

One order may allow several states, since a signal can beat its timeout or not, and a saga's own branches
can finish either way round. So each order has a small search of its own, which goes only as far as needed.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from stormsail.errors import UsageError
from stormsail.testing.explorer.moves import Ending, RunState
from stormsail.testing.explorer.rig import Rig
from stormsail.testing.explorer.search import Follower, Frontier
from stormsail.testing.explorer.trial import Trial

_MAX_SERIAL_TRIALS = 2000


class Allowed(NamedTuple):
    order: tuple[str, ...]
    state: Any
    runs: frozenset[str]  # With those that they spawned.


class _Order:
    def __init__(self, runs: Sequence[RunState]) -> None:
        self.runs = runs
        self.untried = Frontier()
        self.allowed: list[Allowed] = []


class Judge:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._orders: dict[Hashable, dict[tuple[str, ...], _Order]] = {}

    def _known(self, ending: Ending) -> dict[tuple[str, ...], _Order]:
        runs = [ending.runs[name] for name in sorted(ending.completed)]
        # A run whose parent was undone is started from the arguments that it had.
        key = tuple(
            (run.name, frozenset(run.cut_off), run.parent in ending.completed or run.origin.arguments)
            if run.parent
            else (run.name, frozenset(run.cut_off))
            for run in runs
        )
        return self._orders.setdefault(key, {})

    def allowed(self, ending: Ending) -> list[Allowed]:
        """All of them, once `is_serializable` has said no."""
        found = [allowed for _, order in sorted(self._known(ending).items()) for allowed in order.allowed]
        return [allowed for allowed in found if allowed.runs <= ending.runs.keys()]

    async def is_serializable(self, ending: Ending) -> bool:
        if not ending.observed or any(allowed.state == ending.state for allowed in self.allowed(ending)):
            return True
        known, trials = self._known(ending), 0
        for names in _orders_of(ending):
            order = known.get(names) or known.setdefault(names, _Order([ending.runs[n] for n in names]))
            while order.untried:
                if (trials := trials + 1) > _MAX_SERIAL_TRIALS:
                    raise UsageError(
                        f"none of {_MAX_SERIAL_TRIALS:,} serial orders gives {ending.state!r}, and there are "
                        "too many to try them all; use fewer calls, or an invariant= in place of observe="
                    )
                found = await self._try_next(order, names)
                if found and found.state == ending.state and found.runs <= ending.runs.keys():
                    return True
        return False

    async def _try_next(self, order: _Order, names: tuple[str, ...]) -> Allowed | None:
        branch = order.untried.take()
        serial = await Trial(self._rig, Follower(branch), serial=order.runs).play()
        order.untried.extend(branch, serial)
        found = Allowed(names, serial.state, frozenset(serial.runs))
        if serial.problem is not None or len(serial.completed) < len(names) or found in order.allowed:
            return None
        order.allowed.append(found)
        return found


def _orders_of(ending: Ending) -> Iterator[tuple[str, ...]]:
    """Each run comes after the one that spawned it. The order in which they completed is tried first."""

    def after(placed: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        left = [name for name in ending.completed if name not in placed]
        ready = [name for name in left if ending.runs[name].parent not in left]
        if not left:
            return iter([placed])
        return itertools.chain.from_iterable(after((*placed, name)) for name in ready)

    return after(())
