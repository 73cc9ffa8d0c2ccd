"""The dashboard by itself, behind a token."""

from __future__ import annotations

import contextlib
import hashlib
import ipaddress
import re
import secrets
import socket
from collections.abc import Sequence

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route

from stormsail.console.dashboard.access import HEADERS, LOOPBACK
from stormsail.console.dashboard.app import Dashboard
from stormsail.errors import SettingError

_COOKIE = "stormsail"


class Server:
    """Listens from the moment it is built, so its link works as soon as it is printed."""

    def __init__(
        self,
        store: str,
        fleet: str | None,
        host: str,
        port: int,
        names: Sequence[str],
        token: str | None,
        operator: str,
        read_only: bool,
    ) -> None:
        self._token = token or secrets.token_urlsafe(24)
        if not re.fullmatch(r"[A-Za-z0-9_-]{20,200}", self._token):
            raise SettingError("the dashboard's token must be 20 to 200 letters, digits, - or _")
        # Cookies ignore ports. Only this path keeps ours from every other server on the machine.
        self._path = "/" + hashlib.sha256(self._token.encode()).hexdigest()[:16]
        own_name = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        dashboard = Dashboard(
            store,
            authorize=lambda request: operator if self._is_token(request.cookies.get(_COOKIE, "")) else None,
            hosts=[*LOOPBACK, own_name, *names],
            fleet=fleet,
            read_only=read_only,
        )
        app = Starlette(routes=[Route("/", self._sign_in), Mount(self._path, dashboard)])
        # No access log, where the token would appear.
        config = uvicorn.Config(
            app, log_config=None, access_log=False, timeout_graceful_shutdown=2, ws="none"
        )
        self._uvicorn = uvicorn.Server(config)
        self._socket = _listen(host, port)
        # asyncio sets this only on sockets that it made. Without it each page waits 40 ms for an ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound, port = self._socket.getsockname()[:2]
        self.on_loopback = ipaddress.ip_address(bound).is_loopback
        self.address = f"http://{own_name}:{port}/"
        self.link = f"{self.address}?token={self._token}"

    def _is_token(self, offered: str) -> bool:
        return offered.isascii() and secrets.compare_digest(offered, self._token)

    async def _sign_in(self, request: Request) -> Response:
        if not self._is_token(request.query_params.get("token", "")):
            advice = "Open the whole link that `stormsail dashboard` printed, with its ?token=...\n"
            return PlainTextResponse(advice, 403, HEADERS)
        response = RedirectResponse(f"{self._path}/", 303, HEADERS)
        secure = request.url.scheme == "https"
        response.set_cookie(
            _COOKIE, self._token, path=self._path, secure=secure, httponly=True, samesite="lax"
        )
        return response

    def serve(self) -> None:
        with self._socket, contextlib.suppress(KeyboardInterrupt):
            self._uvicorn.run([self._socket])


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SettingError(f"cannot listen on {host}:{port}: {error.strerror}; try another --port") from None
