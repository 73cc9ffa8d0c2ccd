"""How a step reaches the services."""

from dataclasses import dataclass
from typing import Any, TypeVar, overload

import httpx
import msgspec

from examples.trips.model import REFUSALS
from stormsail import current_step
from stormsail.isolation import step_headers

T = TypeVar("T")


@dataclass
class Services:
    """The engine's resource: one HTTP client, and each service's address."""

    http: httpx.AsyncClient
    urls: dict[str, str]


@overload
async def call(service: str, operation: str, /, **arguments: object) -> object: ...
@overload
async def call(service: str, operation: str, returns: type[T], /, **arguments: object) -> T: ...
async def call(service: str, operation: str, returns: Any = Any, /, **arguments: object) -> Any:
    services = current_step().resource(Services)
    response = await services.http.post(
        f"{services.urls[service]}/{operation}",
        content=msgspec.json.encode(arguments),
        headers=step_headers(),  # The step's key, by which the service knows a duplicate or an undo.
    )
    if refusal := REFUSALS.get(response.status_code):
        raise refusal(response.json()["error"])
    return msgspec.json.decode(response.raise_for_status().content, type=returns)
