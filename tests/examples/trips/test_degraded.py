"""The booking application's own engine, with its services failing. No test here sleeps."""

from contextlib import nullcontext
from decimal import Decimal

import pytest

from examples.trips import booking, steps
from examples.trips.model import Trip
from examples.trips.sagas import cancel_trip, create_trip
from stormsail import CallTimeoutError, CircuitOpenError, RefusedError, resources
from stormsail.testing import (
    SkippingClock,
    check_replay,
    drain,
    failing,
    losing_replies,
    outage,
    rehearse,
    sandbox,
    save_histories,
    slow,
)

TRIP = Trip(id="t1", user="ada", flight="AZ203", price=Decimal("120.00"))
FULL, CHARGED = {"ada": Decimal("300.00")}, {"ada": Decimal("180.00")}


@pytest.fixture
async def engine(world):
    with SkippingClock():
        async with sandbox(booking.engine, resources=nullcontext(world.services)) as engine:
            yield engine
    assert world.problems() == []


@pytest.mark.parametrize("service", steps.DEPENDENCIES, ids=repr)
async def test_no_trip_is_begun_while_a_service_is_down(engine, world, service):
    with outage(service), pytest.raises(CircuitOpenError):
        await engine.run(create_trip(TRIP))
    assert world.states() == {}


@pytest.mark.parametrize("fault", [failing, losing_replies])
@pytest.mark.parametrize("service", steps.DEPENDENCIES, ids=repr)
async def test_a_passing_fault_books_and_charges_once(engine, world, service, fault):
    with fault(service, times=3) as injected:
        await engine.run(create_trip(TRIP))
    assert (injected.hits, world.states(), world.balances()) == (3, {"t1": "APPROVED"}, CHARGED)


async def test_a_charge_whose_replies_are_all_lost_is_given_back(engine, world):
    with losing_replies(steps.payments, times=4), pytest.raises(ConnectionResetError):
        await engine.run(create_trip(TRIP))
    await drain(engine, advance=60)
    assert (world.states(), world.seats(), world.balances()) == ({"t1": "REJECTED"}, {}, FULL)


async def test_a_hung_airline_costs_the_customer_nothing(engine, world):
    with slow(steps.flights, 600), pytest.raises(CallTimeoutError):
        await engine.run(create_trip(TRIP))
    await drain(engine, advance=60)
    assert (world.states(), world.balances()) == ({"t1": "REJECTED"}, FULL)


async def test_a_refund_waits_out_an_hour_of_failures(engine, world):
    await engine.run(create_trip(TRIP))
    with failing(steps.payments):
        run = await engine.start(cancel_trip("t1"))
        await drain(engine, advance=3600)
        assert (await run.status(), world.balances()) == ("waiting", CHARGED)
    await run.result()
    assert world.balances() == FULL


async def test_a_cancellation_that_cannot_reach_the_airline_keeps_the_trip(engine, world, tmp_path):
    await engine.run(create_trip(TRIP))
    with failing(steps.flights), pytest.raises(ConnectionRefusedError):
        await engine.run(cancel_trip("t1"))
    assert world.states() == {"t1": "APPROVED"}
    await save_histories(engine, tmp_path)
    assert check_replay(booking.engine, tmp_path) == 2


async def test_a_charge_that_arrives_after_its_undo_takes_nothing(world):
    charge = rehearse(steps.charge, "ada", TRIP.price)
    with resources(world.services):
        await charge.undo()
        with pytest.raises(RefusedError):
            await charge.do()
    assert world.balances() == FULL
