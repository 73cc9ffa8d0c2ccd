"""The payments service. The same functions run on SQLite, PostgreSQL and MongoDB."""

import os
from decimal import Decimal

import msgspec
from starlette.applications import Starlette

from examples.trips.model import DeclinedError, Wallet
from examples.trips.services.databases import connect
from examples.trips.services.web import service
from stormsail.isolation import BelowFloorError, Records, once, records

SCHEMA = """
CREATE TABLE IF NOT EXISTS wallets (id TEXT PRIMARY KEY, deposited {money}, balance {money}, version INTEGER);
"""


def wallets(db: object) -> Records:
    return records(db, "wallets", key="id", version="version")


def charge(db: object, user: str, amount: Decimal) -> None:
    """Charges once for each step. Sent by that step's undo, it gives back what was taken, if anything."""
    try:
        wallets(db).add(user, "balance", -amount, floor=0)
    except BelowFloorError:
        raise DeclinedError(f"{user} cannot pay {amount}") from None


def refund(db: object, user: str, amount: Decimal) -> None:
    wallets(db).add(user, "balance", amount)


# The other way to charge, for a change that is more than a sum: read, decide, and save if nothing has moved.


def read_wallet(db: object, user: str) -> Wallet:
    return msgspec.convert(dict(wallets(db).get(user)), Wallet)


@once
def save_charge(db: object, user: str, seen: Wallet, amount: Decimal) -> tuple[str, Decimal]:
    wallets(db).save({"id": user, "version": seen.version, "balance": seen.balance - amount})
    return user, amount


@save_charge.undo
def unsave_charge(db: object, charged: tuple[str, Decimal]) -> None:
    user, amount = charged
    wallets(db).update(user, lambda wallet: {"balance": Decimal(wallet["balance"]) + amount})


OPERATIONS = (charge, refund, read_wallet, save_charge, unsave_charge)


def app() -> Starlette:
    return service(connect(os.environ["DATABASE_URL"], SCHEMA), OPERATIONS)
