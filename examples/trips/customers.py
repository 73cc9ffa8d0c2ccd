"""The demo's customers. They book through the API, and ask again when they get no answer or a 503."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import httpx
import msgspec

from examples.trips.model import Trip

AT_ONCE = 8
PATIENCE = 60
OUTCOMES = {201: "approved", 402: "declined", 410: "sold out", 502: "undone by a failure"}


class Customers:
    def __init__(self, api: httpx.AsyncClient) -> None:
        self.api = api
        self.told: dict[str, str] = {}

    async def book(self, trips: list[Trip], on_answer: Callable[[], None]) -> None:
        waiting = iter(trips)

        async def customer() -> None:
            for trip in waiting:
                response = await self._ask("POST", "/trips", content=msgspec.json.encode(trip))
                self.told[trip.id] = OUTCOMES.get(response.status_code, f"HTTP {response.status_code}")
                if response.is_error:
                    await self._ask("GET", _path(trip.id))  # Answers once the undos have ended.
                on_answer()

        async with asyncio.TaskGroup() as group:
            for _ in range(AT_ONCE):
                group.create_task(customer())

    async def cancel(self, trip_id: str) -> None:
        (await self._ask("DELETE", _path(trip_id))).raise_for_status()
        self.told[trip_id] = "cancelled"

    def summary(self) -> str:
        return ", ".join(f"{count} {outcome}" for outcome, count in Counter(self.told.values()).most_common())

    def misled(self, states: dict[str, str]) -> list[str]:
        """The trips whose state is not what their customer was told."""
        expected = {"approved": "APPROVED", "cancelled": "CANCELLED"}
        return [
            f"{trip} is {states.get(trip, 'missing')}, but was answered with {told}"
            for trip, told in self.told.items()
            if states.get(trip, "REJECTED") != expected.get(told, "REJECTED") or told.startswith("HTTP")
        ]

    async def _ask(self, method: str, path: str, **options: Any) -> httpx.Response:
        async with asyncio.timeout(PATIENCE):
            while True:
                try:
                    response = await self.api.request(method, path, **options)
                except httpx.TransportError:
                    await asyncio.sleep(0.1)
                    continue
                if response.status_code != 503:
                    return response
                await asyncio.sleep(float(response.headers["Retry-After"]))


def _path(trip_id: str) -> str:
    # Dots too, or the id ".." would be taken for a folder.
    return f"/trips/{quote(trip_id, safe='').replace('.', '%2E')}"
