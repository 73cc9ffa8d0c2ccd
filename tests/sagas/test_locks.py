import asyncio
import contextlib

import pytest

from stormsail import (
    DeadlockError,
    LockedError,
    RunCancelledError,
    RunStuckError,
    lock,
    pivot,
    receive,
    saga,
    sleep,
    step,
)
from tests.sagas.support import DeclinedError, pass_time, quiet


@saga
async def hold(keys: list[str], wait: float | None = None, shared: bool = False, then: str = "") -> None:
    await lock(*keys, wait=wait, shared=shared)
    await receive("go")
    if then:
        await lock(then, wait=60)


async def holding(engine, run_id, *args, **options):
    run = await engine.start(hold(*args, **options), id=run_id)
    await quiet(engine)
    return run


async def finish(engine, run):
    await run.send("go")
    await run.result()
    await quiet(engine)


async def test_a_lock_fails_at_once_naming_its_holder_and_survives_a_restart(open_engine):
    engine = await open_engine(hold)
    await holding(engine, "first", ["trip:1"])
    await engine.close()
    engine = await open_engine(hold)
    with pytest.raises(LockedError) as caught:
        await engine.run(hold(["other", "trip:1"]))
    assert (caught.value.key, caught.value.holder) == ("trip:1", "first")
    assert await engine.holders("other") == []
    await finish(engine, engine.get("first"))
    assert await engine.holders("trip:1") == []


async def test_waiters_get_the_key_in_order_and_sharers_together(open_engine):
    engine = await open_engine(hold)
    modes = {"a": False, "b": True, "c": True, "d": False, "e": True}
    runs = {name: await holding(engine, name, ["k"], 60, shared) for name, shared in modes.items()}
    for expected in (["a"], ["b", "c"], ["d"], ["e"]):
        assert await engine.holders("k") == expected
        for name in expected:
            await finish(engine, runs[name])


async def test_a_wait_that_runs_out_is_a_locked_error_and_leaves_the_line(open_engine, clock):
    engine = await open_engine(hold)
    first = await holding(engine, "first", ["k"])
    impatient, patient = await holding(engine, "b", ["k"], 30), await holding(engine, "c", ["k"], 90)
    await pass_time(clock, engine, 30)
    with pytest.raises(LockedError, match="locked by run 'first'"):
        await impatient.result()
    await finish(engine, first)
    assert await engine.holders("k") == [patient.id]


async def test_a_cancelled_waiter_leaves_the_line(open_engine):
    engine = await open_engine(hold)
    await holding(engine, "a", ["k"], shared=True)
    waiter = await holding(engine, "b", ["k"], 60)
    await holding(engine, "c", ["k"], 60, shared=True)
    await waiter.cancel()
    with pytest.raises(RunCancelledError):
        await waiter.result()
    assert await engine.holders("k") == ["a", "c"]


@pytest.mark.parametrize("keys", [("x", "y"), ("k", "k")], ids=["crossed", "both upgrade"])
async def test_in_a_deadlock_one_run_gives_way(open_engine, keys):
    engine = await open_engine(hold)
    one = await holding(engine, "one", [keys[0]], shared=True, then=keys[1])
    other = await holding(engine, "other", [keys[1]], shared=True, then=keys[0])
    await one.send("go")
    await quiet(engine)
    await other.send("go")
    with pytest.raises(DeadlockError):
        await other.result()
    await one.result()


async def test_a_lock_lasts_through_the_undos_and_stays_with_a_stuck_run(open_engine, journal):
    a = journal.step("a", TimeoutError(), undo=[DeclinedError()])

    @saga
    async def trip() -> None:
        await lock("k")
        await a()

    engine = await open_engine(trip)
    with pytest.raises(RunStuckError):
        await engine.run(trip(), id="t")
    assert await engine.holders("k") == ["t"]
    await engine.get("t").resume()
    await engine.wait_unlocked("k")
    assert await engine.get("t").status() == "undone"


async def test_locks_are_reentrant_and_a_new_one_after_the_pivot_is_an_error(open_engine):
    @saga
    async def trip() -> None:
        await asyncio.gather(lock("k", shared=True), lock("k"), lock("k"))
        await pivot()
        await lock("k")
        await lock("k", shared=True)
        await lock("new")

    with pytest.raises(RunStuckError, match=r"lock\('new'\) comes after the pivot"):
        await (await open_engine(trip)).run(trip())


async def test_a_locks_answer_is_replayed_even_if_the_key_is_now_free(open_engine, clock):
    @saga
    async def trip() -> bool:
        got = False
        with contextlib.suppress(LockedError):
            await lock("k")
            got = True
        await sleep(60)
        return got

    engine = await open_engine(hold, trip)
    first = await holding(engine, "first", ["k"])
    run = await engine.start(trip())
    await quiet(engine)
    await finish(engine, first)
    await pass_time(clock, engine, 60)
    assert await run.result() is False


async def test_code_outside_a_saga_can_wait_for_a_key_from_another_process(open_engine):
    engine, web = await open_engine(hold), await open_engine(work=False)
    first = await holding(engine, "first", ["k"])
    with pytest.raises(LockedError, match="'first'"):
        await web.wait_unlocked("k", timeout=0.001)
    waiting = asyncio.create_task(web.wait_unlocked("k"))
    await quiet(web)
    assert not waiting.done()
    await finish(engine, first)
    await waiting


async def test_no_two_runs_on_two_workers_are_ever_inside_one_lock(open_engine, journal):
    enter, leave = journal.step("enter"), journal.step("leave")

    @saga
    async def visit(number: int) -> None:
        await enter("side")
        await lock("k", wait=100)
        await enter(str(number))
        await leave(str(number))

    engines = [await open_engine(visit), await open_engine(visit)]
    await asyncio.gather(*(engines[number % 2].run(visit(number)) for number in range(40)))
    inside = [entry[5:] for entry in journal if entry != "enterside"]
    assert inside[::2] == inside[1::2]
    assert (len(inside), journal.count("enterside")) == (80, 40)


@saga
async def holder() -> None:
    await lock("k")
    await receive("go")


async def test_a_result_that_the_body_changed_is_fresh_after_a_refused_write(open_engine):
    @step
    async def quote() -> dict[str, int]:
        return {"total": 100}

    @saga
    async def order() -> int:
        price = await quote()
        price["total"] += 10
        with contextlib.suppress(LockedError):
            await lock("k")
        return price["total"]

    engine = await open_engine(holder, order)
    await engine.start(holder())
    assert await engine.run(order()) == 110


async def test_a_waiter_cancelled_while_unloaded_is_not_handed_the_lock(open_engine, journal):
    book = journal.step("book", undo=[DeclinedError()])

    @saga
    async def waiter() -> None:
        await book()
        await lock("k", wait=600)

    engine = await open_engine(holder, waiter)
    first = await engine.start(holder())
    second = await engine.start(waiter())
    await quiet(engine)
    await second.cancel()
    assert await second.wait() == "stuck"
    await first.send("go")
    await first.wait()
    assert await engine.holders("k") == []


async def test_a_def_saga_locks_and_pivots_whichever_module_it_imports_them_from(open_engine):
    @saga
    def trip() -> None:
        lock("k")
        pivot()

    engine = await open_engine(holder, trip)
    await engine.start(holder())
    with pytest.raises(LockedError):
        await engine.run(trip())


async def test_a_crowd_of_callers_in_another_process_all_hear_their_results(open_engine):
    @saga
    async def visit() -> None:
        await lock("k", wait=600)

    engine, web = await open_engine(hold, visit), await open_engine(visit, work=False)
    first = await holding(engine, "first", ["k"])
    runs = await asyncio.gather(*(web.start(visit()) for _ in range(80)))
    endings = asyncio.gather(*(run.wait() for run in runs))
    await quiet(web)
    await finish(engine, first)
    assert await endings == ["completed"] * 80
