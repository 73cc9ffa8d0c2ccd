"""httpx and httpx2, sync and async. The two libraries have the same shape and share no classes."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Collection, Iterator
from types import ModuleType
from typing import Any

from stormsail.integrations.http import httpcore_backend
from stormsail.integrations.http.request import Request, inner_limit, own_methods, position, sending, shorter
from stormsail.integrations.http.routes import Origin, Routes, origin
from stormsail.integrations.http.shells import AsyncRequest, BlockingRequest

_PHASES = ("connect", "read", "write", "pool")
_NO_TIMEOUTS = dict.fromkeys(_PHASES)


def base_url(client: Any) -> str:
    return str(client.base_url)


def install(client: Any, routes: Routes, library: ModuleType) -> None:
    is_async = isinstance(client, library.AsyncClient)
    # By identity: a 5 s that the application chose is kept, and only the default gives way.
    if all(getattr(client.timeout, p) is getattr(library._config.DEFAULT_TIMEOUT_CONFIG, p) for p in _PHASES):
        client.timeout = None
    for transport in (client._transport, *client._mounts.values()):
        httpcore_backend.install(transport, library.__name__.replace("httpx", "httpcore"), is_async)
    own = own_methods(client, "send", "_send_single_request")

    def guarded(request: Any, **options: Any) -> Any:
        return _Blocking(routes, library, client, own.send, request, options).send()

    async def guarded_async(request: Any, **options: Any) -> Any:
        return await _Async(routes, library, client, own.send, request, options).send()

    def hop(request: Any) -> Any:
        exchange, extensions = sending(), request.extensions
        if not isinstance(exchange, _Blocking):
            return own._send_single_request(client, request)
        added = exchange.prepare_hop(request)
        try:
            response = own._send_single_request(client, request)
        finally:
            # Leave it as it was, since a redirect copies it and the application may send it again.
            request.extensions = extensions
            for name in added:
                del request.headers[name]
        exchange.connected = True
        return response

    async def hop_async(request: Any) -> Any:
        exchange, extensions = sending(), request.extensions
        if not isinstance(exchange, _Async):
            return await own._send_single_request(client, request)
        added = exchange.prepare_hop(request)
        try:
            return await exchange.hop(own._send_single_request, client, request)
        finally:
            request.extensions = extensions
            for name in added:
                del request.headers[name]

    client.send, client._send_single_request = (guarded_async, hop_async) if is_async else (guarded, hop)


def _origin(url: Any) -> Origin:
    return origin(url.scheme, url.raw_host.decode("ascii"), url.port)


class _Httpx(Request):
    def __init__(
        self, routes: Routes, library: ModuleType, client: Any, send: Any, request: Any, options: Any
    ) -> None:
        self.routes = routes
        self.method = request.method
        self._library = library
        self._client = client
        self._client_send = send
        self._request = request
        self._options = options
        timeouts = request.extensions.get("timeout")
        if (client.timeout.read if timeouts is None else timeouts.get("read")) is not None:
            self.default_timeout = None
        self._start: int | None = None
        body = request.stream
        if not isinstance(body, library.ByteStream) and isinstance(body, library.SyncByteStream):
            self._file: Any = getattr(body, "_stream", None)
            self._start = position(self._file)

    def origin(self) -> Origin:
        return _origin(self._request.url)

    def header(self, name: str) -> Any:
        return self._request.headers.get(name)

    def call(self) -> Any:
        if self._start is not None:
            self._file.seek(self._start)
            self._request.stream._is_stream_consumed = False
        return self._client_send(self._client, self._request, **self._options)

    def prepare_hop(self, request: Any) -> Collection[str]:
        """Give it its timeouts and the step's headers, and return the names of those."""
        self.hops += 1
        extensions = request.extensions = request.extensions.copy()
        extensions["timeout"] = self.timeouts(extensions.get("timeout", _NO_TIMEOUTS))
        return self.add_step_headers(request.headers, _origin(request.url)) if self.routes.own else ()

    def timeouts(self, own: dict[str, float | None]) -> dict[str, float | None]:
        limit = self.timeout
        if limit and own == _NO_TIMEOUTS:
            return {"connect": limit, "read": limit, "write": limit, "pool": limit}
        return {phase: shorter(own.get(phase), limit) for phase in _PHASES}

    def can_resend_body(self) -> bool:
        body = self._request.stream
        if isinstance(body, self._library.ByteStream) or self._start is not None:
            return True
        # A multipart body keeps its boundary, and rewinds its files by itself.
        return hasattr(body, "fields") and all(
            isinstance(file, bytes | str) or position(file) is not None
            for file in (getattr(field, "file", b"") for field in body.fields)
        )

    def never_connected(self, error: Exception) -> bool:
        library = self._library
        return isinstance(
            error, (library.ConnectError, library.ConnectTimeout, library.PoolTimeout, library.ProxyError)
        )

    def is_malformed(self, error: Exception) -> bool:
        if self.connected:
            return False
        # h11 raises its LocalProtocolError for a body of the wrong length too, after part of it has gone.
        return (
            super().is_malformed(error)
            or isinstance(error, self._library.UnsupportedProtocol)
            or (isinstance(error, self._library.LocalProtocolError) and str(error).startswith("Illegal "))
        )

    def watch_body(self, response: Any, timer: object = None) -> None:
        if not response.is_closed and response.status_code != 101:
            # Under the client's own wrapper, which keeps the response's `elapsed`.
            bound = response.stream
            bound._stream = _Body(bound._stream, self.body_pending())


class _Blocking(_Httpx, BlockingRequest):
    def discard(self, response: Any) -> None:
        response.close()


class _Async(_Httpx, AsyncRequest):
    def timeouts(self, own: dict[str, float | None]) -> dict[str, float | None]:
        limit = self.timeout
        if limit is None:
            return super().timeouts(own)
        # These two end before the attempt's timer does, since they prove that nothing was sent.
        early = inner_limit(limit, self.cut)
        timeouts = {
            **own,
            "connect": shorter(own.get("connect"), early),
            "pool": shorter(own.get("pool"), early),
        }
        if self._options.get("stream"):  # Its body is read after the timer has stopped.
            timeouts["read"] = shorter(own.get("read"), limit)
        return timeouts

    def timeout_error(self) -> Any:
        return self._library.ReadTimeout("timed out", request=self._request)

    def discard(self, response: Any) -> Any:
        return response.aclose()


class _Body:
    def __init__(self, inner: Any, end: Callable[[BaseException | None], object]) -> None:
        self._inner = inner
        self._end = end

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._inner
        except BaseException as error:
            self._end(error)
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._inner)
        try:
            async for chunk in chunks:
                yield chunk
        except BaseException as error:
            self._end(error)
            if hasattr(chunks, "aclose"):
                await chunks.aclose()
            raise

    def close(self) -> None:
        self._end(None)
        self._inner.close()

    async def aclose(self) -> None:
        self._end(None)
        await self._inner.aclose()
