"""Creating and cancelling a trip. Each ends whole or undone, whatever fails and when."""

from examples.trips import steps
from examples.trips.model import Trip
from stormsail import lock, pivot, saga


@saga(needs=steps.DEPENDENCIES)
async def create_trip(trip: Trip) -> None:
    await lock(f"trip:{trip.id}", wait=30)
    await steps.open_trip(trip)
    await steps.book_seat(trip.id, trip.flight)
    await steps.charge(trip.user, trip.price)
    await pivot()
    await steps.approve_trip(trip.id)


@saga(needs=steps.DEPENDENCIES)
async def cancel_trip(trip_id: str, wait: float = 30) -> None:
    """Waits for a saga that is busy with this trip. With `wait=0` it raises LockedError at once."""
    await lock(f"trip:{trip_id}", wait=wait)
    trip = await steps.mark_cancelled(trip_id)
    await steps.check_refundable(trip.flight)
    # Others may take the seat and spend the money at once, so neither is given up while an undo is possible.
    await pivot()
    await steps.free_seat(trip_id)
    await steps.refund(trip.user, trip.price)


SAGAS = (create_trip, cancel_trip)
