"""Checked by mypy, never run. Each `type: ignore` is an error that must be reported."""

from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from typing import assert_type

from stormsail.guards import Breaker, Dependency, PerKey, Retry

payments = Dependency("payments", breaker=Breaker(cooldown=timedelta(seconds=5)), refusals=[KeyError])
tenants = PerKey("tenants", retry=Retry(attempts=2))


@payments.guard
def plain(card: str) -> bool:
    return bool(card)


@payments.guard(idempotent=True, fallback=lambda error: 0, timeout=None)
async def coroutine(card: str) -> int:
    return len(card)


@tenants.guard(key=lambda tenant: tenant)
def rows(tenant: str) -> Iterator[str]:
    yield tenant


class Client:
    @payments.guard
    async def pages(self, size: int) -> AsyncIterator[int]:
        yield size


async def use() -> None:
    assert_type(plain("card"), bool)
    assert_type(await coroutine(card="card"), int)
    assert_type(rows("acme"), Iterator[str])
    assert_type(Client().pages(1), AsyncIterator[int])
    assert_type(payments.guard(plain, retry=None)("card"), bool)
    assert_type(payments.state == "closed", bool)
    plain(1)  # type: ignore[arg-type]
    Dependency("sms", retry=3)  # type: ignore[arg-type]
