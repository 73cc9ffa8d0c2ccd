"""aiohttp. It returns a response before its body, so the attempt lasts until the connection is let go."""

from __future__ import annotations

import math
import socket
from functools import lru_cache
from types import ModuleType
from typing import Any

import aiohttp
from aiohttp.abc import ResolveResult
from aiohttp.client import DEFAULT_TIMEOUT
from aiohttp.helpers import sentinel
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDict

from stormsail import clock
from stormsail.integrations.http import resolver
from stormsail.integrations.http.request import AsyncRequest, sending, shorter
from stormsail.integrations.http.routes import Origin, Routes, origin
from stormsail.outcome import Outcome

_UNSET = aiohttp.ClientTimeout()
_NUMERIC = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV


def base_url(session: aiohttp.ClientSession) -> str:
    return str(session._base_url or "")


def install(session: Any, routes: Routes, library: ModuleType) -> None:
    send = session._request

    async def guarded(method: str, str_or_url: Any, **options: Any) -> Any:
        exchange = _Request(routes, session, send, method, str_or_url, options)
        return await exchange.run_async(routes.only or exchange.dependency())

    vars(session)["_request"] = guarded
    connector = session.connector
    if isinstance(connector, aiohttp.TCPConnector) and "_resolve_host" not in vars(connector):
        _isolate_lookups(connector)


def _isolate_lookups(connector: Any) -> None:
    if type(connector._resolver) is aiohttp.ThreadedResolver:
        connector._resolver = _Resolver()
    resolve = connector._resolve_host

    # Here and not in the resolver, whose one lookup serves requests with different times left.
    async def resolve_in_time(host: str, *args: Any, **kwargs: Any) -> Any:
        exchange = sending()
        seconds = (
            exchange.inner_limit(exchange.connect_timeout) if isinstance(exchange, _Request) else math.inf
        )
        return await resolver.within(seconds, host, resolve(host, *args, **kwargs))

    connector._resolve_host = resolve_in_time


class _Resolver(aiohttp.abc.AbstractResolver):
    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=resolver.text(address),
                port=port,
                family=kind,
                proto=proto,
                flags=_NUMERIC,
            )
            for kind, _, proto, _, address in await resolver.look_up(host, port, family)
        ]

    async def close(self) -> None:
        pass


def _origin(url: Any) -> Origin:
    return origin(url.scheme, url.raw_host, url.port)


@lru_cache(maxsize=256)
def _timeouts(own: aiohttp.ClientTimeout | None, connect: float) -> aiohttp.ClientTimeout:
    own = own or _UNSET
    return aiohttp.ClientTimeout(
        total=own.total,
        connect=connect,
        sock_read=own.sock_read,
        sock_connect=own.sock_connect,
        ceil_threshold=math.inf,  # Or aiohttp rounds longer timeouts up to a whole second.
    )


class _Request(AsyncRequest):
    connect_timeout: float

    def __init__(
        self, routes: Routes, session: Any, send: Any, method: str, url: Any, options: dict[str, Any]
    ) -> None:
        self.routes = routes
        self.method = method.upper()
        self._session = session
        self._session_send = send
        self._url = url
        self._options = options
        own = options.get("timeout", sentinel)
        if own is sentinel:
            own = session._timeout
        if own is DEFAULT_TIMEOUT:
            own = None
        elif own is not None:
            own = own if isinstance(own, aiohttp.ClientTimeout) else aiohttp.ClientTimeout(total=own)
            if own.total or own.sock_read:
                self.default_timeout = None
        self._own_timeout = own
        middlewares = options.get("middlewares")
        options["middlewares"] = (
            *((session._middlewares or ()) if middlewares is None else middlewares),
            _hop,
        )
        if options.get("json") is not None or options.get("data") is not None:
            self._freeze_body()

    def _freeze_body(self) -> None:
        """aiohttp would encode it again for each attempt, by when the application may have changed it."""
        options, data = self._options, self._options.get("data")
        if data is None:
            to_bytes = getattr(self._session, "_json_serialize_bytes", None)
            value = options.pop("json")
            options["data"] = (
                aiohttp.BytesPayload(to_bytes(value), content_type="application/json")
                if to_bytes
                else aiohttp.JsonPayload(value, dumps=self._session.json_serialize)
            )
        elif isinstance(data, bytearray | memoryview):
            options["data"] = bytes(data)
        elif isinstance(data, dict | list | tuple | aiohttp.FormData):
            options["data"] = (data if isinstance(data, aiohttp.FormData) else aiohttp.FormData(data))()

    def origin(self) -> Origin:
        try:
            return _origin(self._session._build_url(self._url))
        except ValueError as error:
            raise aiohttp.InvalidUrlClientError(self._url) from error

    def header(self, name: str) -> Any:
        return CIMultiDict(self._options.get("headers") or ()).get(name, self._session.headers.get(name))

    def status(self, response: Any) -> Any:
        return response.status

    def call(self) -> Any:
        own, limit = self._own_timeout, self.attempt.timeout
        # Running out of the whole says nothing about how far the request got; running out of this does.
        if own is None:
            connect = self.inner_limit(limit)
        else:
            connect = shorter(own.connect or None, self.inner_limit(shorter(own.total or None, limit)))
        self.connect_timeout = connect
        self._options["timeout"] = _timeouts(own, connect)
        return self._session_send(self.method, self._url, **self._options)

    def can_resend_body(self) -> bool:
        # Not a file, which aiohttp closes once it is sent.
        return isinstance(self._options.get("data"), bytes | str | aiohttp.BytesPayload | None)

    def timeout_error(self) -> Exception:
        return aiohttp.ServerTimeoutError("timed out")

    def discard(self, response: Any) -> None:
        response.release()

    def never_connected(self, error: Exception) -> bool:
        return isinstance(
            error,
            aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError | aiohttp.ClientHttpProxyError,
        )

    def is_malformed(self, error: Exception) -> bool:
        return isinstance(error, aiohttp.InvalidUrlClientError)

    def read_error(self, error: Exception) -> Outcome:
        # An answer that cannot be parsed is raised with the status 400, which the server never sent.
        return (
            Outcome.UNKNOWN if isinstance(error.__cause__, HttpProcessingError) else super().read_error(error)
        )

    def watch_body(self, response: Any) -> None:
        if response._connection is not None and not response.content.is_eof() and response.status != 101:
            self._watch(response, response.content, response._connection)

    def _watch(self, response: Any, content: Any, connection: Any) -> None:
        end, timer = self.body_pending(), response._timer

        def expire() -> None:
            content.set_exception(self.timeout_error())
            response.close()

        alarm = clock.active.call_later(self.time_left(), expire) if self.attempt.timeout else None

        def released() -> None:
            if alarm is not None:
                alarm.cancel()
            error = content.exception()
            if type(error) is aiohttp.ClientConnectionError:  # Its reader closed it, perhaps on a timeout.
                error = (
                    TimeoutError() if getattr(timer, "_cancelled", False) and not content.is_eof() else None
                )
            end(error)

        connection.add_callback(released)


def _hop(request: Any, proceed: Any) -> Any:
    exchange = sending()
    if exchange is not None:
        exchange.hops += 1
        if exchange.routes.own:  # Each hop has headers of its own, so a redirect does not inherit these.
            exchange.add_step_headers(request.headers, _origin(request.url))
    return proceed(request)
