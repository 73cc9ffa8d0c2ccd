"""The same sagas with no countermeasures, to show what goes wrong. Do not copy this file.

Run one at a time, they are right. Only `World` serves the two blind writes that they need.
"""

from decimal import Decimal
from sqlite3 import Connection

from examples.trips import steps
from examples.trips.client import call
from examples.trips.model import DeclinedError, Trip, Wallet
from examples.trips.services.payments import wallets
from stormsail import ConflictError, saga


def write_state(db: Connection, trip_id: str, state: str) -> None:
    db.execute("UPDATE trips SET state = ? WHERE id = ?", (state, trip_id))


def write_balance(db: object, user: str, balance: Decimal) -> None:
    wallets(db).update(user, lambda wallet: {"balance": balance})


async def _read_change_write(user: str, amount: Decimal, may_overdraw: bool = False) -> None:
    wallet = await call("payments", "read_wallet", Wallet, user=user)
    if amount < 0 and wallet.balance + amount < 0 and not may_overdraw:
        raise DeclinedError(f"{user} cannot pay {-amount}")
    await call("payments", "write_balance", user=user, balance=wallet.balance + amount)


@steps.payments_step
async def change_balance(user: str, amount: Decimal) -> Decimal:
    await _read_change_write(user, amount)
    return amount


@change_balance.undo
async def change_balance_back(added: Decimal | None, user: str, amount: Decimal) -> None:
    if added is not None:  # A guess, and wrong if only the reply was lost.
        await _read_change_write(user, -added, may_overdraw=True)


@steps.trips_step
async def set_state(trip_id: str, old: str, new: str) -> None:
    await call("trips", "write_state", trip_id=trip_id, state=new)


@set_state.undo
async def set_state_back(result: None, trip_id: str, old: str, new: str) -> None:
    await call("trips", "write_state", trip_id=trip_id, state=old)


@saga(name="create_trip_unprotected")
async def create_trip(trip: Trip) -> None:
    await steps.open_trip(trip)
    await steps.book_seat(trip.id, trip.flight)
    await change_balance(trip.user, -trip.price)
    await set_state(trip.id, "PENDING", "APPROVED")


@saga(name="cancel_trip_unprotected")
async def cancel_trip(trip_id: str) -> None:
    trip, state = await steps.read_trip(trip_id)
    if state in ("CANCELLED", "REJECTED"):
        raise ConflictError(f"trip {trip_id} is {state}")
    await set_state(trip_id, state, "CANCELLED")
    await change_balance(trip.user, trip.price)
    await steps.check_refundable(trip.flight)
    await steps.free_seat(trip_id)


SAGAS = (create_trip, cancel_trip)
