"""`explore`: search, and on a finding confirm it, shrink it and explain it."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import re
import time
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec

from stormsail import validate
from stormsail.errors import SettingError, UsageError
from stormsail.testing.explorer.advice import countermeasure
from stormsail.testing.explorer.judge import Judge
from stormsail.testing.explorer.moves import Chooser, Ending
from stormsail.testing.explorer.report import AnomalyError, Report, not_deterministic
from stormsail.testing.explorer.rig import Rig
from stormsail.testing.explorer.scenario import ScenarioFunction, loop_is_hidden
from stormsail.testing.explorer.search import Branch, DivergedError, Follower, Frontier
from stormsail.testing.explorer.shrink import shrink
from stormsail.testing.explorer.slips import Slips
from stormsail.testing.explorer.table import table
from stormsail.testing.explorer.trial import Trial

P = ParamSpec("P")

_MAX_MOVES = 1000
_WARM_UPS = 2
_ALLOWED_SHOWN = 6


async def explore(
    scenario: ScenarioFunction,
    *,
    faults: int = 0,
    max_schedules: int = 10_000,
    max_seconds: validate.Duration = 30,
    max_moves: int = _MAX_MOVES,
    seed: int = 0,
    replay: str | None = None,
) -> Report:
    """Run a scenario's sagas in every order, or in a sample of them, and raise AnomalyError at a bad one.

    `scenario` is called afresh for each schedule. Each may have up to `faults` failures, lost replies,
    duplicates and crashes. One that takes `max_moves` never ends. `replay` runs just a finding's schedule.
    """
    __tracebackhide__ = True
    if not callable(scenario):
        raise UsageError(
            "explore takes a function that returns a Scenario, since each schedule needs a new one"
        )
    validate.count("faults", faults, least=0)
    validate.count("max_schedules", max_schedules)
    validate.count("seed", seed, least=0)
    seconds = validate.seconds("max_seconds", max_seconds)
    if replay is not None and not (isinstance(replay, str) and re.fullmatch(r"\d{1,6}(\.\d{1,6})*", replay)):
        raise SettingError(f'replay must be copied from a finding, such as "0.1.1", not {replay!r}')
    began = time.monotonic()
    async with Rig.opened(scenario, validate.count("max_moves", max_moves)) as rig:
        search = _Search(rig, faults)
        try:
            found = await (search.replay(replay) if replay else search.run(max_schedules, seconds, seed))
        except DivergedError as difference:
            raise not_deterministic(str(difference)) from None
        error = None if found is None else await search.explain(found)
    if error is not None:
        raise error
    return Report(search.schedules, search.complete, time.monotonic() - began)


def _blocking(function: Callable[P, Coroutine[Any, Any, Report]]) -> Callable[P, Report]:
    @functools.wraps(function, assigned=())
    def explore_blocking(*args: P.args, **kwargs: P.kwargs) -> Report:
        """`explore`, for a test that is a plain function."""
        __tracebackhide__ = True
        if asyncio._get_running_loop() is not None:
            raise UsageError("an event loop is running here, so use `await explore(...)`")
        # A loop of its own making, which leaves the thread's current loop as it was.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            context = contextvars.copy_context()
            context.run(loop_is_hidden.set, True)
            return runner.run(function(*args, **kwargs), context=context)

    return explore_blocking


explore_blocking = _blocking(explore)


class _Search:
    def __init__(self, rig: Rig, faults: int) -> None:
        self._rig = rig
        self._faults = faults
        self._judge = Judge(rig)
        self.schedules = 0
        self.complete = False

    async def run(self, max_schedules: int, seconds: float, seed: int) -> Ending | None:
        # A cache or a pool that is still filling makes calls that later schedules do not.
        for _ in range(_WARM_UPS):
            with contextlib.suppress(DivergedError):
                return await self._run(max_schedules, seconds, seed)
        return await self._run(max_schedules, seconds, seed)

    async def _run(self, max_schedules: int, seconds: float, seed: int) -> Ending | None:
        self._judge, self.schedules = Judge(self._rig), 0
        frontier, slips, began, whole = Frontier(seed), Slips(), time.monotonic(), True
        while frontier and self.schedules < max_schedules:
            spent = (time.monotonic() - began) / seconds
            if spent >= 1 and self.schedules:
                break
            # Most races need a switch or two, so the simplest schedules get most of the budget.
            branch = frontier.take(anywhere=self.schedules % 4 == 3 and self.schedules > 200)
            ending = await self._follow(branch)
            self.schedules += 1
            if self.schedules == 1:
                await self._confirm(ending)
            if (await self._judged(ending)).problem is not None:
                if self.schedules > 1:
                    await self._confirm(ending)
                return await shrink(ending, self._play)
            frontier.extend(branch, ending)
            slips.note(ending)
            whole = whole and not (ending.cut_short or ending.timer_withheld)
        slips.check()
        self.complete = whole and not frontier
        return None

    async def replay(self, schedule: str) -> Ending | None:
        indexes = map(int, schedule.split("."))
        # Once the code is fixed, a move may no longer be there to take.
        ending = await self._play(lambda offered: index if (index := next(indexes, 0)) < len(offered) else 0)
        self.schedules = 1
        return ending if ending.problem else None

    async def _follow(self, branch: Branch, explain: bool = False) -> Ending:
        follower = Follower(branch)
        ending = await Trial(self._rig, follower, faults=self._faults, explain=explain).play()
        follower.check_arrived()
        return ending

    async def _play(self, choose: Chooser) -> Ending:
        return await self._judged(await Trial(self._rig, choose, faults=self._faults).play())

    async def _judged(self, ending: Ending) -> Ending:
        if ending.problem is None and not await self._judge.is_serializable(ending):
            completed = " and ".join(ending.completed)
            ending.problem = (
                "not_serializable",
                (
                    f"No serial order of the runs that completed ({completed}) gives this state"
                    if completed
                    else "No run completed, and yet the state has changed"
                ),
            )
        return ending

    async def _confirm(self, ending: Ending) -> None:
        again = await self._follow(Branch.repeating(ending))
        if again.state != ending.state:
            raise not_deterministic(f"gave first {ending.state!r} and then {again.state!r}")
        if [line.move for line in again.lines] != [line.move for line in ending.lines]:
            raise DivergedError("made other calls the second time")
        if again.completed != ending.completed:
            raise not_deterministic(f"completed first {ending.completed} and then {again.completed}")

    async def explain(self, ending: Ending) -> AnomalyError:
        assert ending.problem is not None
        kind, headline = ending.problem
        # `observe` was written for the end of a schedule, and may fail halfway. The finding stands anyway.
        with contextlib.suppress(Exception):
            watched = None if ending.cut_short else await self._follow(Branch.repeating(ending), explain=True)
            if watched is not None and watched.state == ending.state:
                ending.lines = watched.lines
        allowed = self._judge.allowed(ending) if kind == "not_serializable" else []
        schedule = re.sub(r"(\.0)+$", "", ".".join(map(str, ending.schedule))) or "0"
        name = getattr(self._rig.scenario, "__name__", "")
        call = [name if name.isidentifier() else "scenario", *[f"faults={self._faults}"] * (self._faults > 0)]
        call += [f"max_moves={self._rig.max_moves}"] * (self._rig.max_moves != _MAX_MOVES)
        advice = countermeasure(ending)
        facts = [f"Got:      {ending.state!r}"] * ending.observed
        for order, state, _ in allowed[:_ALLOWED_SHOWN]:
            facts.append(f"Allowed:  {state!r}  ({', then '.join(order) or 'nothing runs'})")
        if kind == "not_serializable" and not allowed:
            facts.append("Allowed:  nothing, since no serial order completes them all")
        facts += [f"Fix:      {advice}", f'Replay:   explore({", ".join(call)}, replay="{schedule}")']
        return AnomalyError(
            "\n".join([headline, "", table(ending), "", *facts]),
            kind,
            state=ending.state,
            allowed=[found.state for found in allowed],
            countermeasure=advice,
            replay=schedule,
            switches=ending.switches,
            schedules=self.schedules,
        )
