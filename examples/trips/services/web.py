"""Serves a service's functions over HTTP, each as POST /its_name with its arguments in JSON."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from examples.trips.model import REFUSALS
from examples.trips.services.databases import Database
from stormsail import RefusedError
from stormsail.isolation import BadKeyError, RecordNotFoundError, serving

_STATUSES: dict[type, int] = {RecordNotFoundError: 404, **{kind: code for code, kind in REFUSALS.items()}}


def service(database: Database, operations: Iterable[Callable[..., Any]]) -> Starlette:
    routes = [_route(database, operation) for operation in operations]
    return Starlette(routes=routes, exception_handlers=ERROR_HANDLERS)


def _route(database: Database, operation: Callable[..., Any]) -> Route:
    _, *parameters = inspect.signature(operation).parameters.values()
    body = msgspec.defstruct("Arguments", [(each.name, each.annotation) for each in parameters])

    async def endpoint(request: Request) -> Response:
        arguments = msgspec.structs.astuple(msgspec.json.decode(await request.body(), type=body))
        with serving(request.headers):  # Tells `once`, `add` and `transition` which step is calling.
            result = await database.run(lambda db: operation(db, *arguments))
        return Response(msgspec.json.encode(result), media_type="application/json")

    return Route(f"/{operation.__name__}", endpoint, methods=["POST"])


async def _refused(request: Request, error: Exception) -> Response:
    return JSONResponse({"error": str(error)}, _STATUSES.get(type(error), 409))


async def _malformed(request: Request, error: Exception) -> Response:
    return JSONResponse({"error": str(error)}, 400)


ERROR_HANDLERS: dict[Any, Any] = {
    RefusedError: _refused,
    BadKeyError: _malformed,
    msgspec.DecodeError: _malformed,
    UnicodeDecodeError: _malformed,
}
