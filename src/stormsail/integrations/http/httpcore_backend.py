"""The sockets under httpx and httpx2.

Their timeouts are for each read and write, so a server that trickles would hold a request for ever. Here
each is cut to what is left of the attempt.
"""

from __future__ import annotations

import asyncio
import ipaddress
import math
import sys
from types import ModuleType
from typing import Any

from stormsail.integrations.http import resolver
from stormsail.integrations.http.request import sending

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
    left = request.time_left()
    if left <= 0:
        raise expired("timed out")
    return left if timeout is None or left < timeout else timeout


class _Wrapper:
    def __init__(self, inner: Any, core: ModuleType) -> None:
        self._inner = inner
        self._core = core

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class _Stream(_Wrapper):
    def read(self, max_bytes: int, timeout: float | None = None) -> Any:
        return self._inner.read(max_bytes, _cut(timeout, self._core.ReadTimeout))

    def write(self, buffer: bytes, timeout: float | None = None) -> Any:
        return self._inner.write(buffer, _cut(timeout, self._core.WriteTimeout) if buffer else timeout)

    def get_extra_info(self, info: str) -> Any:  # Asked on every request, and __getattr__ is slow.
        return self._inner.get_extra_info(info)

    def start_tls(self, ssl_context: Any, server_hostname: Any = None, timeout: float | None = None) -> Any:
        return _Stream(self._start_tls(ssl_context, server_hostname, timeout), self._core)

    def _start_tls(self, ssl_context: Any, server_hostname: Any, timeout: float | None) -> Any:
        request = sending()
        if request is not None and timeout is not None:
            # Never raised from here: only the inner stream closes its socket when a handshake fails.
            timeout = min(timeout, max(request.time_left(), 0.001))
        return self._inner.start_tls(ssl_context, server_hostname, timeout)


class _AsyncStream(_Stream):
    async def start_tls(
        self, ssl_context: Any, server_hostname: Any = None, timeout: float | None = None
    ) -> Any:
        return _AsyncStream(await self._start_tls(ssl_context, server_hostname, timeout), self._core)


class _Backend(_Wrapper):
    def connect_tcp(self, host: str, port: int, timeout: float | None = None, **options: Any) -> Any:
        timeout = _cut(timeout, self._core.ConnectTimeout)
        return _Stream(self._inner.connect_tcp(host, port, timeout, **options), self._core)


class _AsyncBackend(_Backend):
    async def connect_tcp(self, host: str, port: int, timeout: float | None = None, **options: Any) -> Any:
        timeout = _cut(timeout, self._core.ConnectTimeout)
        request = sending()
        # A backend of the application's own may check or map names, so it must see them.
        stock = type(self._inner) in (self._core._backends.auto.AutoBackend, self._core.AnyIOBackend)
        if request is None or not stock or _is_address(host):
            return _AsyncStream(await self._inner.connect_tcp(host, port, timeout, **options), self._core)
        try:
            found = await resolver.within(request.inner_limit(timeout), host, resolver.look_up(host, port))
        except OSError as error:
            raise self._core.ConnectError(str(error)) from error
        return _AsyncStream(await self._race(_in_turns(found), port, timeout, options), self._core)

    async def _race(self, addresses: list[str], port: int, timeout: float | None, options: Any) -> Any:
        async def connect(address: str) -> Any:
            left = _cut(timeout, self._core.ConnectTimeout)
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
