"""The sockets under httpx and httpx2.

Their timeouts are for each read and write, so a server that trickles would hold a blocking request for ever.
Here each is cut to what is left of the attempt. Async connections get lookups that do not hold each other up.
"""

from __future__ import annotations

import asyncio
import ipaddress
import math
import socket
import sys
from functools import partial
from types import ModuleType
from typing import Any

from stormsail import clock
from stormsail.integrations.http import resolver
from stormsail.integrations.http.request import Request, inner_limit, sending
from stormsail.integrations.http.shells import AsyncRequest

# How long one of a host's addresses has to connect before the next joins the race, as in RFC 8305.
_HEAD_START = 0.25


def install(transport: object, core_name: str, is_async: bool) -> None:
    pool: Any = getattr(transport, "_pool", None)
    backend = getattr(pool, "_network_backend", None)
    if backend is not None and not isinstance(backend, _Backend):  # A mock or an ASGI app has no sockets.
        core = sys.modules[core_name]
        pool._network_backend = (
            _AsyncBackend(backend, core, pool._http2) if is_async else _Backend(backend, core)
        )


def _cut(timeout: float | None, expired: type[Exception]) -> float | None:
    request = sending()
    if request is None or request.ends is None:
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
        return _stream(self._inner.start_tls(ssl_context, server_hostname, timeout), self._core)


class _SocketStream(_Stream):
    """On the socket itself, since httpcore would give each part of a long write the whole timeout again."""

    def __init__(self, inner: Any, core: ModuleType) -> None:
        super().__init__(inner, core)
        self._socket: socket.socket = inner.get_extra_info("socket")

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        try:
            self._socket.settimeout(_cut(timeout, TimeoutError))
            return self._socket.recv(max_bytes)
        except OSError as error:
            core = self._core
            raise (core.ReadTimeout if isinstance(error, TimeoutError) else core.ReadError)(error) from error

    def write(self, buffer: bytes | memoryview, timeout: float | None = None) -> None:
        try:
            while buffer:
                self._socket.settimeout(_cut(timeout, TimeoutError))
                sent = self._socket.send(buffer)
                buffer = memoryview(buffer)[sent:] if sent < len(buffer) else b""
        except OSError as error:
            core = self._core
            raise (core.WriteTimeout if isinstance(error, TimeoutError) else core.WriteError)(
                error
            ) from error


def _stream(inner: Any, core: ModuleType) -> _Stream:
    return (_SocketStream if type(inner) is core._backends.sync.SyncStream else _Stream)(inner, core)


class _Backend:
    def __init__(self, inner: Any, core: ModuleType) -> None:
        self._inner = inner
        self._core = core

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def connect_tcp(self, host: str, port: int, timeout: float | None = None, **options: Any) -> Any:
        timeout = _cut(timeout, self._core.ConnectTimeout)
        return _stream(self._inner.connect_tcp(host, port, timeout, **options), self._core)

    def connect_unix_socket(self, *args: Any, **options: Any) -> Any:
        return _stream(self._inner.connect_unix_socket(*args, **options), self._core)


class _AsyncStream:
    """httpcore leaves the socket open if a handshake is cancelled, as the dependency's timeout may do."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.read, self.write, self.aclose = inner.read, inner.write, inner.aclose
        self.get_extra_info = inner.get_extra_info

    async def start_tls(self, *args: Any, **options: Any) -> Any:
        try:
            return await self._inner.start_tls(*args, **options)
        except asyncio.CancelledError:
            await self.aclose()
            raise


class _AsyncBackend(_Backend):
    def __init__(self, inner: Any, core: ModuleType, multiplexed: bool) -> None:
        super().__init__(inner, core)
        # Requests that share one connection take one place in the pool, and must not close it for each other.
        self._multiplexed = multiplexed

    def connect_unix_socket(self, *args: Any, **options: Any) -> Any:
        return self._inner.connect_unix_socket(*args, **options)

    async def connect_tcp(self, host: str, port: int, timeout: float | None = None, **options: Any) -> Any:
        return _AsyncStream(await self._connect(host, port, timeout, options))

    async def _connect(self, host: str, port: int, timeout: float | None, options: Any) -> Any:
        request = sending()
        # A backend of the application's own may check or map names, so it must see them.
        stock = type(self._inner) in (self._core._backends.auto.AutoBackend, self._core.AnyIOBackend)
        if not (isinstance(request, AsyncRequest) and request.in_hop and stock) or _is_address(host):
            return await self._inner.connect_tcp(host, port, timeout, **options)
        ask = partial(resolver.look_up, host, port)
        try:
            found = await request.look_up(host, timeout or math.inf, ask, leave=not self._multiplexed)
        except OSError as error:
            raise self._core.ConnectError(str(error)) from error
        return await self._race(request, _in_turns(found), port, timeout, options)

    async def _race(
        self, request: Request, addresses: list[str], port: int, timeout: float | None, options: Any
    ) -> Any:
        async def connect(address: str) -> Any:
            left = _cut(timeout, self._core.ConnectTimeout)
            left = left and inner_limit(left, request.cut)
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
