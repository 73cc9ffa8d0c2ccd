"""The trips service: PENDING becomes APPROVED or REJECTED, and APPROVED may become CANCELLED."""

import os
from sqlite3 import Connection

import msgspec
from starlette.applications import Starlette

from examples.trips.model import NotFoundError, Trip
from examples.trips.services.databases import connect
from examples.trips.services.web import service
from stormsail import ConflictError
from stormsail.isolation import once, records

SCHEMA = """
CREATE TABLE IF NOT EXISTS trips (id TEXT PRIMARY KEY, user TEXT, flight TEXT, price {money}, state TEXT);
"""


@once
def open_trip(db: Connection, trip: Trip) -> str:
    row = trip.id, trip.user, trip.flight, str(trip.price)
    if not db.execute("INSERT OR IGNORE INTO trips VALUES (?, ?, ?, ?, 'PENDING')", row).rowcount:
        raise ConflictError(f"trip {trip.id} exists already")
    return trip.id


@open_trip.undo
def reject_trip(db: Connection, trip_id: str) -> None:
    records(db, "trips").transition(trip_id, "state", "PENDING", "REJECTED")


def approve_trip(db: Connection, trip_id: str) -> None:
    records(db, "trips").transition(trip_id, "state", "PENDING", "APPROVED")


def mark_cancelled(db: Connection, trip_id: str) -> Trip:
    trip, _ = read_trip(db, trip_id)
    records(db, "trips").transition(trip_id, "state", "APPROVED", "CANCELLED")
    return trip


def reinstate_trip(db: Connection, trip_id: str) -> None:
    # In an undo, this moves the state only if the same step moved it.
    records(db, "trips").transition(trip_id, "state", "CANCELLED", "APPROVED")


def read_trip(db: Connection, trip_id: str) -> tuple[Trip, str]:
    row = db.execute("SELECT * FROM trips WHERE id = ?", (trip_id,)).fetchone()
    if row is None:
        raise NotFoundError(f"there is no trip {trip_id}")
    return msgspec.convert(dict(row), Trip), row["state"]


OPERATIONS = (open_trip, reject_trip, approve_trip, mark_cancelled, reinstate_trip, read_trip)


def app() -> Starlette:
    return service(connect(os.environ["DATABASE_URL"], SCHEMA), OPERATIONS)
