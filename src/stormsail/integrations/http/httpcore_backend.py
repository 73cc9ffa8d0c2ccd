"""The sockets under httpx and httpx2.

Their timeouts are for each read and write, so a server that trickles would hold a blocking request for ever.
Here each is cut to what is left of the attempt. Async connections get lookups that do not hold each other up.
"""

from __future__ import annotations

import asyncio
import ipaddress
import math
import sys
from types import ModuleType
from typing import Any

from stormsail import clock
from stormsail.integrations.http import resolver
from stormsail.integrations.http.request import Request, sending

# How long one of a host's addresses has to connect before the next joins the race, as in RFC 8305.
_HEAD_START = 0.25


def install(transport: object, core_name: str, is_async: bool) -> None:
    pool: Any = getattr(transport, "_pool", None)
    backend = getattr(pool, "_network_backend", None)
    if backend is not None and not isinstance(backend, _Backend):  # A mock or an ASGI app has no sockets.
        pool._network_backend = (_AsyncBackend if is_async else _Backend)(backend, sys.modules[core_name])


def _cut(timeout: float | None, expired: type[Exception]) -> float | None:
    request = sending()
    if request is None or request.ends == math.inf:
        return timeout
    left = request.ends - clock.active.monotonic()
    if left <= 0:
        raise expired("timed out")
    return left if timeout is None or left < timeout else timeout


class _Stream:
    def __init__(self, inner: Any, core: ModuleType) -> None:
        self._inner = inner
        self._core = core
        self.close = inner.close
        self.get_extra_info = inner.get_extra_info

    def read(self, max_bytes: int, timeout: float | None = None) -> Any:
        return self._inner.read(max_bytes, _cut(timeout, self._core.ReadTimeout))

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if buffer:
            self._inner.write(buffer, _cut(timeout, self._core.WriteTimeout))

    def start_tls(self, ssl_context: Any, server_hostname: Any = None, timeout: float | None = None) -> Any:
        request = sending()
        if request is not None and timeout is not None:
            # Never raised from here: only the inner stream closes its socket when a handshake fails.
            timeout = min(timeout, max(request.time_left(), 0.001))
        return _Stream(self._inner.start_tls(ssl_context, server_hostname, timeout), self._core)


class _Backend:
    def __init__(self, inner: Any, core: ModuleType) -> None:
        self._inner = inner
        self._core = core

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def connect_tcp(self, host: str, port: int, timeout: float | None = None, **options: Any) -> Any:
        timeout = _cut(timeout, self._core.ConnectTimeout)
        return _Stream(self._inner.connect_tcp(host, port, timeout, **options), self._core)


class _AsyncBackend(_Backend):
    async def connect_tcp(self, host: str, port: int, timeout: float | None = None, **options: Any) -> Any:
        request = sending()
        # A backend of the application's own may check or map names, so it must see them.
        stock = type(self._inner) in (self._core._backends.auto.AutoBackend, self._core.AnyIOBackend)
        if request is None or not stock or _is_address(host):
            return await self._inner.connect_tcp(host, port, timeout, **options)
        try:
            found = await resolver.within(request.inner_limit(timeout), host, resolver.look_up(host, port))
        except OSError as error:
            raise self._core.ConnectError(str(error)) from error
        return await self._race(request, _in_turns(found), port, timeout, options)

    async def _race(
        self, request: Request, addresses: list[str], port: int, timeout: float | None, options: Any
    ) -> Any:
        async def connect(address: str) -> Any:
            left = _cut(timeout, self._core.ConnectTimeout)
            left = left and request.inner_limit(left)
            return await self._inner.connect_tcp(address, port, left, **options)

        if len(addresses) == 1:
            return await connect(addresses[0])
        tasks: list[asyncio.Task[Any]] = []
        winner = None
        try:
            while winner is None:
                if addresses:
                    tasks.append(asyncio.create_task(connect(addresses.pop(0))))
                running = [task for task in tasks if not task.done()]
                if not running:
                    return tasks[0].result()  # All have failed, so this raises.
                patience = _HEAD_START if addresses else None
                await asyncio.wait(running, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                winner = next((task for task in tasks if task.done() and not task.exception()), None)
            return winner.result()
        finally:
            losers = [task for task in tasks if task is not winner]
            for task in losers:
                task.cancel()
            for result in await asyncio.gather(*losers, return_exceptions=True):
                if not isinstance(result, BaseException):
                    await result.aclose()


def _in_turns(found: list[Any]) -> list[str]:
    """The addresses, with IPv6 and IPv4 taking turns, so that one broken family costs one head start."""
    families: dict[int, list[str]] = {}
    for family, _, _, _, address in found:
        families.setdefault(family, []).append(resolver.text(address))
    ranked = [pair for addresses in families.values() for pair in enumerate(addresses)]
    return [address for _, address in sorted(ranked, key=lambda pair: pair[0])]


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
