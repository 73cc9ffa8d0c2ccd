"""Each step is one call to a service, under that service's guards, with the call that undoes it."""

from decimal import Decimal

from examples.trips.client import call
from examples.trips.model import Trip
from stormsail import Breaker, Bulkhead, Dependency, Retry, step

trips, flights, payments = DEPENDENCIES = [
    Dependency(name, breaker=Breaker(failures=5, cooldown=1), bulkhead=Bulkhead(20, wait=60), timeout=5)
    for name in ("trips", "flights", "payments")
]

# The services know a duplicate when they see one, so every step may be retried, and may wait out an outage.
RETRY = Retry(attempts=4)
trips_step = step(via=trips, retry=RETRY, patience=30)
flights_step = step(via=flights, retry=RETRY, patience=30)
payments_step = step(via=payments, retry=RETRY, patience=30)


@trips_step
async def open_trip(trip: Trip) -> None:
    await call("trips", "open_trip", trip=trip)


@open_trip.undo
async def reject_trip(result: None, trip: Trip) -> None:
    await call("trips", "reject_trip")


@trips_step
async def approve_trip(trip_id: str) -> None:
    await call("trips", "approve_trip", trip_id=trip_id)


@trips_step
async def mark_cancelled(trip_id: str) -> Trip:
    return await call("trips", "mark_cancelled", Trip, trip_id=trip_id)


@mark_cancelled.undo
async def reinstate_trip(trip: Trip | None, trip_id: str) -> None:
    await call("trips", "reinstate_trip", trip_id=trip_id)


@trips_step
async def read_trip(trip_id: str) -> tuple[Trip, str]:
    return await call("trips", "read_trip", tuple[Trip, str], trip_id=trip_id)


@flights_step
async def book_seat(trip_id: str, flight: str) -> None:
    await call("flights", "book_seat", trip_id=trip_id, flight=flight)


@book_seat.undo
async def unbook_seat(result: None, trip_id: str, flight: str) -> None:
    await call("flights", "unbook_seat")


@flights_step
async def check_refundable(flight: str) -> None:
    await call("flights", "check_refundable", flight=flight)


@flights_step
async def free_seat(trip_id: str) -> None:
    await call("flights", "free_seat", trip_id=trip_id)


@payments_step
async def charge(user: str, amount: Decimal) -> None:
    await call("payments", "charge", user=user, amount=amount)


@charge.undo
async def uncharge(result: None, user: str, amount: Decimal) -> None:
    # The same request, but its headers say that it is the undo.
    await call("payments", "charge", user=user, amount=amount)


@payments_step
async def refund(user: str, amount: Decimal) -> None:
    await call("payments", "refund", user=user, amount=amount)
