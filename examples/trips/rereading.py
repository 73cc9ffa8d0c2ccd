"""Creating a trip with `save` in place of `add`: a wallet that changed since it was read undoes the saga."""

from decimal import Decimal

from examples.trips import steps
from examples.trips.client import call
from examples.trips.model import DeclinedError, Trip, Wallet
from stormsail import lock, pivot, saga


@steps.payments_step
async def read_wallet(user: str) -> Wallet:
    return await call("payments", "read_wallet", Wallet, user=user)


@steps.payments_step
async def save_charge(user: str, seen: Wallet, amount: Decimal) -> None:
    await call("payments", "save_charge", user=user, seen=seen, amount=amount)


@save_charge.undo
async def unsave_charge(result: None, user: str, seen: Wallet, amount: Decimal) -> None:
    await call("payments", "unsave_charge")


@saga
async def create_trip_rereading(trip: Trip) -> None:
    await lock(f"trip:{trip.id}", wait=30)
    await steps.open_trip(trip)
    await steps.book_seat(trip.id, trip.flight)
    wallet = await read_wallet(trip.user)
    if wallet.balance < trip.price:
        raise DeclinedError(f"{trip.user} cannot pay {trip.price}")
    await save_charge(trip.user, wallet, trip.price)
    await pivot()
    await steps.approve_trip(trip.id)
