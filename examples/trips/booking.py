"""The booking API. Its settings are STORE_URL, and TRIPS_URL, FLIGHTS_URL and PAYMENTS_URL.

POST /trips           book the trip in the body; sending it again is safe, and gets the same answer
GET /trips/ID         its state, once no saga is busy with it
DELETE /trips/ID      cancel it
GET /health           the breakers that are not closed
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx
import msgspec
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from examples.trips import steps
from examples.trips.client import Services
from examples.trips.model import Name, Trip
from examples.trips.sagas import SAGAS, cancel_trip, create_trip
from examples.trips.services.web import ERROR_HANDLERS
from stormsail import Engine, RunConflictError, UnavailableError, resources
from stormsail.integrations.web import ASGIMiddleware


@asynccontextmanager
async def services() -> AsyncIterator[Services]:
    urls = {each.name: os.environ[f"{each.name.upper()}_URL"] for each in steps.DEPENDENCIES}
    async with httpx.AsyncClient(trust_env=False) as http:
        yield Services(http, urls)


engine = Engine(os.environ.get("STORE_URL", "sqlite:///booking.db"), sagas=SAGAS, resources=services)


async def create(request: Request) -> Response:
    trip = msgspec.json.decode(await request.body(), type=Trip)
    try:
        run = await engine.start(create_trip(trip), id=f"create:{trip.id}")
    except RunConflictError:
        return JSONResponse({"error": f"another trip has the id {trip.id}"}, 409)
    try:
        await run.result()
    except (UnavailableError, httpx.HTTPError):
        # Not a 503: this run is undone for good, so sending the same trip again cannot help.
        return JSONResponse({"error": "a service failed, so the trip was undone; book it with a new id"}, 502)
    return JSONResponse({"id": trip.id}, 201)


async def cancel(request: Request) -> Response:
    trip_id = msgspec.convert(request.path_params["id"], Name)
    await engine.run(cancel_trip(trip_id))
    return JSONResponse({"id": trip_id})


async def show(request: Request) -> Response:
    trip_id = msgspec.convert(request.path_params["id"], Name)
    await engine.wait_unlocked(f"trip:{trip_id}", timeout=30)
    with resources(request.state.services):
        _, state = await steps.read_trip(trip_id)
    return JSONResponse({"id": trip_id, "state": state})


async def service_failed(request: Request, error: Exception) -> Response:
    return JSONResponse({"error": "a service failed, and nothing was changed"}, 502)


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[dict[str, Services]]:
    async with engine, services() as for_reading:
        yield {"services": for_reading}


def app() -> Starlette:
    routes = [
        Route("/trips", create, methods=["POST"]),
        Route("/trips/{id:path}", show),
        Route("/trips/{id:path}", cancel, methods=["DELETE"]),
    ]
    return Starlette(
        routes=routes,
        lifespan=lifespan,
        middleware=[Middleware(ASGIMiddleware, health="/health")],  # An open breaker becomes a 503.
        exception_handlers=ERROR_HANDLERS | {httpx.HTTPError: service_failed},
    )
