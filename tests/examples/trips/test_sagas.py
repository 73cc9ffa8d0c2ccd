import asyncio
from decimal import Decimal

import httpx
import pytest

from examples.trips import anomalies, rereading, sagas, steps, unprotected
from examples.trips.model import DeclinedError, NotFoundError, NotRefundableError, SoldOutError, Trip
from examples.trips.rereading import create_trip_rereading
from examples.trips.world import World
from stormsail import CircuitOpenError, ConflictError

ROME = Trip("rome", "ada", "AZ203", Decimal("100.10"))
EVERY_WAY = pytest.mark.parametrize(
    ("create", "cancel"),
    [sagas.SAGAS, unprotected.SAGAS, (create_trip_rereading, sagas.cancel_trip)],
    ids=["add", "unprotected", "save"],
)


def facts(world):
    return world.states(), world.seats(), world.balances()["ada"]


@EVERY_WAY
async def test_a_trip_is_booked_and_cancelled_once(world, engine, create, cancel):
    await engine.run(create(ROME))
    assert facts(world) == ({"rome": "APPROVED"}, {"rome": "AZ203"}, Decimal("199.90"))
    await engine.run(cancel("rome"))
    with pytest.raises(ConflictError):
        await engine.run(cancel("rome"))
    assert facts(world) == ({"rome": "CANCELLED"}, {}, 300)


@EVERY_WAY
async def test_a_declined_trip_gives_its_seat_back(world, engine, create, cancel):
    with pytest.raises(DeclinedError):
        await engine.run(create(Trip("rome", "ada", "AZ203", Decimal("300.01"))))
    assert facts(world) == ({"rome": "REJECTED"}, {}, 300)


@EVERY_WAY
async def test_a_cancel_that_the_airline_refuses_changes_nothing(world, engine, create, cancel):
    await engine.run(create(Trip("oslo", "ada", "SK806", Decimal(50))))
    with pytest.raises(NotRefundableError):
        await engine.run(cancel("oslo"))
    assert facts(world) == ({"oslo": "APPROVED"}, {"oslo": "SK806"}, 250)


async def test_only_as_many_trips_as_seats_are_sold(world, engine):
    runs = [engine.run(sagas.create_trip(Trip(f"t{n}", "ada", "AZ203", Decimal(1)))) for n in range(5)]
    outcomes = await asyncio.gather(*runs, return_exceptions=True)
    assert sum(isinstance(outcome, SoldOutError) for outcome in outcomes) == 3
    assert world.balances()["ada"] == 298


@pytest.mark.parametrize(("user", "flight"), [("nobody", "AZ203"), ("ada", "XX1")])
async def test_an_unknown_user_or_flight_is_refused(world, engine, user, flight):
    with pytest.raises(NotFoundError):
        await engine.run(sagas.create_trip(Trip("rome", user, flight, Decimal(1))))
    assert facts(world) == ({"rome": "REJECTED"}, {}, 300)


async def test_no_trip_is_opened_while_payments_is_known_to_be_down(world, engine):
    steps.payments.force_open("down")
    with pytest.raises(CircuitOpenError):
        await engine.run(sagas.create_trip(ROME))
    assert world.states() == {}


@pytest.mark.parametrize("arrives", ["before its undo", "after its undo"])
@pytest.mark.parametrize(
    ("create", "path"), [(sagas.create_trip, "/charge"), (create_trip_rereading, "/save_charge")]
)
async def test_a_charge_that_never_answers_costs_nothing(payments_url, create, path, arrives, monkeypatch):
    for step in (steps.charge, rereading.save_charge):
        monkeypatch.setattr(step, "retry", None)
    late = []

    async def network(request):
        if request.url.path != path or request.headers["Stormsail-Undo"] == "1":
            return await world.deliver(request)
        late.append(request)
        if arrives == "before its undo":
            await world.deliver(request)
            assert world.balances() == {"ada": Decimal("199.90")}
        raise httpx.ReadTimeout("no answer")

    with World(payments_url) as world:
        world.add_users(["ada"], Decimal(300))
        world.add_flights(["AZ203"], capacity=1)
        world.network = network
        async with world.engine() as engine:
            with pytest.raises(httpx.ReadTimeout):
                await engine.run(create(ROME))
        assert (await world.deliver(late[0])).status_code == 409
        assert facts(world) == ({"rome": "REJECTED"}, {}, 300)


async def test_each_race_does_harm_only_without_its_countermeasure():
    endings = [ending for race in (await anomalies.stage_all()).values() for ending in race.values()]
    assert [(ending.text, bool(ending.problems)) for ending in endings] == [
        ("cancel succeeds; APPROVED, no seat, 0 paid", True),
        ("cancel succeeds; CANCELLED, no seat, 0 paid", False),
        ("cancel gets LockedError; APPROVED, a seat, 100 paid", False),
        ("charge succeeds; balance 150", True),
        ("charge succeeds; balance 250", False),
        ("charge gets ConflictError, is redone; balance 250", False),
        ("new trip succeeds; balance -50", True),
        ("new trip gets DeclinedError; balance 0", False),
    ]


@pytest.mark.parametrize(
    ("database", "tampering", "rule"),
    [
        ("payments", "UPDATE wallets SET balance = '199.91'", "No money made or lost"),
        ("payments", "DELETE FROM wallets", "No money made or lost"),
        ("payments", "UPDATE wallets SET balance = '-0.10', deposited = '100'", "No wallet overdrawn"),
        ("flights", "INSERT INTO seats VALUES ('ghost', 'AZ203')", "No seat without a trip"),
        ("flights", "DELETE FROM seats", "No trip without a seat"),
        ("flights", "UPDATE flights SET capacity = 0", "No flight oversold"),
        ("trips", "INSERT INTO trips VALUES ('x', 'ada', 'AZ203', '1', 'PENDING')", "Nothing left PENDING"),
    ],
)
async def test_the_audit_finds_tampering(world, engine, database, tampering, rule):
    await engine.run(sagas.create_trip(ROME))
    assert world.problems() == []
    await getattr(world, database).run(lambda db: db.execute(tampering))
    assert [broken for broken, faults in world.audit().items() if faults] == [rule]
