"""A database for a kind of client, with a separate way in to set it up and look at it."""

import sqlite3
from contextlib import AsyncExitStack, closing, contextmanager, nullcontext
from decimal import Decimal

import psycopg
import pymongo
import pytest
from bson import Decimal128

from tests.connections.clients import Client, django_settings


class Place:
    """Holds `users`, with ada and bob, and an empty `seats`."""

    def __init__(self, kind, address, direct):
        self.kind = kind
        self.database = kind.partition("/")[0]
        self.address = address
        self.direct = direct
        self.key, self.version = ("_id", "__v") if self.database == "mongodb" else ("id", "version")
        self.clients = AsyncExitStack()

    async def connect(self):
        return await self.clients.enter_async_context(Client(self.kind, self.address))

    def fill(self):
        if self.database == "mongodb":
            for name in self.direct.list_collection_names():
                self.direct[name].delete_many({})
            user = {"balance": Decimal128("100.00"), "points": 5, "state": "PENDING", "note": None, "__v": 0}
            self.direct.users.insert_many([{"_id": name, **user} for name in ("ada", "bob")])
            return
        if self.database == "postgresql":
            self.direct.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        money = "numeric(30, 2)" if self.database == "postgresql" else "DECIMAL TEXT"
        columns = f"id text PRIMARY KEY, balance {money}, points integer, state text, note text"
        self.direct.execute(f"CREATE TABLE users ({columns}, version integer)")
        self.direct.execute("CREATE TABLE seats (flight text)")
        for name in ("ada", "bob"):
            self.direct.execute(f"INSERT INTO users VALUES ('{name}', '100.00', 5, 'PENDING', NULL, 0)")

    def value(self, field, user="ada"):
        if self.database == "mongodb":
            return self.direct.users.find_one({"_id": user})[field]
        return self.direct.execute(f"SELECT {field} FROM users WHERE id = '{user}'").fetchone()[0]

    def balance(self, user="ada"):
        return Decimal(str(self.value("balance", user)))

    def set(self, field, text, user="ada"):
        """As another program would, leaving the version alone."""
        if self.database == "mongodb":
            self.direct.users.update_one({"_id": user}, {"$set": {field: text}})
        else:
            self.direct.execute(f"UPDATE users SET {field} = '{text}' WHERE id = '{user}'")

    def seats(self):
        if self.database == "mongodb":
            return sorted(seat["flight"] for seat in self.direct.seats.find())
        return sorted(flight for (flight,) in self.direct.execute("SELECT flight FROM seats"))


# Making a database takes longer than most of these tests, so they share one and empty it.


@pytest.fixture(scope="module")
def shared_postgres(postgres_server):
    with postgres_server.database() as url, psycopg.connect(url, autocommit=True) as direct:
        yield url, direct


@pytest.fixture(scope="module")
def shared_mongo(mongo_server):
    with mongo_server.database() as url, pymongo.MongoClient(url) as client:
        yield url, client.get_default_database()


@contextmanager
def _sqlite_file(path):
    with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=60)) as direct:
        direct.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL")
        yield path, direct


@pytest.fixture
def filled(request, kind, tmp_path):
    if kind.startswith("sqlite"):
        opened = _sqlite_file(str(tmp_path / "service.db"))
    else:
        opened = nullcontext(
            request.getfixturevalue("shared_mongo" if "mongo" in kind else "shared_postgres")
        )
    with opened as (address, direct), django_settings() if "django" in kind else nullcontext():
        place = Place(kind, address, direct)
        place.fill()
        yield place


@pytest.fixture
async def place(filled):
    async with filled.clients:
        yield filled


@pytest.fixture
async def client(place):
    return await place.connect()
