import asyncio
import decimal
import enum
from decimal import Decimal

import pytest

from stormsail.errors import ConflictError, UsageError
from stormsail.isolation import (
    AlreadyUndoneError,
    BelowFloorError,
    ChangedRetryError,
    FieldError,
    RecordNotFoundError,
    StateError,
    going_forward,
    records,
    serving,
)
from tests.connections.clients import OPENERS, settled
from tests.isolation.service import Step, add, for_client, get, save, transition, update

pytestmark = pytest.mark.parametrize("kind", OPENERS)


class State(enum.Enum):
    APPROVED = "APPROVED"
    CANCELLED = "CANCELLED"


async def test_add_is_exact_and_stops_at_the_floor(place, client):
    with decimal.localcontext(prec=3):
        assert await client.run(add, "ada", Decimal("12345678901234567890.10")) == Decimal(
            "12345678901234567990.10"
        )
        assert await client.run(add, "ada", Decimal("-12345678901234567990.00"), 0) == Decimal("0.10")
    with pytest.raises(BelowFloorError) as refused:
        await client.run(add, "ada", Decimal("-0.11"), 0)
    assert refused.value.found == place.balance() == Decimal("0.10")
    assert await client.run(add, "ada", Decimal("-0.10"), 0) == 0
    assert await client.run(add, "ada", 1, 50) == 1
    assert repr(await client.run(add, "ada", 2, None, "points")) == "7"
    assert place.balance("bob") == 100


async def test_a_step_adds_once_and_its_undo_takes_back_exactly_that(place, client):
    step = Step()
    for _ in range(2):
        with step.attempt():
            assert await client.run(add, "ada", -10) == 90
            assert await client.run(add, "ada", -2) == 88
            assert await client.run(add, "ada", -2, None, "balance", "tip") == 86
            assert await client.run(add, "bob", 10) == 110
    await client.run(add, "bob", -105)
    for _ in range(2):
        with step.undo():
            assert await client.run(add, "ada", 999) == 98
            assert await client.run(add, "bob", -10, 0) == -5
            with going_forward():
                await client.run(add, "ada", -1)
    assert (place.balance(), place.balance("bob")) == (97, -5)


async def test_a_refused_add_is_not_refunded_and_cannot_land_after_its_undo(place, client):
    step = Step()
    with step.attempt(), pytest.raises(BelowFloorError):
        await client.run(add, "ada", -101, 0)
    with step.undo():
        assert await client.run(add, "ada", 101) is None
    with step.attempt(), pytest.raises(AlreadyUndoneError):
        await client.run(add, "ada", -101)
    assert place.balance() == 100


async def test_a_duplicate_request_with_a_new_price_is_not_charged_again(place, client):
    headers = Step().headers()
    with serving(headers):
        await client.run(add, "ada", Decimal("-10.0"))
    with serving(headers):
        assert await client.run(add, "ada", -10) == 90
    with serving(headers), pytest.raises(ChangedRetryError, match="label="):
        await client.run(add, "ada", -11)
    assert place.balance() == 90


async def test_bad_input_is_a_clear_error_with_nothing_written(place, client):
    before = await client.run(get, "ada")
    for error, message, call in [
        (RecordNotFoundError, "'eve'", (add, "eve", 1)),
        (RecordNotFoundError, "no record", (add, "' OR ''='", 1)),
        (RecordNotFoundError, "'eve'", (get, "eve")),
        (RecordNotFoundError, "'eve'", (transition, "eve", "state", "PENDING", "APPROVED")),
        (UsageError, "not the float", (add, "ada", 0.1)),
        (UsageError, "not the str", (add, "ada", "1")),
        (UsageError, "not the bool", (add, "ada", True)),
        (UsageError, "finite", (add, "ada", Decimal("NaN"))),
        (UsageError, "digits", (add, "ada", Decimal("1e999999"))),
        (FieldError, "'PENDING', which is not an exact number", (add, "ada", 1, None, "state")),
        (FieldError, "None, which is not an exact number", (add, "ada", 1, None, "note")),
        (FieldError, "balanse", (add, "ada", 1, None, "balanse")),
        (FieldError, "version", (add, "ada", 1, None, place.version)),
        (UsageError, "from get", (save, {place.key: "ada", "state": "X"})),
    ]:
        with Step().attempt(), pytest.raises(error, match=message):
            await client.run(*call)
    assert await client.run(get, "ada") == before


async def test_transition_moves_only_from_the_expected_state(place, client):
    assert (
        await client.run(transition, "ada", "state", {"PENDING", State.APPROVED}, State.CANCELLED)
        == "PENDING"
    )
    with pytest.raises(StateError, match="is 'CANCELLED', not 'PENDING'") as refused:
        await client.run(transition, "ada", "state", "PENDING", "APPROVED")
    assert refused.value.found == place.value("state") == "CANCELLED"
    assert await client.run(transition, "ada", "note", None, "first") is None
    assert place.value("note") == "first"


async def test_retried_transitions_succeed_and_are_undone_once(place, client):
    step = Step()
    for _ in range(2):
        with step.attempt():
            assert await client.run(transition, "ada", "state", "PENDING", "HELD") == "PENDING"
            assert await client.run(transition, "ada", "state", "HELD", "APPROVED") == "HELD"
    for _ in range(2):
        with step.undo():
            await client.run(transition, "ada", "state", "APPROVED", "HELD")
            await client.run(transition, "ada", "state", "HELD", "PENDING")
    assert (place.value("state"), place.value(place.version)) == ("PENDING", 4)


async def test_an_undo_leaves_the_transition_of_another_saga_alone_and_bars_its_own(place, client):
    step = Step()
    await client.run(transition, "ada", "state", "PENDING", "CANCELLED")
    with step.undo():
        assert await client.run(transition, "ada", "state", "CANCELLED", "PENDING") is None
    assert place.value("state") == "CANCELLED"
    place.set("state", "PENDING")
    with step.attempt(), pytest.raises(AlreadyUndoneError):
        await client.run(transition, "ada", "state", "PENDING", "CANCELLED")


async def test_save_never_overwrites_a_write_that_came_between(place, client):
    for interloper in (
        lambda: client.run(add, "ada", 1),
        lambda: client.run(transition, "ada", "state", "PENDING", "APPROVED"),
        lambda: client.run(update, "ada", lambda user: {"points": 6}),
        lambda: asyncio.to_thread(place.set, "note", "with no new version"),
    ):
        ada = await client.run(get, "ada")
        await interloper()
        ada.update(balance=Decimal(0), note="mine")
        with pytest.raises(ConflictError, match="try again"):
            await client.run(save, ada)
    assert (place.balance(), place.value("note")) == (101, "with no new version")


async def test_save_writes_a_record_or_a_form_and_raises_the_version(place, client):
    ada = await client.run(get, "ada")
    ada["balance"] += Decimal("0.10")
    ada["note"] = "'; $set %s :id مرحبا"
    saved = await client.run(save, ada)
    assert saved == {**ada, place.version: 1} == await client.run(get, "ada")
    form = {place.key: "ada", place.version: 1, "state": "APPROVED"}
    assert await client.run(save, form) == {**saved, "state": "APPROVED", place.version: 2}
    with pytest.raises(ConflictError):
        await client.run(save, form)


async def test_update_rereads_after_a_conflict_until_its_attempts_run_out(place, client):
    seen = []

    async def change(user):
        seen.append(user["balance"])
        if user["balance"] < 103:
            await settled(add(client.raw, "ada", 1))
        user["balance"] *= 2

    change = for_client(client, change)
    with pytest.raises(ConflictError):
        await client.run(lambda db: records(db, "users").update("ada", change, attempts=2))
    assert seen == [100, 101]
    await client.run(update, "ada", change)
    assert (seen[-2:], place.balance()) == ([102, 103], 206)


async def test_many_steps_on_one_record_leave_the_exact_total(place, client):
    async def work(each):
        for _ in range(4):
            with Step().attempt():
                await each.run(add, "ada", Decimal("0.10"))
            await each.run(update, "ada", lambda user: {"balance": user["balance"] + 1})

    await asyncio.gather(*map(work, [client, await place.connect(), await place.connect()]))
    assert place.balance() == Decimal("113.20")


@pytest.mark.parametrize("served", [False, True])
async def test_an_equal_add_in_one_attempt_or_request_is_neither_applied_nor_skipped(place, client, served):
    step = Step()
    headers = step.headers()
    for _ in range(2):
        with serving(headers) if served else step.attempt():
            assert await client.run(add, "ada", 5) == 105
            with pytest.raises(UsageError, match=r"already added 5 to balance of users 'ada'.*label="):
                await client.run(add, "ada", 5)
    assert place.balance() == 105


async def test_a_transition_made_again_is_refused_only_if_the_state_has_come_back(place, client):
    headers = Step().headers()
    with serving(headers):
        for _ in range(2):
            assert await client.run(transition, "ada", "state", "PENDING", "HELD") == "PENDING"
        await client.run(transition, "ada", "state", "HELD", "PENDING")
        with pytest.raises(UsageError, match=r"already moved state of users 'ada' to 'HELD'.*label="):
            await client.run(transition, "ada", "state", "PENDING", "HELD")
    with serving(headers):
        assert await client.run(transition, "ada", "state", "PENDING", "HELD") == "PENDING"
    assert place.value("state") == "PENDING"
