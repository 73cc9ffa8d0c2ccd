"""The flights service, which sells each seat once."""

import os
from sqlite3 import Connection

from starlette.applications import Starlette

from examples.trips.model import NotRefundableError, SoldOutError
from examples.trips.services.databases import connect
from examples.trips.services.web import service
from stormsail.isolation import once, records

SCHEMA = """
CREATE TABLE IF NOT EXISTS flights (id TEXT PRIMARY KEY, capacity INTEGER, refundable INTEGER);
CREATE TABLE IF NOT EXISTS seats (trip TEXT PRIMARY KEY, flight TEXT);
CREATE INDEX IF NOT EXISTS seats_by_flight ON seats (flight);
"""


@once
def book_seat(db: Connection, trip_id: str, flight: str) -> str:
    (taken,) = db.execute("SELECT count(*) FROM seats WHERE flight = ?", (flight,)).fetchone()
    if taken >= records(db, "flights").get(flight)["capacity"]:
        raise SoldOutError(f"flight {flight} is sold out")
    db.execute("INSERT INTO seats VALUES (?, ?)", (trip_id, flight))
    return trip_id


@book_seat.undo
def unbook_seat(db: Connection, trip_id: str) -> None:
    free_seat(db, trip_id)


def check_refundable(db: Connection, flight: str) -> None:
    if not records(db, "flights").get(flight)["refundable"]:
        raise NotRefundableError(f"seats on flight {flight} are not refundable")


def free_seat(db: Connection, trip_id: str) -> None:
    # Safe to repeat as it is, since a trip's id is never used again.
    db.execute("DELETE FROM seats WHERE trip = ?", (trip_id,))


OPERATIONS = (book_seat, unbook_seat, check_refundable, free_seat)


def app() -> Starlette:
    return service(connect(os.environ["DATABASE_URL"], SCHEMA), OPERATIONS)
