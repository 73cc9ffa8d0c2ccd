"""One worker's way to PostgreSQL, on loopback, which can be cut at a chosen point of a commit."""

import asyncio
import contextlib
from urllib.parse import urlsplit

from tests.servers import HOST

_LOG_RECORD = rb"\"event\""  # Only a write to a run's log sends this to the server.
_TRANSACTION_ENDED = b"Z\0\0\0\5I"  # The protocol's "ready for a query, and idle".
_LATE_SECONDS = 0.3


class Proxy:
    def __init__(self, url):
        self._target = url
        self._relays = {}
        self._armed = None
        self._flowing = asyncio.Event()
        self._flowing.set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, HOST, 0)
        port = self._server.sockets[0].getsockname()[1]
        self.url = self._target.replace(f":{urlsplit(self._target).port}/", f":{port}/")
        return self

    async def __aexit__(self, *error):
        self._server.close()
        self.reset()
        self._flowing.set()
        await asyncio.gather(*self._relays)

    def reset(self):
        for client in self._relays.values():
            client.transport.abort()

    @contextlib.contextmanager
    def silenced(self):
        """Nothing passes, and nobody is told. What was sent meanwhile arrives afterwards."""
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    async def cut_commit(self, how):
        """Returns once a commit to a run's log has been "lost", made "late" or left "unanswered"."""
        self._armed = how, asyncio.Event()
        try:
            await self._armed[1].wait()
        finally:
            self._armed = None

    def _strikes(self, how):
        if self._armed is None or self._armed[0] != how:
            return False
        self._armed[1].set()
        self._armed = None
        return True

    async def _relay(self, from_client, client):
        self._relays[asyncio.current_task()] = client
        try:
            with contextlib.suppress(OSError), contextlib.closing(client):
                from_server, server = await asyncio.open_connection(HOST, urlsplit(self._target).port)
                writing = asyncio.Event()
                await asyncio.gather(
                    self._requests(from_client, client, server, writing),
                    self._replies(from_server, client, writing),
                    return_exceptions=True,
                )
        finally:
            del self._relays[asyncio.current_task()]

    async def _requests(self, from_client, client, server, writing):
        with contextlib.closing(server):
            while request := await from_client.read(1 << 20):
                await self._flowing.wait()
                if _LOG_RECORD in request:
                    writing.set()
                    if self._strikes("lost"):
                        return
                    if self._strikes("late"):
                        client.transport.abort()
                        await asyncio.sleep(_LATE_SECONDS)
                if not server.is_closing():
                    server.write(request)
            await self._flowing.wait()

    async def _replies(self, from_server, client, writing):
        with contextlib.closing(client):
            while reply := await from_server.read(1 << 20):
                await self._flowing.wait()
                if writing.is_set() and reply.endswith(_TRANSACTION_ENDED):
                    writing.clear()
                    if self._strikes("unanswered"):
                        return
                if not client.is_closing():
                    client.write(reply)
            await self._flowing.wait()
