"""One seeded load of duplicated, late and undone charges, with the countermeasures and without."""

import asyncio
import random
from decimal import Decimal

import pytest

from stormsail.connections import adapt
from stormsail.isolation import AlreadyUndoneError, serving
from tests.isolation.service import Step, add

pytestmark = pytest.mark.parametrize("kind", ["sqlite/sqlite3", "postgresql/psycopg", "mongodb/pymongo"])

USERS = ["ada", "bob"]


def load():
    chance, requests, expected = random.Random(4), [], dict.fromkeys(USERS, Decimal(100))
    for _ in range(60):
        step, user, price = Step(), chance.choice(USERS), Decimal(chance.randint(1, 999)) / 100
        mine = [(step.headers(), user, -price) for _ in range(chance.randint(1, 3))]
        if chance.random() < 0.5:
            mine += [(step.headers(undoing=True), user, price) for _ in range(chance.randint(1, 2))]
        else:
            expected[user] -= price
        # One step's requests stay together, so that they race each other.
        chance.shuffle(mine)
        requests += mine
    return requests, expected


async def serve_all(place, requests, handler):
    waiting, barred = iter(requests), []

    async def serve(client):
        for headers, user, amount in waiting:
            try:
                with serving(headers):
                    await client.run(handler, user, amount)
            except AlreadyUndoneError as error:
                barred.append(error)

    await asyncio.gather(*map(serve, [await place.connect() for _ in range(6)]))
    return {user: place.balance(user) for user in USERS}, len(barred)


async def test_balances_are_exact_with_add(place):
    requests, expected = load()
    balances, barred = await serve_all(place, requests, add)
    assert balances == expected
    assert barred > 0


async def test_balances_are_wrong_without_it(place):
    async def read_change_write(db, user, amount):
        if place.database == "mongodb":
            balance = Decimal(str(db.users.find_one({"_id": user})["balance"]))
            db.users.update_one({"_id": user}, {"$set": {"balance": str(balance + amount)}})
            return
        (row,) = await adapt(db).execute("SELECT balance FROM users WHERE id = :id", {"id": user})
        values = {"id": user, "balance": str(Decimal(row["balance"]) + amount)}
        await adapt(db).execute("UPDATE users SET balance = :balance WHERE id = :id", values)

    requests, expected = load()
    balances, _ = await serve_all(place, requests, read_change_write)
    assert balances != expected
