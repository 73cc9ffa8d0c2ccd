"""aiohttp. It returns a response before its body, so the attempt lasts until the connection is let go."""

from __future__ import annotations

import math
import re
import socket
import weakref
from contextvars import copy_context
from functools import lru_cache, partial
from operator import attrgetter
from types import ModuleType
from typing import Any

import aiohttp
from aiohttp.abc import ResolveResult
from aiohttp.client import DEFAULT_TIMEOUT
from aiohttp.helpers import sentinel
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDict

from stormsail import clock
from stormsail.guards.timeouts import Watch
from stormsail.integrations.http import resolver
from stormsail.integrations.http.request import inner_limit, own_methods, sending, shorter
from stormsail.integrations.http.routes import Origin, Routes, origin
from stormsail.integrations.http.shells import AsyncRequest
from stormsail.outcome import Outcome

_UNSET = aiohttp.ClientTimeout()
_BAD_HEADER = re.compile("(Newline|Forbidden control character).* detected in .*header")
_NUMERIC = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV


def base_url(session: aiohttp.ClientSession) -> str:
    return str(session._base_url or "")


def install(session: Any, routes: Routes, library: ModuleType) -> None:
    own = own_methods(session, "_request")

    def guarded(method: str, str_or_url: Any, **options: Any) -> Any:
        exchange = _Request(routes, session, own._request, method, str_or_url, options)
        return exchange.send_with_body() if "json" in options or "data" in options else exchange.send()

    # Not through vars(), which would slow down each later use of the session's attributes.
    object.__setattr__(session, "_request", guarded)
    connector = session.connector
    if connector is not None and connector.connect.__module__ != __name__:  # Sessions may share one.
        _watch_hops(connector)
        if isinstance(connector, aiohttp.TCPConnector):
            _isolate_lookups(connector)


def _watch_hops(connector: Any) -> None:
    """Each hop asks the connector once, after any middleware and before anything is sent."""
    connect = connector.connect

    def hop(req: Any, traces: Any, timeout: Any) -> Any:
        exchange = sending()
        if type(exchange) is not _Request or exchange.session is not req._session:
            return connect(req, traces, timeout)
        exchange.hops += 1
        exchange.latest_hop = req.method, req.url
        if exchange.routes.own:  # Each hop has headers of its own, so a redirect does not inherit these.
            exchange.add_step_headers(req.headers, _origin(req.url))
        return exchange.hop(connect, req, traces, timeout)

    connector.connect = hop


def _isolate_lookups(connector: Any) -> None:
    if type(connector._resolver) is aiohttp.ThreadedResolver:
        connector._resolver = _Resolver()
    resolve = connector._resolve_host

    # Here and not in the resolver, whose one lookup serves requests with different times left.
    async def resolve_in_time(host: str, *args: Any, **kwargs: Any) -> Any:
        exchange, ask = sending(), partial(resolve, host, *args, **kwargs)
        if type(exchange) is not _Request or not exchange.in_hop:
            return await ask()
        return await exchange.look_up(host, exchange.options["timeout"].connect, ask, leave=True)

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
def _timeouts(own: aiohttp.ClientTimeout | None, limit: float | None, cut: bool) -> aiohttp.ClientTimeout:
    own = own or _UNSET
    # Running out of the whole says nothing about how far the request got; running out of `connect` does.
    early = inner_limit(shorter(own.total or None, limit), cut)
    return aiohttp.ClientTimeout(
        total=own.total,
        connect=shorter(own.connect or None, early),
        sock_read=own.sock_read,
        sock_connect=own.sock_connect,
        ceil_threshold=math.inf,  # Or aiohttp rounds longer timeouts up to a whole second.
    )


class _Request(AsyncRequest):
    status = attrgetter("status")
    latest_hop: tuple[str, Any]

    def __init__(
        self, routes: Routes, session: Any, send: Any, method: str, url: Any, options: dict[str, Any]
    ) -> None:
        self.routes = routes
        self.method = method
        self.session = session
        self.options = options
        self._session_send = send
        self._url = url
        own = options.get("timeout", session._timeout)
        self._own_timeout = None if own is DEFAULT_TIMEOUT else self._heed(own)

    def _heed(self, own: Any) -> Any:
        if own is sentinel:
            own = self.session._timeout
        if own is None or own is DEFAULT_TIMEOUT:
            return None
        own = own if isinstance(own, aiohttp.ClientTimeout) else aiohttp.ClientTimeout(total=own)
        if own.total or own.sock_read:
            self.default_timeout = None
        return own

    async def send_with_body(self) -> Any:
        if self.options.get("json") is not None or self.options.get("data") is not None:
            self._freeze_body()
        return await self.send()

    def _freeze_body(self) -> None:
        """aiohttp would encode it again for each attempt, by when the application may have changed it."""
        options, data = self.options, self.options.get("data")
        if data is None:
            to_bytes = getattr(self.session, "_json_serialize_bytes", None)
            value = options.pop("json")
            options["data"] = (
                aiohttp.BytesPayload(to_bytes(value), content_type="application/json")
                if to_bytes
                else aiohttp.JsonPayload(value, dumps=self.session.json_serialize)
            )
        elif isinstance(data, bytearray | memoryview):
            options["data"] = bytes(data)
        elif isinstance(data, dict | list | tuple | aiohttp.FormData):
            options["data"] = (data if isinstance(data, aiohttp.FormData) else aiohttp.FormData(data))()

    def origin(self) -> Origin:
        try:
            return _origin(self.session._build_url(self._url))
        except ValueError as error:
            raise aiohttp.InvalidUrlClientError(self._url) from error

    def header(self, name: str) -> Any:
        return CIMultiDict(self.options.get("headers") or ()).get(name, self.session.headers.get(name))

    def call(self) -> Any:
        self.options["timeout"] = _timeouts(self._own_timeout, self.timeout, self.cut)
        return self._session_send(self.session, self.method, self._url, **self.options)

    def can_resend_body(self) -> bool:
        # Not a file, which aiohttp closes once it is sent.
        return isinstance(self.options.get("data"), bytes | str | aiohttp.BytesPayload | None)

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
        if isinstance(error, aiohttp.InvalidUrlClientError):
            return not self.connected  # Or it is a redirect's.
        # Headers are checked for line breaks only once there is a connection, but before any is written.
        return super().is_malformed(error) or (
            type(error) is ValueError and _BAD_HEADER.match(str(error)) is not None
        )

    def is_own_answer(self, error: Exception) -> bool:
        asked = error.request_info if isinstance(error, aiohttp.ClientResponseError) else None
        return asked is not None and (asked.method, asked.url) == self.latest_hop

    def read_error(self, error: Exception) -> Outcome:
        # An answer that cannot be parsed is raised with the status 400, which the server never sent.
        return (
            Outcome.UNKNOWN if isinstance(error.__cause__, HttpProcessingError) else super().read_error(error)
        )

    def watch_body(self, response: Any, timer: Watch | None) -> bool:
        connection = response._connection
        if connection is None or response.content.is_eof() or response.status == 101:
            return False
        if timer is not None and timer not in timer.dog.watched:  # A middleware swallowed its cancellation.
            timer = None
        connection.add_callback(_Body(self, response, timer).released)
        return timer is not None


class _Body:
    """The rest of a response. It takes the task's place under the attempt's timer, which goes on running."""

    def __init__(self, request: _Request, response: Any, timer: Any) -> None:
        self._request = request
        self._response = response
        self._timer = timer
        self._end: Any = None
        # A good answer's body is often a moment behind it, and needs no Attempt unless it fails.
        if request.attempt is None and response.status < 400:
            request.reports_later = True
            self._latency = clock.active.monotonic() - request.started
            self._variables = copy_context()
        else:
            self._end = request.body_pending()
        if timer is not None:
            timer.task = weakref.proxy(self)  # The timer outlives a loop that is closed, and this must not.

    def cancel(self) -> None:
        self._timer = None
        self._response.content.set_exception(self._request.timeout_error())
        self._response.close()

    def released(self) -> None:
        response, self._response = self._response, None
        if response is None:
            return
        if self._timer is not None:
            self._timer.__exit__(None, None, None)
        error = response.content.exception()
        if type(error) is aiohttp.ClientConnectionError:  # Its reader closed it, perhaps on a timeout.
            timed_out = getattr(response._timer, "_cancelled", False) and not response.content.is_eof()
            error = TimeoutError() if timed_out else None
        if self._end is not None:
            self._end(error)
            return
        request = self._request
        request.started = clock.active.monotonic() - self._latency
        if error is None:
            request.gate.succeed(request.ticket, request.started)
        else:
            self._variables.run(request.as_attempt().fail, error, Outcome.UNKNOWN)

    __del__ = released
