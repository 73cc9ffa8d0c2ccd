import contextlib
from decimal import Decimal

import pytest

from examples.trips import sagas, unprotected
from examples.trips.anomalies import OSLO, ROME
from examples.trips.rereading import create_trip_rereading
from examples.trips.world import World
from stormsail.testing import AnomalyError, Scenario, explore


def trips(calls, *, deposit, booked=False, refundable=True):
    @contextlib.contextmanager
    def closing(world):
        with world:
            yield world.services

    def scenario():
        world = World()
        world.add_users(["ada"], Decimal(deposit))
        world.add_flights([ROME.flight, OSLO.flight], capacity=1, refundable=refundable)
        if booked:
            world.trips.insert(
                "trips", id=ROME.id, user=ROME.user, flight=ROME.flight, price=ROME.price, state="APPROVED"
            )
            world.flights.insert("seats", trip=ROME.id, flight=ROME.flight)

        def observe():
            live = {trip: state for trip, state in world.states().items() if state != "REJECTED"}
            return live, world.seats(), world.balances()

        return Scenario(calls(), observe, resources=closing(world))

    return scenario


def cancel_during_create(create, cancel):
    return trips(lambda: [create(ROME), cancel(ROME.id)], deposit=100)


def charge_during_refund(create, cancel):
    return trips(lambda: [create(OSLO), cancel(ROME.id)], deposit=200, booked=True)


def spend_during_cancel(create, cancel):
    return trips(lambda: [create(OSLO), cancel(ROME.id)], deposit=0, booked=True, refundable=False)


@pytest.mark.parametrize(
    ("race", "advice"),
    [
        (cancel_during_create, "Lost update or stale read"),
        (charge_during_refund, "Lost update: "),
        (spend_during_cancel, "Dirty read"),
    ],
)
async def test_each_anomaly_of_the_unprotected_sagas_is_found(race, advice):
    with pytest.raises(AnomalyError) as found:
        await explore(race(*unprotected.SAGAS))
    assert found.value.countermeasure.startswith(advice)
    assert found.value.switches == 2


@pytest.mark.parametrize(
    "scenario",
    [
        cancel_during_create(*sagas.SAGAS),
        cancel_during_create(sagas.create_trip, lambda trip: sagas.cancel_trip(trip, wait=0)),
        charge_during_refund(*sagas.SAGAS),
        charge_during_refund(create_trip_rereading, sagas.cancel_trip),
        spend_during_cancel(*sagas.SAGAS),
    ],
    ids=["lock, waiting", "lock, at once", "add", "save", "refund last"],
)
async def test_a_complete_search_of_the_protected_sagas_finds_nothing(scenario):
    report = await explore(scenario, max_seconds=3600)  # However busy the machine is.
    assert report.complete
