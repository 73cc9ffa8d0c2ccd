"""Three races between sagas, each staged by holding one request back while another saga runs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Any, NamedTuple

from examples.trips import sagas, unprotected
from examples.trips.model import Trip
from examples.trips.rereading import create_trip_rereading
from examples.trips.world import World
from stormsail import Engine, RefusedError, Run

ROME = Trip("rome", "ada", "AZ203", Decimal(100))
OSLO = Trip("oslo", "ada", "SK806", Decimal(50))


class Ending(NamedTuple):
    text: str
    problems: list[str]  # What the audit found.


@asynccontextmanager
async def _stage(deposit: int, refundable: bool = True) -> AsyncIterator[tuple[World, Engine]]:
    with World() as world:
        world.add_users(["ada"], Decimal(deposit))
        world.add_flights([ROME.flight, OSLO.flight], capacity=1, refundable=refundable)
        async with world.engine() as engine:
            yield world, engine


async def _outcome(run: Run[Any]) -> str:
    try:
        await run.result()
    except RefusedError as refusal:
        return f"gets {type(refusal).__name__}"
    return "succeeds"


async def cancel_during_create(create: Any, cancel: Any, last_write: str, **options: float) -> Ending:
    async with _stage(deposit=100) as (world, engine):
        async with world.holding(last_write, engine.start(create(ROME), id="create")):
            cancelling = await engine.start(cancel(ROME.id, **options))
            if options.get("wait"):
                while await cancelling.status() != "waiting":
                    pass
            else:
                await _outcome(cancelling)
        await engine.get("create").result()
        outcome = await _outcome(cancelling)
        seat = "a seat" if world.seats() else "no seat"
        text = f"cancel {outcome}; {world.states()[ROME.id]}, {seat}, {100 - world.balances()['ada']} paid"
        return Ending(text, world.problems())


async def charge_during_refund(create: Any, cancel: Any, balance_write: str) -> Ending:
    async with _stage(deposit=300) as (world, engine):
        await engine.run(create(ROME))
        async with world.holding(balance_write, engine.start(create(OSLO), id="charge")):
            await engine.run(cancel(ROME.id))
        outcome = await _outcome(engine.get("charge"))
        if outcome != "succeeds":
            await engine.run(create(Trip("oslo-again", OSLO.user, OSLO.flight, OSLO.price)))
            outcome += ", is redone"
        return Ending(f"charge {outcome}; balance {world.balances()['ada']}", world.problems())


async def spend_during_cancel(create: Any, cancel: Any) -> Ending:
    async with _stage(deposit=100, refundable=False) as (world, engine):
        await engine.run(create(ROME))
        async with world.holding("check_refundable", engine.start(cancel(ROME.id), id="cancel")):
            outcome = await _outcome(await engine.start(create(OSLO)))
        await _outcome(engine.get("cancel"))
        return Ending(f"new trip {outcome}; balance {world.balances()['ada']}", world.problems())


async def stage_all() -> dict[str, dict[str, Ending]]:
    """For each race, how it ends without a countermeasure and with each one."""
    unsafe, safe = unprotected.SAGAS, sagas.SAGAS
    return {
        "A cancel arrives while create is still running": {
            "unprotected": await cancel_during_create(*unsafe, "write_state"),
            "lock, waiting": await cancel_during_create(*safe, "approve_trip", wait=30),
            "lock, at once": await cancel_during_create(*safe, "approve_trip", wait=0),
        },
        "A charge of 50 and a refund of 100 meet on a balance of 200": {
            "unprotected": await charge_during_refund(*unsafe, "write_balance"),
            "add": await charge_during_refund(*safe, "charge"),
            "save": await charge_during_refund(create_trip_rereading, sagas.cancel_trip, "save_charge"),
        },
        "A new trip tries to spend a refund, whose cancel is then undone": {
            "unprotected": await spend_during_cancel(*unsafe),
            "refund last": await spend_during_cancel(*safe),
        },
    }
