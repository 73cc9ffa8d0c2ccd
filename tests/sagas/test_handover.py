"""A run between two owners, or two lives of one."""

import asyncio
import threading

import pytest

from stormsail import saga, step
from stormsail.store import leases
from tests.sagas.support import DeclinedError, pass_time, quiet


async def test_runs_claimed_as_the_drain_ends_do_not_hold_up_closing(open_engine, journal, monkeypatch):
    hang = journal.step("hang", asyncio.Event())

    @saga
    async def trip() -> None:
        await hang()

    await (await open_engine(trip, work=False)).start(trip(), id="t")
    claiming, go_on, claim = threading.Event(), threading.Event(), leases.claim

    def slow_claim(*args):
        claiming.set()
        go_on.wait(60)
        return claim(*args)

    monkeypatch.setattr(leases, "claim", slow_claim)
    engine = await open_engine(trip)
    await asyncio.to_thread(claiming.wait)
    closing = asyncio.create_task(engine.close())
    for _ in range(10):
        await asyncio.sleep(0)
    go_on.set()
    await closing
    assert await (await open_engine(work=False)).get("t").status() == "pending"


async def test_a_run_lost_twice_during_one_slow_function_goes_on(open_engine):
    began, go_on = threading.Event(), threading.Event()

    @step
    def slow() -> None:
        began.set()
        go_on.wait(60)

    @saga
    async def trip() -> None:
        await slow()

    engine = await open_engine(trip)
    run = await engine.start(trip())
    await asyncio.to_thread(began.wait)
    worker = engine._worker
    for _ in range(2):
        await worker.store.change(leases._disown, [worker.store.worker])
        worker.look_soon()
        await quiet(engine)
    go_on.set()
    assert await run.wait() == "completed"


async def test_a_caller_is_answered_while_a_retried_undo_hangs(open_engine, journal, clock):
    book = journal.step("book", undo=[OSError(), asyncio.Event(), asyncio.Event()])

    @saga
    async def trip() -> None:
        await book()
        raise DeclinedError

    engine = await open_engine(trip)
    await engine.start(trip(), id="t")
    await pass_time(clock, engine, 1)
    await engine.close()
    engine = await open_engine(trip)
    while "t" not in engine._worker.owned:
        await asyncio.sleep(0)
    with pytest.raises(DeclinedError):
        await engine.get("t").result()
