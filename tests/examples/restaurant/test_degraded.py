"""The whole restaurant in one process, with its providers failing. No test here sleeps."""

import itertools
from contextlib import asynccontextmanager

import httpx
import pytest

from examples.restaurant import api, fakes, providers
from examples.restaurant.providers import menus, payments, sms
from stormsail.integrations.http import guard_client
from stormsail.testing import SkippingClock, drain, failing, fresh_guards, losing_replies, outage, slow


class Restaurant:
    def __init__(self, client, outside, engine):
        self.client, self.outside, self.engine = client, outside, engine
        self._numbers = itertools.count()

    async def order(self, **changes):
        order = {"id": f"o{next(self._numbers)}", "phone": "+15550100", "card": "ok", "dishes": ["pie"]}
        return await self.client.post("/orders", json=order | changes)

    async def done_after(self, seconds):
        """How many charges and how many messages the providers have, once this much time has passed."""
        await drain(self.engine, advance=seconds)
        charges = (await self.outside.get("http://payments/books")).json()["captured"]
        messages = (await self.outside.get("http://sms/books")).json()["delivered"]
        return len(charges), len(messages)


@pytest.fixture
def clock():
    with SkippingClock() as skipping:
        yield skipping


@pytest.fixture
async def restaurant(clock, monkeypatch, tmp_path):
    transports = {name: httpx.ASGITransport(getattr(fakes, name)()) for name in ("menus", "payments", "sms")}
    network = httpx.MockTransport(lambda request: transports[request.url.host].handle_async_request(request))
    outside = httpx.AsyncClient(transport=network)

    @asynccontextmanager
    async def connected():
        gateway = httpx.AsyncClient(transport=network, base_url="http://payments")
        yield providers.Providers(outside, guard_client(gateway, payments))

    monkeypatch.setattr(providers, "connected", connected)
    monkeypatch.setenv("RESTAURANT_DB", str(tmp_path / "restaurant.db"))
    for name in transports:
        monkeypatch.setenv(f"{name.upper()}_URL", f"http://{name}")
    app = api.create_app()
    with fresh_guards():
        async with api.lifespan(app) as state:
            started = httpx.ASGITransport(lambda scope, *pipes: app(scope | {"state": state}, *pipes))
            client = httpx.AsyncClient(transport=started, base_url="http://restaurant")
            yield Restaurant(client, outside, state["restaurant"]._engine)


async def test_orders_are_taken_while_sms_is_down_and_texted_afterwards(restaurant):
    with outage(sms):
        response = await restaurant.order()
        assert (response.status_code, response.json()["note"]) == (201, "Our text to you will be late.")
        assert await restaurant.done_after(300) == (1, 0)
    assert await restaurant.done_after(60) == (1, 1)


async def test_a_slow_menu_is_served_stale_for_an_hour(restaurant, clock):
    await restaurant.client.get("/menu")
    with slow(menus, 10):
        assert (await restaurant.client.get("/menu")).json()["prices"] == fakes.PRICES
        assert (await restaurant.order()).status_code == 201
        clock.advance(3600)
        assert (await restaurant.client.get("/menu")).status_code == 503


async def test_failing_payments_close_the_restaurant_until_the_cool_down_has_passed(restaurant, clock):
    with failing(payments, httpx.ConnectError("refused")) as fault:
        assert {(await restaurant.order()).status_code for _ in range(10)} == {503}
    assert fault.attempts == 5
    assert (await restaurant.client.get("/health")).json()["status"] == "down"
    clock.advance(5)
    assert (await restaurant.order()).status_code == 201
    assert await restaurant.done_after(0) == (1, 1)


async def test_lost_replies_charge_once_and_text_once(restaurant):
    with losing_replies(payments, httpx.ReadError("reset"), times=1):
        assert (await restaurant.order(id="again")).status_code == 503
    with losing_replies(sms, times=2) as fault:
        assert (await restaurant.order(id="again")).status_code == 201
        assert await restaurant.done_after(60) == (1, 1)
    assert fault.attempts == 3


async def test_declined_cards_are_no_outage(restaurant):
    assert {(await restaurant.order(card=fakes.DECLINED_CARD)).status_code for _ in range(10)} == {402}
    assert (await restaurant.order()).status_code == 201
