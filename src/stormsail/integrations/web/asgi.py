"""For FastAPI, Starlette and any other ASGI application."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from stormsail.degradation import Report
from stormsail.degradation.report import active
from stormsail.integrations.web import frameworks, replies

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class ASGIMiddleware:
    """`app.add_middleware(ASGIMiddleware)`, or `ASGIMiddleware(app)`. `health` is a path to answer on."""

    def __init__(self, app: Callable[..., Awaitable[None]], *, health: str | None = None) -> None:
        self._health = replies.checked_health_path(health)
        frameworks.reach_into(app)
        self.app = app

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        if self._health is not None and self._asks_for_health(scope):
            return await _send_reply(send, scope, replies.health_reply())
        report = Report()
        started = False
        answered: BaseException | None = None

        async def answer(error: BaseException | None) -> bool:
            nonlocal answered
            reply = replies.problem(error)
            if reply is not None:
                answered = error
                reply.headers.extend(replies.report_header(report))
                await _send_reply(send, scope, reply)
            return reply is not None

        async def send_with_report(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                # A wrapped or mounted Starlette app sends its own 500 from an `except` block, then re-raises.
                if message["status"] == 500 and await answer(sys.exception()):
                    return
                if report:
                    added = _encoded(replies.report_header(report))
                    message = {**message, "headers": [*message.get("headers", ()), *added]}
            if answered is None:
                await send(message)

        token = active.set(report)
        try:
            await self.app(scope, receive, send_with_report)
        except Exception as error:
            if error is not answered and (started or not await answer(error)):
                raise
        finally:
            active.reset(token)
            answered = None  # Its traceback holds this frame.
        return None

    def _asks_for_health(self, scope: Message) -> bool:
        paths = (self._health, f"{scope.get('root_path', '')}{self._health}")
        return scope["path"] in paths and scope["method"] in ("GET", "HEAD")


async def _send_reply(send: Send, scope: Message, reply: replies.Reply) -> None:
    await send(
        {"type": "http.response.start", "status": int(reply.status), "headers": _encoded(reply.headers)}
    )
    await send({"type": "http.response.body", "body": b"" if scope["method"] == "HEAD" else reply.body})


def _encoded(headers: list[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode()) for name, value in headers]
