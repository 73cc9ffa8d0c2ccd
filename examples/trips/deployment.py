"""The application as it is deployed: the three services and the booking API, each its own process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from examples.common.processes import Server

SERVICES = ("trips", "flights", "payments")


def database_urls(folder: Path, payments_url: str | None = None) -> list[str]:
    """Those of trips, flights and payments."""
    trips, flights, payments = (f"sqlite:///{folder / name}.db" for name in SERVICES)
    return [trips, flights, payments_url or payments]


@asynccontextmanager
async def deployed(
    folder: Path, payments_url: str | None = None, store_url: str | None = None
) -> AsyncIterator[dict[str, Server]]:
    """The running servers by name. Their files and logs are in `folder`."""
    servers = {
        name: Server(f"examples.trips.services.{name}:app", folder / f"{name}.log", DATABASE_URL=url)
        for name, url in zip(SERVICES, database_urls(folder, payments_url), strict=True)
    }
    settings = {f"{name.upper()}_URL": server.url for name, server in servers.items()}
    settings["STORE_URL"] = store_url or f"sqlite:///{folder / 'booking.db'}"
    servers["booking"] = Server("examples.trips.booking:app", folder / "booking.log", **settings)
    with ExitStack() as running:
        async with asyncio.TaskGroup() as starting:
            for server in servers.values():
                starting.create_task(running.enter_context(server).start())
        yield servers
