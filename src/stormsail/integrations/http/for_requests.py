"""requests. Its Session follows a redirect by calling its own `send` again."""

from __future__ import annotations

import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter
from urllib3 import exceptions
from urllib3.util.ssl_match_hostname import CertificateError

from stormsail.integrations.http.request import BlockingRequest, position, sending, shorter
from stormsail.integrations.http.routes import Origin, Routes, origin


def base_url(session: requests.Session) -> str:
    return ""


def install(session: Any, routes: Routes, library: ModuleType) -> None:
    send, get_adapter = session.send, session.get_adapter

    def guarded(request: Any, **options: Any) -> Any:
        outer: Any = sending()
        is_hop = outer is not None and outer.routes is routes and outer.in_flight
        if is_hop or not isinstance(request, requests.PreparedRequest):
            return send(request, **options)
        exchange = _Request(routes, send, request, options)
        return exchange.run(routes.only or exchange.dependency())

    def adapter_for(url: str) -> Any:
        exchange: Any = sending()
        if exchange is not None and exchange.routes is routes and exchange.in_flight:
            return _Hop(exchange, get_adapter(url))
        return get_adapter(url)

    session.send, session.get_adapter = guarded, adapter_for


def _origin(url: str) -> Origin:
    parts = urllib3.util.parse_url(url)
    return origin(parts.scheme or "", (parts.host or "").strip("[]"), parts.port)


def _phases(timeout: Any) -> tuple[Any, Any]:
    if isinstance(timeout, urllib3.Timeout):
        own = (timeout.connect_timeout, timeout._read)
        connect, read = (value if isinstance(value, int | float) else None for value in own)
        return connect, shorter(read, timeout.total) if isinstance(timeout.total, int | float) else read
    return timeout if isinstance(timeout, tuple) else (timeout, timeout)


class _Request(BlockingRequest):
    adapter: Any = None

    def __init__(self, routes: Routes, send: Any, request: Any, options: dict[str, Any]) -> None:
        self.routes = routes
        self.method = request.method
        self._session_send = send
        self._request = request
        self._options = options
        timeout = options.get("timeout")
        if timeout is not None and _phases(timeout)[-1] is not None:
            self.default_timeout = None
        self._in_memory = request.body is None or isinstance(request.body, (bytes, str))
        self._start = None if self._in_memory else position(request.body)

    def origin(self) -> Origin:
        return _origin(self._request.url)

    def header(self, name: str) -> Any:
        return self._request.headers.get(name)

    def call(self) -> Any:
        if self._start is not None:
            self._request.body.seek(self._start)
        return self._session_send(self._request, **self._options)

    def can_resend_body(self) -> bool:
        return self._in_memory or self._start is not None

    def discard(self, response: Any) -> None:
        response.close()

    def never_connected(self, error: Exception) -> bool:
        # ConnectionError and SSLError are also raised for a broken answer, so only urllib3's reason can tell.
        cause = error.args[0] if isinstance(error, requests.ConnectionError) and error.args else None
        # An adapter that retries by itself reports only its last try.
        if not isinstance(cause, exceptions.MaxRetryError) or self.adapter.max_retries.total != 0:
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
        return isinstance(error, requests.exceptions.InvalidURL)

    def watch_body(self, response: Any) -> None:
        raw = response.raw
        if not response._content_consumed and type(raw) is urllib3.HTTPResponse and raw.length_remaining != 0:
            # Not a wrapper or a closure: with no cycle, a response that is dropped frees its slot at once.
            raw.__class__ = _WatchedBody
            vars(raw)["end"] = self.body_pending()


class _Hop:
    """Stands in for the session's adapter during one hop."""

    def __init__(self, exchange: _Request, adapter: Any) -> None:
        self._exchange = exchange
        self._adapter = adapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    def send(self, request: Any, timeout: Any = None, **options: Any) -> Any:
        exchange = self._exchange
        adapter = exchange.adapter = self._adapter
        total = exchange.attempt.timeout
        if total and exchange.hops:
            total = max(exchange.time_left(), 0.001)
        if total and timeout is None:
            connect = read = total
        else:
            connect, read = (shorter(phase, total) for phase in _phases(timeout))
        # Only urllib3's own class can say that connecting and waiting for the answer share one limit.
        if not isinstance(adapter, HTTPAdapter):
            timeout = (connect, read)
        elif timeout is None:
            timeout = _whole(connect)
        else:
            timeout = urllib3.Timeout(total, connect, read)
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
        if total and not options.get("stream"):
            try:
                reader = response.raw._fp.fp.raw
                reader.readinto = partial(_read_in_time, reader._sock, exchange, read)
            except AttributeError:  # It has no body, or is a mock's.
                pass
        return response


@lru_cache(maxsize=64)
def _whole(seconds: float) -> urllib3.Timeout:
    return urllib3.Timeout(seconds, None, None)  # urllib3 starts the clock on a copy.


def _read_in_time(connection: socket.socket, exchange: _Request, each: float, buffer: Any) -> int:
    """A socket's timeout is for each read, so a body that trickles would hold the request for ever."""
    left = exchange.time_left()
    if left <= 0:
        raise TimeoutError("timed out")
    connection.settimeout(min(each, left))
    return connection.recv_into(buffer)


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
