"""For Flask and any other WSGI application."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from stormsail.degradation import Report
from stormsail.degradation.report import active
from stormsail.integrations.web import frameworks, replies


class WSGIMiddleware:
    """`app.wsgi_app = WSGIMiddleware(app.wsgi_app)` in Flask. `health` is a path to answer on."""

    def __init__(self, app: WSGIApplication, *, health: str | None = None) -> None:
        self._health = replies.checked_health_path(health)
        frameworks.reach_into(app)
        self.app = app

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        exchange = _Exchange(environ["REQUEST_METHOD"], start_response)
        if environ.get("PATH_INFO", "") == self._health and exchange.method in ("GET", "HEAD"):
            return exchange.reply(replies.health_reply())
        body = exchange.body = exchange.run(lambda: self.app(environ, exchange.start))
        # A server knows the length of a list, and sends its own file wrapper without copying.
        if type(body) in (list, tuple, environ.get("wsgi.file_wrapper")):
            return body
        return exchange


class _Exchange:
    """One request. An application's code may also run while its body is read, even before it starts."""

    def __init__(self, method: str, start_response: StartResponse) -> None:
        self.method = method
        self.body: Iterable[bytes] = ()
        self._start_response = start_response
        self._report = Report()
        self._started = self._answered = False

    def start(self, status: str, headers: list[tuple[str, str]], *exc_info: Any) -> Callable[[bytes], object]:
        self._started = True
        return self._start_response(status, [*headers, *replies.report_header(self._report)], *exc_info)

    def reply(self, reply: replies.Reply) -> list[bytes]:
        # Given the exception, a server replaces headers that it has not sent, and otherwise re-raises it.
        exc_info = [sys.exc_info()] if self._started else []
        self.start(f"{reply.status:d} {reply.status.phrase}", reply.headers, *exc_info)
        self._answered = True
        return [b"" if self.method == "HEAD" else reply.body]

    def run(self, part: Callable[[], Iterable[bytes]]) -> Iterable[bytes]:
        token = active.set(self._report)
        try:
            return part()
        except Exception as error:
            reply = replies.problem(error)
            if reply is None:
                raise
            return self.reply(reply)
        finally:
            active.reset(token)

    def __iter__(self) -> Iterator[bytes]:
        chunks = (chunk for chunk in self.body)
        while not self._answered and (one := self.run(lambda: list(itertools.islice(chunks, 1)))):
            yield from one

    def close(self) -> None:
        if hasattr(self.body, "close"):
            self.body.close()
