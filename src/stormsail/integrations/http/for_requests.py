"""requests. Its Session follows a redirect by calling its own `send` again."""

from __future__ import annotations

import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter
from urllib3 import exceptions
from urllib3.util.ssl_match_hostname import CertificateError

from stormsail import clock
from stormsail.integrations.http.request import DEFAULT_TIMEOUT, own_methods, position, sending, shorter
from stormsail.integrations.http.routes import Origin, Routes, origin
from stormsail.integrations.http.shells import BlockingRequest

_MOMENT = 0.001  # A timeout of zero would make a socket non-blocking.


def base_url(session: requests.Session) -> str:
    return ""


def install(session: Any, routes: Routes, library: ModuleType) -> None:
    own = own_methods(session, "send", "get_adapter")

    def guarded(request: Any, **options: Any) -> Any:
        outer = sending()
        is_hop = outer is not None and outer.routes is routes and outer.ends is not None
        if is_hop or not isinstance(request, requests.PreparedRequest):
            return own.send(session, request, **options)
        return _Request(routes, session, own.send, request, options).send()

    def adapter_for(url: str) -> Any:
        exchange: Any = sending()
        if exchange is not None and exchange.routes is routes and exchange.ends is not None:
            return _Hop(exchange, own.get_adapter(session, url))
        return own.get_adapter(session, url)

    session.send, session.get_adapter = guarded, adapter_for


def _origin(url: str) -> Origin:
    parts = urllib3.util.parse_url(url)
    return origin(parts.scheme or "", (parts.host or "").strip("[]"), parts.port)


def _phases(timeout: Any) -> tuple[float | None, float | None]:
    """The caller's limits for connecting and for each read. urllib3 checks them."""
    if not isinstance(timeout, urllib3.Timeout):
        connect, read = timeout if isinstance(timeout, tuple) else (timeout, timeout)
        timeout = urllib3.Timeout(connect=connect, read=read)
    own = (timeout.connect_timeout, timeout._read, timeout.total)
    connect, read, total = (value if isinstance(value, int | float) else None for value in own)
    return connect, shorter(read, total) if total else read


class _Limits(urllib3.Timeout):
    """Ends with the attempt. urllib3's own would start again for each redirect, and each retry of its own."""

    def __init__(self, exchange: _Request, own: tuple[float | None, float | None] | None) -> None:
        total = self.total = exchange.timeout
        self.ends: Any = exchange.ends
        self._connect: Any = shorter(own[0], total) if own else total or DEFAULT_TIMEOUT
        self._read: Any = shorter(own[1], total) if own else self._connect

    def clone(self) -> _Limits:
        return self

    def start_connect(self) -> float:
        return 0.0

    @property
    def connect_timeout(self) -> Any:
        left = self.ends - clock.active.monotonic()
        return self._connect if self._connect < left else left if left > _MOMENT else _MOMENT

    @property
    def read_timeout(self) -> Any:
        left = self.ends - clock.active.monotonic()
        return self._read if self._read < left else left if left > _MOMENT else _MOMENT

    def read_into(self, connection: socket.socket, buffer: Any) -> int:
        """A socket's timeout is for each read, so a body that trickles would hold the request for ever."""
        if self.ends <= clock.active.monotonic():
            raise TimeoutError("timed out")
        connection.settimeout(self.read_timeout)
        return connection.recv_into(buffer)


class _Request(BlockingRequest):
    adapter: Any

    def __init__(
        self, routes: Routes, session: Any, send: Any, request: Any, options: dict[str, Any]
    ) -> None:
        self.routes = routes
        self.method = request.method
        self._session = session
        self._session_send = send
        self._request = request
        self._options = options
        timeout, body = options.pop("timeout", None), request.body
        own = self._own_limits = None if timeout is None else _phases(timeout)
        if own and own[1] is not None:
            self.default_timeout = None
        self._start = None if body is None else position(body)

    def origin(self) -> Origin:
        return _origin(self._request.url)

    def header(self, name: str) -> Any:
        return self._request.headers.get(name)

    def call(self) -> Any:
        if self._start is not None:
            self._request.body.seek(self._start)
        # Here and not in each hop, since digest authentication goes round the session with these options.
        return self._session_send(
            self._session, self._request, timeout=_Limits(self, self._own_limits), **self._options
        )

    def can_resend_body(self) -> bool:
        return isinstance(self._request.body, bytes | str | None) or self._start is not None

    def discard(self, response: Any) -> None:
        response.close()

    def never_connected(self, error: Exception) -> bool:
        # ConnectionError and SSLError are also raised for a broken answer, so only urllib3's reason can tell.
        cause = error.args[0] if isinstance(error, requests.ConnectionError) and error.args else None
        # An adapter that retries by itself, as one of the application's own may, reports only its last try.
        tries_once = isinstance(self.adapter, HTTPAdapter) and self.adapter.max_retries.total == 0
        if not (tries_once and isinstance(cause, exceptions.MaxRetryError)):
            return False
        reason: Any = cause.reason
        if isinstance(reason, exceptions.ProxyError):
            reason = reason.original_error
            if str(reason).startswith("Tunnel connection failed"):  # http.client raises a bare OSError.
                return True
        if isinstance(reason, exceptions.SSLError):
            return isinstance(reason.args[0], ssl.SSLCertVerificationError | CertificateError)
        return isinstance(reason, exceptions.ConnectTimeoutError | exceptions.NewConnectionError)

    def is_malformed(self, error: Exception) -> bool:
        return not self.connected and isinstance(
            error, requests.exceptions.InvalidURL | exceptions.LocationParseError
        )

    def watch_body(self, response: Any) -> None:
        raw = response.raw
        if not response._content_consumed and type(raw) is urllib3.HTTPResponse and raw.length_remaining != 0:
            # Not a wrapper or a closure: with no cycle, a response that is dropped frees its slot at once.
            raw.__class__ = _WatchedBody
            vars(raw)["end"] = self.body_pending()


class _Hop:
    """Stands in for the session's adapter during one hop."""

    __slots__ = ("_adapter", "_exchange")

    def __init__(self, exchange: _Request, adapter: Any) -> None:
        self._exchange = exchange
        self._adapter = adapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    def send(self, request: Any, timeout: Any = None, **options: Any) -> Any:
        exchange = self._exchange
        adapter = exchange.adapter = self._adapter
        # A hook's request through this session brings a timeout of its own.
        limits = timeout if type(timeout) is _Limits else _Limits(exchange, _phases(timeout))
        timeout = (
            limits if isinstance(adapter, HTTPAdapter) else (limits.connect_timeout, limits.read_timeout)
        )
        added = (
            exchange.add_step_headers(request.headers, _origin(request.url)) if exchange.routes.own else ()
        )
        exchange.hops += 1
        try:
            response = adapter.send(request, timeout=timeout, **options)
        except UnicodeEncodeError as error:
            if error.object in request.headers.values():  # Headers are encoded before any is written.
                exchange.hops -= 1
            raise
        finally:
            for name in added:  # A redirect copies this request.
                del request.headers[name]
        exchange.connected = True
        if limits.total and not options.get("stream"):
            try:
                reader = response.raw._fp.fp.raw
                reader.readinto = partial(limits.read_into, reader._sock)
            except AttributeError:  # It has no body, or is a mock's.
                pass
        return response


class _WatchedBody(urllib3.HTTPResponse):
    end: Callable[[BaseException | None], object]

    @contextmanager
    def _error_catcher(self) -> Iterator[None]:
        """urllib3 makes every read inside this."""
        try:
            with super()._error_catcher():
                yield
        except BaseException as error:
            self.end(error)
            raise
        if self.isclosed():
            self.end(None)

    def close(self) -> None:
        self.end(None)
        super().close()
