import asyncio
import contextlib
import threading
from decimal import Decimal

import pytest

from stormsail import (
    Breaker,
    CallTimeoutError,
    CircuitOpenError,
    Dependency,
    NotSentError,
    Retry,
    RunStuckError,
    UnstorableError,
    pivot,
    saga,
    step,
)
from tests.sagas.support import DeclinedError, pass_time, quiet


class PaymentRequiredError(Exception):
    status_code = 402


def in_order(*steps):
    @saga
    async def trip() -> str:
        for one in steps:
            result = await one()
        return result

    return trip


async def test_a_saga_that_succeeds_undoes_nothing(open_engine, journal):
    trip = in_order(journal.step("a"), journal.step("b"))
    engine = await open_engine(trip)
    assert await engine.run(trip(), id="t") == "B"
    assert journal == ["a", "b"]
    assert await engine.get("t").status() == "completed"
    assert await engine.get("t").result() == "B"


@pytest.mark.parametrize(
    ("error", "undone"),
    [
        (DeclinedError("no"), False),
        (NotSentError("no route"), False),
        (LookupError("declared by refusals="), False),
        (ConnectionResetError("the reply was lost"), True),
        (ConnectionRefusedError("not declared harmless"), True),
        (PaymentRequiredError("a status is only a guess"), True),
        (CircuitOpenError("another"), True),
    ],
)
async def test_steps_are_undone_newest_first_and_the_failed_one_unless_surely_harmless(
    open_engine, journal, error, undone
):
    via = Dependency("payments", refusals=(LookupError,))
    trip = in_order(journal.step("a"), journal.step("b"), journal.step("c", error, via=via))
    engine = await open_engine(trip)
    with pytest.raises(type(error)) as caught:
        await engine.run(trip(), id="t")
    assert caught.value.__cause__ is error
    assert journal == ["a", "b", "c", *["undo c None"] * undone, "undo b B", "undo a A"]
    assert await engine.get("t").status() == "undone"
    with pytest.raises(type(error)) as again:
        await engine.get("t").result()
    assert str(again.value) == str(error)


async def test_a_step_that_its_guard_rejects_fails_at_once_and_is_not_undone(open_engine, journal):
    via = Dependency("payments")
    via.force_open()
    trip = in_order(journal.step("a"), journal.step("b", via=via))
    engine = await open_engine(trip)
    with pytest.raises(CircuitOpenError):
        await engine.run(trip())
    assert journal == ["a", "undo a A"]


async def test_a_refusal_after_an_unknown_call_inside_the_step_is_still_undone(open_engine, journal):
    @Dependency("gateway").guard(fallback=lambda error: None)
    async def authorise():
        raise ConnectionResetError

    @step
    async def charge() -> None:
        await authorise()
        raise DeclinedError

    @charge.undo
    async def refund(result):
        journal.append("refund")

    trip = in_order(charge)
    with pytest.raises(DeclinedError):
        await (await open_engine(trip)).run(trip())
    assert journal == ["refund"]


@pytest.mark.parametrize("second", ["refused", "rejected", "cancelled"])
async def test_an_unknown_first_attempt_is_undone_whatever_becomes_of_the_second(
    open_engine, journal, clock, second
):
    via = Dependency("payments", breaker=Breaker(failures=1 if second == "rejected" else 5, cooldown=30))
    trip = in_order(journal.step("a", TimeoutError(), DeclinedError(), via=via, retry=Retry(3, delay=10)))
    engine = await open_engine(trip)
    run = await engine.start(trip())
    await quiet(engine)
    if second == "cancelled":
        assert await run.cancel()
    await pass_time(clock, engine, 100)
    assert journal == ["a", *["a"] * (second == "refused"), "undo a None"]
    assert await run.status() == "undone"


async def test_a_failure_that_the_saga_catches_is_undone_though_it_completes(open_engine, journal):
    primary, backup = journal.step("primary", TimeoutError()), journal.step("backup")

    @saga
    async def pay() -> str:
        try:
            return await primary()
        except TimeoutError:
            await pivot()
            return await backup()

    engine = await open_engine(pay)
    assert await engine.run(pay(), id="t") == "BACKUP"
    assert journal == ["primary", "backup", "undo primary None"]
    assert await engine.get("t").status() == "completed"


@pytest.mark.parametrize("caught", [False, True])
async def test_the_caller_is_answered_as_soon_as_an_undo_has_to_wait(open_engine, journal, clock, caught):
    a = journal.step("a", TimeoutError(), undo=[OSError()])

    @saga
    async def trip() -> str:
        with contextlib.suppress(*[TimeoutError] * caught):
            await a()
        return "fine"

    engine = await open_engine(trip)
    with contextlib.nullcontext() if caught else pytest.raises(TimeoutError):
        assert await engine.run(trip(), id="t") == "fine"
    assert await engine.get("t").status() == ("waiting" if caught else "undoing")
    ending = asyncio.create_task(engine.get("t").wait())
    await pass_time(clock, engine, 1)
    assert journal == ["a", "undo a None", "undo a None"]
    assert await ending == ("completed" if caught else "undone")


async def test_an_undo_that_keeps_failing_backs_off_stays_bounded_and_can_be_resumed(
    open_engine, journal, clock
):
    down = True
    outage = iter(lambda: OSError("down") if down else None, None)
    trip = in_order(journal.step("a", undo=outage, give_up_after=3600), journal.step("b", DeclinedError()))
    engine = await open_engine(trip)
    run = await engine.start(trip())
    await pass_time(clock, engine, 3599)
    assert await run.status() == "undoing"
    await pass_time(clock, engine, 2)
    with pytest.raises(RunStuckError, match="the undo of 'a' still failed after 3600 s: OSError: down"):
        await run.result()
    assert 15 < journal.count("undo a A") < 40
    assert len(await run.history()) < 15
    down = False
    assert await run.resume()
    await quiet(engine)
    assert await run.status() == "undone"
    assert not await run.resume()


async def test_a_refused_undo_is_stuck_until_a_person_settles_it(open_engine, journal):
    trip = in_order(
        journal.step("a"),
        journal.step("b", undo=[DeclinedError("too late")]),
        journal.step("c", DeclinedError()),
    )
    engine = await open_engine(trip)
    with pytest.raises(RunStuckError, match="the undo of 'b' was refused: DeclinedError: too late"):
        await engine.run(trip(), id="t")
    assert await engine.get("t").settle()
    with pytest.raises(DeclinedError):
        await engine.get("t").result()
    assert journal == ["a", "b", "c", "undo b B", "undo a A"]


async def test_a_failing_branch_lets_its_sibling_settle_and_begins_no_more(open_engine, journal):
    release = asyncio.Event()
    slow, bad, later = journal.step("slow", release), journal.step("bad", OSError()), journal.step("later")

    @saga
    async def trip() -> None:
        async def branch():
            await slow()
            await later()

        await asyncio.gather(branch(), bad())

    engine = await open_engine(trip)
    run = await engine.start(trip())
    await quiet(engine)
    assert (journal, await run.status()) == (["slow", "bad"], "undoing")
    release.set()
    with pytest.raises(OSError):
        await run.result()
    assert journal == ["slow", "bad", "undo slow SLOW", "undo bad None"]


async def test_a_step_that_the_body_cancels_settles_and_is_undone(open_engine, journal):
    release = asyncio.Event()
    slow, bad = journal.step("slow", release), journal.step("bad", DeclinedError())

    @saga
    async def trip() -> str:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(slow())
                group.create_task(bad())
        except* DeclinedError:
            pass
        return "went on"

    engine = await open_engine(trip)
    run = await engine.start(trip())
    await quiet(engine)
    release.set()
    assert await run.result() == "went on"
    assert journal == ["slow", "bad", "undo slow SLOW"]


async def test_a_failing_inner_saga_is_undone_before_its_caller_sees_the_error(open_engine, journal):
    a, b, c, d = (journal.step(name) for name in "abcd")
    inner, good = in_order(b, journal.step("bad", DeclinedError())), in_order(d)

    @saga
    async def outer() -> None:
        await a()
        try:
            await inner()
        except DeclinedError:
            await c()
        await good()
        raise ValueError("the outer one fails too")

    with pytest.raises(ValueError, match="too"):
        await (await open_engine(outer)).run(outer())
    assert journal == ["a", "b", "bad", "undo b B", "c", "d", "undo d D", "undo c C", "undo a A"]


async def test_a_result_that_cannot_be_stored_is_named_and_undone_and_never_retried(open_engine, journal):
    @step(retry=Retry(3, delay=0))
    async def charge() -> Decimal:
        journal.append("charge")
        return object()

    @charge.undo
    async def refund(result):
        journal.append(f"refund {result}")

    trip = in_order(charge)
    with pytest.raises(UnstorableError, match="the result of step 'charge' cannot be stored as Decimal"):
        await (await open_engine(trip)).run(trip())
    assert journal == ["charge", "refund None"]


@pytest.mark.parametrize("escape", [asyncio.CancelledError(), SystemExit(1), pytest.fail.Exception()])
async def test_a_step_that_raises_a_control_signal_is_in_doubt(open_engine, journal, escape):
    trip = in_order(journal.step("a", escape))
    with pytest.raises(Exception, match=f"step 'a' was cut short by {type(escape).__name__}"):
        await (await open_engine(trip)).run(trip())
    assert journal == ["a", "undo a None"]


async def test_an_undo_waits_for_a_timed_out_function_to_end(open_engine, journal, clock):
    began, release = threading.Event(), threading.Event()

    @step(via=Dependency("slow", timeout=2))
    def charge() -> None:
        began.set()
        release.wait(60)
        journal.append("charged late")

    @charge.undo(via=None)
    async def refund(result):
        journal.append("refund")
        journal.began["refund"].set()

    trip = in_order(charge)
    engine = await open_engine(trip)
    result = asyncio.create_task(engine.run(trip()))
    await asyncio.to_thread(began.wait)
    while not result.done():  # The guard may have yet to set its timer.
        await pass_time(clock, engine, 2)
    with pytest.raises(CallTimeoutError):
        await result
    await quiet(engine)
    assert journal == []
    release.set()
    await journal.began["refund"].wait()
    assert journal == ["charged late", "refund"]
