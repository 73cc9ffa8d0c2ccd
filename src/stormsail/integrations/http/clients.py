"""Finds the adapter for a client. A library is imported only by its own adapter."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable
from typing import TypeVar

from stormsail.errors import UsageError
from stormsail.guards import Dependency, PerKey
from stormsail.integrations.http.routes import Routes

C = TypeVar("C")

_ADAPTERS = (
    ("httpx", ("Client", "AsyncClient"), "for_httpx"),
    ("httpx2", ("Client", "AsyncClient"), "for_httpx"),
    ("requests", ("Session",), "for_requests"),
    ("aiohttp", ("ClientSession",), "for_aiohttp"),
)


def guard_client(
    client: C, dependency: Dependency | PerKey, *, own_service: bool | str | Iterable[str] = False
) -> C:
    """Put all of the client's requests under the dependency, or a PerKey's one for each host. Returns it.

    Requests from a step to `own_service` carry `step_headers()`. That is a URL, several, or True for the
    client's base URL.
    """
    for name, kinds, adapter in _ADAPTERS:
        library = sys.modules.get(name)
        if library and any(isinstance(client, getattr(library, kind)) for kind in kinds):
            if "_stormsail_routes" in vars(client):
                raise UsageError("this client is guarded already; make another for another dependency")
            module = importlib.import_module(f"{__package__}.{adapter}")
            routes = Routes(dependency, own_service, module.base_url(client))
            module.install(client, routes, library)
            vars(client)["_stormsail_routes"] = routes
            if isinstance(dependency, Dependency):
                dependency.expect_requests()
            return client
    raise UsageError(
        "guard_client takes an httpx or httpx2 Client or AsyncClient, a requests.Session or an"
        f" aiohttp.ClientSession, not {client if isinstance(client, type) else type(client)!r}"
        + ("; call it to make one" if isinstance(client, type) else "")
    )
