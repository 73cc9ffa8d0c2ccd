import asyncio
import contextlib
import random
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import httpx
import pytest

from stormsail import (
    OutcomeUnknownError,
    RunStuckError,
    UsageError,
    current_step,
    receive,
    saga,
    sleep,
    step,
)
from tests.sagas.support import DeclinedError, pass_time, quiet


def version(*steps):
    @saga(name="trip")
    async def trip() -> None:
        for one in steps:
            await one()

    return trip


async def interrupted(open_engine, journal, trip, at):
    """Leaves the run "t" in the store with the step `at` in flight."""
    engine = await open_engine(trip)
    await engine.start(trip(), id="t")
    await journal.began[at].wait()
    await engine.close()


async def test_after_a_restart_with_no_traffic_only_the_step_in_flight_runs_again(open_engine, journal):
    trip = version(journal.step("a"), journal.step("b", asyncio.Event()), journal.step("c"))
    await interrupted(open_engine, journal, trip, "b")
    await open_engine(trip)
    await journal.began["c"].wait()
    assert journal == ["a", "b", "b", "c"]
    assert len(set(journal.keys["b"])) == 1


async def test_a_step_cut_by_a_crash_is_undone_even_if_it_is_then_refused(open_engine, journal):
    trip = version(journal.step("a", asyncio.Event(), DeclinedError()))
    await interrupted(open_engine, journal, trip, "a")
    with pytest.raises(DeclinedError):
        await (await open_engine(trip)).get("t").result()
    assert journal == ["a", "a", "undo a None"]


async def test_an_at_most_once_step_cut_by_a_crash_is_undone_not_repeated(open_engine, journal):
    trip = version(journal.step("a", asyncio.Event(), at_most_once=True))
    await interrupted(open_engine, journal, trip, "a")
    with pytest.raises(OutcomeUnknownError):
        await (await open_engine(trip)).get("t").result()
    assert journal == ["a", "undo a None"]


async def test_the_decision_to_undo_stands_even_if_the_code_would_now_go_on(open_engine, journal):
    a, b, c = journal.step("a"), journal.step("b", undo=[asyncio.Event()]), journal.step("c")

    async def bug():
        raise KeyError("bug")

    await interrupted(open_engine, journal, version(a, b, bug), "undo b B")
    with pytest.raises(KeyError):
        await (await open_engine(version(a, b, c))).get("t").result()
    assert journal == ["a", "b", "undo b B", "undo b B", "undo a A"]


async def test_a_key_does_not_shift_when_a_deploy_adds_a_step(open_engine, journal):
    a, b, added = journal.step("a"), journal.step("b", asyncio.Event()), journal.step("added")

    @saga(name="trip")
    async def newer() -> None:
        await a()
        await added()
        await b()

    await interrupted(open_engine, journal, version(a, b), "b")
    await (await open_engine(newer)).get("t").result()
    assert journal == ["a", "b", "added", "b"]
    assert len(set(journal.keys["b"])) == 1


async def test_a_step_in_flight_that_new_code_never_reaches_is_undone(open_engine, journal):
    b, added = journal.step("b", asyncio.Event()), journal.step("added", DeclinedError())

    @saga(name="trip")
    async def newer() -> None:
        await added()
        await b()

    await interrupted(open_engine, journal, version(b), "b")
    with pytest.raises(DeclinedError):
        await (await open_engine(newer)).get("t").result()
    assert journal == ["b", "added", "undo b None"]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("inserted", "step 'a' is in the history, but today's code calls step 'other' there"),
        ("arguments", "step 'a' is called with other arguments"),
        ("raises", "step 'a' is in the history, but today's code raises NameError"),
        ("emptied", "step 'a' is in the history, but today's code ends without it"),
        ("renamed", "step 'b' had begun"),
        ("retyped", "step 'a' has a result that today's code cannot read"),
    ],
)
async def test_other_code_makes_a_run_stuck_until_the_old_code_is_back(open_engine, journal, change, problem):
    a, b, other = journal.step("a"), journal.step("b", asyncio.Event()), journal.step("other")

    @step(name="a")
    async def retyped(tag: str = "") -> int: ...

    async def broken():
        raise NameError

    changed = {
        "inserted": [other, a, b],
        "arguments": [lambda: a("x"), b],
        "raises": [broken],
        "emptied": [],
        "renamed": [a, other],
        "retyped": [retyped, b],
    }[change]
    await interrupted(open_engine, journal, version(a, b), "b")
    newer = await open_engine(version(*changed))
    with pytest.raises(RunStuckError, match=problem):
        await newer.get("t").result()
    await newer.close()
    assert journal == ["a", "b"]
    run = (await open_engine(version(a, b))).get("t")
    assert await run.resume()
    await run.result()
    assert journal == ["a", "b", "b"]


async def test_a_new_parameter_with_a_default_strands_no_run(open_engine):
    @step(name="a")
    async def old(seats: set[str]) -> None: ...

    @step(name="a")
    async def new(seats: set[str], note: str = "") -> None: ...

    def using(one):
        @saga(name="trip")
        async def trip() -> None:
            await one({"1A", "2B", "3C"})
            await receive("go")

        return trip

    engine = await open_engine(first := using(old))
    await engine.start(first(), id="t")
    await quiet(engine)
    await engine.close()
    run = (await open_engine(using(new))).get("t")
    await run.send("go")
    assert await run.result() is None


@pytest.mark.parametrize("seed", range(3))
async def test_parallel_branches_meet_their_own_results_and_keys_in_every_replay(open_engine, clock, seed):
    rng = random.Random(seed)
    keys, orders = [], []

    @step
    async def leg(same: str) -> str:
        for _ in range(rng.randrange(30)):
            await asyncio.sleep(0)
        keys.append(current_step().key)
        return keys[-1]

    @saga
    async def tour() -> list[list[str]]:
        order = []

        async def branch(number):
            got = []
            for _ in range(3):
                got.append(await leg("the same arguments"))
                order.append(number)
                await sleep(10 * (1 + number % 2))
            return got

        legs = await asyncio.gather(*map(branch, range(4)))
        orders.append((order, legs))
        await sleep(10)
        return legs

    engine = await open_engine(tour)
    run = await engine.start(tour())
    while await run.status() != "completed":
        await pass_time(clock, engine, 10)
    assert sorted(key for legs in await run.result() for key in legs) == sorted(set(keys))
    assert len(keys) == 12
    assert orders[0] == orders[1]


@dataclass
class Fare:
    price: Decimal
    leaves: datetime
    seat: tuple[int, str]
    note: str


class SoldOutError(DeclinedError):
    def __init__(self, fare):
        super().__init__(f"gone at {fare.price}")
        self.fare = fare


async def test_values_and_exceptions_are_the_same_live_and_in_replay(open_engine):
    fare = Fare(Decimal("0.10"), datetime(2027, 3, 27, 9, tzinfo=ZoneInfo("Asia/Amman")), (1, "A"), "رحلة\0")
    seen = []

    @step
    async def echo(fare: Fare, *more: int, fail: bool = False, **extra: Decimal) -> Fare:
        assert (more, extra) in (((), {}), ((1, 2), {"tax": Decimal("0.20")}))
        if fail:
            raise SoldOutError(fare)
        return fare

    @saga
    async def trip(fare: Fare) -> Fare:
        echoed = await echo(fare, 1, 2, tax=Decimal("0.20"))
        try:
            await echo(fare, fail=True)
        except SoldOutError as error:
            seen.append(repr((fare, echoed, error.fare, str(error))))
        await receive("go")
        return echoed

    engine = await open_engine(trip)
    run = await engine.start(trip(fare))
    await quiet(engine)
    await run.send("go")
    assert repr(await run.result()) == repr(await engine.get(run.id).result()) == repr(fare)
    assert seen == [repr((fare, fare, fare, "gone at 0.10"))] * 2


async def test_a_task_group_cancels_its_branches_in_the_same_order_in_every_replay(open_engine, journal):
    fail, tidy = journal.step("fail", DeclinedError()), journal.step("tidy")

    async def branch(tag):
        try:
            await sleep(600)
        finally:
            await tidy(tag)

    @saga
    async def trip() -> None:
        with contextlib.suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                for tag in "abcdef":
                    group.create_task(branch(tag))
                await fail()
        await receive("go")

    engine = await open_engine(trip)
    run = await engine.start(trip())
    await quiet(engine)
    await run.send("go")
    await run.result()


async def test_as_completed_is_replayed_over_tasks_and_refused_over_coroutines(open_engine, journal):
    book = journal.step("book")

    @saga
    async def trip(as_tasks: bool) -> None:
        bookings = [asyncio.create_task(book(tag)) if as_tasks else book(tag) for tag in "abcdefgh"]
        for booking in asyncio.as_completed(bookings):
            await book(await booking)
        await receive("go")

    engine = await open_engine(trip)
    runs = [await engine.start(trip(as_tasks)) for as_tasks in (True, False)]
    await quiet(engine)
    for run in runs:
        await run.send("go")
    await runs[0].result()
    with pytest.raises(UsageError, match="give it tasks"):
        await runs[1].result()


async def test_a_body_can_read_the_status_of_an_http_error(open_engine):
    @step
    async def charge() -> None:
        httpx.Response(402, request=httpx.Request("POST", "http://localhost/")).raise_for_status()

    @saga
    async def trip() -> int:
        try:
            await charge()
        except httpx.HTTPStatusError as error:
            return error.response.status_code
        return 200

    assert await (await open_engine(trip)).run(trip()) == 402
