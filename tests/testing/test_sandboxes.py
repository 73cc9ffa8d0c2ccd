import asyncio
import contextlib
import sqlite3
from datetime import timedelta

import pytest

from stormsail import (
    CallTimeoutError,
    Dependency,
    Engine,
    RunNotFoundError,
    RunStuckError,
    UsageError,
    blocking,
    current_step,
    lock,
    receive,
    resources,
    saga,
    sleep,
    spawn,
    step,
    task,
)
from stormsail.testing import SkippingClock, drain, failing, fresh_guards, outage, rehearse, sandbox, slow

DAY = 24 * 3600
sms = Dependency("sms", timeout=2)
sent = []


@task(via=sms)
async def text(words: str) -> None:
    await asyncio.sleep(0.005)  # Real I/O, which drain must wait for.
    sent.append(words)


@step(via=sms)
async def ping() -> None:
    sent.append("ping")


@saga
async def pinging() -> None:
    await ping()


@saga
async def remind(days: int) -> str:
    await lock("reminder")
    for day in range(days):
        await sleep(DAY)
        await spawn(text(f"day {day + 1}"))
    return "reminded"


@saga
async def approval() -> str:
    return await receive("answer", str, timeout=DAY)


@task(via=sms)
def text_blocking(words: str) -> None:
    sent.append(words)


@saga
def remind_blocking() -> str:
    blocking.sleep(3 * DAY)
    blocking.spawn(text_blocking("later"))
    return "reminded"


NOWHERE = "sqlite:////nonexistent/production.db"
engine = Engine(NOWHERE, sagas=[text, remind, approval, pinging], work=False)
blocking_engine = blocking.Engine(NOWHERE, sagas=[text_blocking, remind_blocking])


@pytest.fixture(autouse=True)
def clock():
    sent.clear()
    with fresh_guards(), SkippingClock() as skipping:
        yield skipping


async def test_drain_runs_what_is_due_and_advance_passes_days(store, clock):
    async with sandbox(engine, store):
        began = clock.monotonic()
        run = await engine.start(remind(3))
        await engine.start(text("now"))
        await drain(engine)
        assert (sent, await run.status(), clock.monotonic()) == (["now"], "waiting", began)
        await drain(engine, advance=timedelta(days=2, hours=23))
        assert (sent, await run.status()) == (["now", "day 1", "day 2"], "waiting")
        await drain(engine, advance=3601)
        assert (sent[-1], await run.status()) == ("day 3", "completed")
    assert "production.db" in repr(engine)


async def test_an_awaited_result_skips_the_waits_before_it(store, clock):
    async with sandbox(engine, store):
        began = clock.monotonic()
        assert await engine.run(remind(3)) == "reminded"
        assert clock.monotonic() - began == pytest.approx(3 * DAY, abs=1)
        with pytest.raises(TimeoutError, match="no signal"):
            await engine.run(approval())
        run = await engine.start(approval())
        await drain(engine)
        assert await run.send("answer", "yes")
        assert await run.result() == "yes"


def test_a_blocking_engine_does_the_same(store):
    with sandbox(blocking_engine, store):
        with outage(sms):
            run = blocking_engine.start(text_blocking("hello"))
            drain(blocking_engine, advance=60)
            assert (sent, run.status()) == ([], "waiting")
        drain(blocking_engine, advance=60)
        assert (sent, run.status()) == (["hello"], "completed")
        assert blocking_engine.run(remind_blocking()) == "reminded"
        drain(blocking_engine)
        assert sent == ["hello", "later"]
    assert "production.db" in repr(blocking_engine)


async def test_no_run_or_lock_reaches_the_next_test(store):
    for _ in range(2):
        async with sandbox(engine, store):
            with pytest.raises(RunNotFoundError):
                await engine.get("same").status()
            assert await engine.holders("reminder") == []
            await engine.start(remind(1), id="same")
            await drain(engine)
            assert await engine.holders("reminder") == ["same"]


async def test_runs_that_the_store_already_had_are_kept(tmp_path):
    url = f"sqlite:///{tmp_path}/test.db"
    async with engine.copy(url) as earlier:
        await earlier.start(approval(), id="earlier")
    async with sandbox(engine, url):
        await engine.start(approval())
    async with engine.copy(url) as later:
        assert await later.get("earlier").status() in ("pending", "waiting")


async def test_drain_finds_a_run_that_the_application_enqueued(tmp_path):
    async with sandbox(engine, f"sqlite:///{tmp_path}/test.db"):
        with contextlib.closing(sqlite3.connect(tmp_path / "test.db")) as db, db:
            db.execute("BEGIN")
            engine.enqueue(text("queued"), connection=db)
        await drain(engine)
        assert sent == ["queued"]


async def test_drain_leaves_a_step_that_waits_for_the_clock():
    async with sandbox(engine):
        with slow(sms, 600):
            run = await engine.start(pinging())
            await drain(engine, advance=1.9)
            assert await run.status() == "running"
            await drain(engine, advance=0.2)
            assert await run.status() == "undone"
        with pytest.raises(CallTimeoutError):
            await run.result()


async def test_a_day_of_retries_passes_at_once():
    sms.configure(breaker=None)
    async with sandbox(engine):
        with failing(sms) as fault, pytest.raises(RunStuckError, match="still failed after 86400 s"):
            await engine.run(text("never"))
    assert fault.hits > 100


async def test_pruning_does_not_move_the_clock(clock):
    async with sandbox(engine, keep=DAY):
        began = clock.monotonic()
        await engine.start(text("now"))
        await drain(engine)
        await asyncio.sleep(0.01)
        assert clock.monotonic() == began


async def test_drain_names_a_step_that_never_ends():
    began = asyncio.Event()

    @task
    async def hang() -> None:
        began.set()
        await asyncio.Event().wait()

    async with sandbox(Engine(sagas=[hang])) as hanging:
        await hanging.start(hang(), id="r1")
        await began.wait()
        with pytest.raises(TimeoutError, match="busy with step 'hang' of run 'r1'"):
            await drain(hanging, timeout=0.05)


async def test_the_application_may_open_the_engine_itself():
    with sandbox(engine):
        async with engine:
            await engine.run(text("hello"))
            with pytest.raises(UsageError, match="open already"), sandbox(engine):
                pass
    assert sent == ["hello"]


async def test_a_rehearsal_gives_a_step_and_its_undo_one_key():
    seen = []

    @step
    async def charge(amount: int, currency: str = "EUR") -> str:
        now = current_step()
        seen.append((now.key, now.idempotency_key(), now.attempt, now.resource(str)))
        return "receipt"

    @charge.undo
    def refund(receipt, amount, currency):
        now = current_step()
        seen.append((now.key, now.idempotency_key(), now.attempt, (receipt, amount, currency)))

    call = rehearse(charge, 10)
    with resources("gateway"):
        await call.do()
        call.undo(await call.do())
    call.undo()
    keys, provider_keys, attempts, given = zip(*seen, strict=True)
    assert set(keys) == {call.key} != {rehearse(charge, 10).key}
    assert provider_keys[0] == provider_keys[1] != provider_keys[2] == provider_keys[3]
    assert attempts == (1, 2, 1, 2)
    assert given == ("gateway", "gateway", ("receipt", 10, "EUR"), (None, 10, "EUR"))


def test_a_rehearsal_takes_methods_and_tasks():
    class Till:
        @step
        def ring(self, amount: int) -> int:
            return amount

        @ring.undo
        def void(self, result, amount):
            self.voided = (result, amount)

    till = Till()
    call = rehearse(till.ring, 5)
    call.undo(call.do())
    rehearse(text_blocking, "hello").do()
    assert (till.voided, sent) == ((5, 5), ["hello"])
    with pytest.raises(UsageError, match="has no undo"):
        rehearse(ping).undo()
