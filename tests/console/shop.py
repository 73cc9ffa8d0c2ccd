"""A small application for the command and the dashboard to look at."""

import os
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

from stormsail import RefusedError, Sensitive, lock, pivot, receive, saga, step

CARD = "4242-4242-4242-4242"
HOSTILE = '<img src=x onerror="document.title=1">\x1b[2J\u202e'
BROKEN = "SHOP_IS_BROKEN"  # In the environment, so that it reaches other processes.


@dataclass
class Order:
    id: str
    price: Decimal
    card: Annotated[str, Sensitive] = CARD
    quantity: int = 1


class DeclinedError(RefusedError):
    def __init__(self, message):
        super().__init__(message)
        self.card = CARD


@step
async def reserve(order: Order) -> str:
    return f"seat-{order.id}"


@reserve.undo
async def release(seat: str | None, order: Order) -> None:
    if os.environ.get(BROKEN):
        raise DeclinedError(f"postgresql://shop:hunter2@db/seats said {HOSTILE}")


@step
async def charge(order: Order) -> Decimal:
    if order.price > 100:
        raise DeclinedError("over the limit")
    return order.price * order.quantity


@step
async def print_label(order: Order) -> str:
    if os.environ.get(BROKEN):
        raise DeclinedError("the printer is jammed")
    return "printed"


@saga
async def buy(order: Order) -> Decimal:
    await lock(f"order:{order.id}", wait=600)
    await reserve(order)
    return await charge(order)


@saga
async def ship(order: Order) -> str:
    await pivot()
    return await print_label(order)


@saga
async def haggle(order: Order) -> Decimal:
    await lock(f"order:{order.id}", wait=600)
    await reserve(order)
    return await receive("offer", Decimal)


@saga
async def echo(order: Order, note: str = "") -> tuple[Order, str]:
    return order, note


SAGAS = [buy, ship, haggle, echo]
