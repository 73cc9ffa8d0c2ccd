"""The whole application in one process, with no sockets, for tests and for staging races."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext

import httpx

from examples.trips import sagas, unprotected
from examples.trips.books import IN_MEMORY, Books
from examples.trips.client import Services
from examples.trips.rereading import create_trip_rereading
from examples.trips.services import flights, payments, trips
from examples.trips.services.web import service
from stormsail import Engine

SAGAS = (*sagas.SAGAS, *unprotected.SAGAS, create_trip_rereading)

Network = Callable[[httpx.Request], Awaitable[httpx.Response]]


class World(Books):
    """Empty databases, and the services on them. A new one is the way to reset.

    Requests go through `network`, which a test may replace with one that delays, repeats or drops them.
    """

    def __init__(self, payments_url: str = IN_MEMORY) -> None:
        super().__init__(payments_url=payments_url)
        apps = {
            "trips": service(self.trips, [*trips.OPERATIONS, unprotected.write_state]),
            "flights": service(self.flights, flights.OPERATIONS),
            "payments": service(self.payments, [*payments.OPERATIONS, unprotected.write_balance]),
        }
        self._transports = {name: httpx.ASGITransport(app) for name, app in apps.items()}
        self.network: Network = self.deliver
        http = httpx.AsyncClient(transport=httpx.MockTransport(self._send))
        self.services = Services(http, {name: f"http://{name}" for name in apps})

    def engine(self, store: str = IN_MEMORY) -> Engine:
        return Engine(store, sagas=SAGAS, resources=nullcontext(self.services))

    async def _send(self, request: httpx.Request) -> httpx.Response:
        await asyncio.sleep(0)  # As on a real network, other requests may get in first.
        return await self.network(request)

    async def deliver(self, request: httpx.Request) -> httpx.Response:
        return await self._transports[request.url.host].handle_async_request(request)

    @asynccontextmanager
    async def holding(self, operation: str, start: Awaitable[object]) -> AsyncIterator[None]:
        """Await `start`, and keep the next request for `operation` on its way until the block ends."""
        arrived, released = asyncio.Event(), asyncio.Event()

        async def hold(request: httpx.Request) -> httpx.Response:
            if request.url.path == f"/{operation}":
                self.network = self.deliver
                arrived.set()
                await released.wait()
            return await self.deliver(request)

        self.network = hold
        try:
            await start
            await arrived.wait()
            yield
        finally:
            released.set()
