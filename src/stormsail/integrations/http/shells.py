"""The two ways to make a request, on a thread and on an event loop. They only call and wait.

An adapter calls `send` with no attempt. It then makes the first one itself and, if that goes well, is done:
the Exchange's loop would double what a healthy request pays. Anything else is handed to that loop, which
calls `send` with each further attempt.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

from stormsail.errors import CallTimeoutError
from stormsail.guards import Attempt
from stormsail.guards.timeouts import Watch
from stormsail.integrations.http.request import Request, inner_limit
from stormsail.integrations.http.resolver import Lookup, SlowLookup


class BlockingRequest(Request):
    """Its adapter cuts each wait on the socket to the time left."""

    def watch_body(self, response: Any) -> None:
        """If the body is still to come, arrange to call what `body_pending` returns when it ends."""
        raise NotImplementedError

    def send(self, attempt: Attempt | None = None) -> Any:
        made = None
        if self.begin(attempt):
            try:
                response = self.call()
                self.watch_body(response)
            except BaseException as error:
                if not (made := self.end(error)):
                    raise
            else:
                if not (made := self.end(response)):
                    return response
        return self.run(self.dependency(), made)


class AsyncRequest(Request):
    """The dependency's one timer cancels it, which is cheaper than a timer for each wait on the socket."""

    call: Callable[[], Awaitable[Any]]
    in_hop = False
    _lookup: Lookup | None = None

    def timeout_error(self) -> Exception:
        """The library's own."""
        raise NotImplementedError

    def watch_body(self, response: Any, timer: Watch | None) -> bool | None:
        """As a blocking request's. True if it has taken over the timer, and will stop it."""
        raise NotImplementedError

    async def send(self, attempt: Attempt | None = None) -> Any:
        made = timer = None
        if self.begin(attempt):
            try:
                try:
                    if self.timeout:
                        whole = self.gate.timeout or self.default_timeout if self.cut else self.timeout
                        timer = self.gate.watchdogs.watch(whole, self.started)
                    response = await self.call()
                except BaseException:
                    self._stop_in_error(timer)
                    raise
                if not self.watch_body(response, timer) and timer is not None:
                    timer.__exit__(None, None, None)
            except BaseException as error:
                if not (made := self.end(error)):
                    raise
            else:
                if not (made := self.end(response)):
                    return response
        return await self.run_async(self.dependency(), made)

    def _stop_in_error(self, timer: Watch | None) -> None:
        """Raise the error being handled, or the library's timeout if that is the timer's cancellation."""
        try:
            with timer or nullcontext():
                raise
        except CallTimeoutError as error:
            if error.dependency != self.gate.name:  # From a hook's own guarded call.
                raise
            raise self.timeout_error() from None

    async def look_up(
        self, host: str, seconds: float, ask: Callable[[], Awaitable[Any]], *, leave: bool
    ) -> Any:
        """From inside a connection pool. To `leave` it may raise SlowLookup, for the hop to catch."""
        earlier = self._lookup
        if earlier is not None and earlier.host == host:
            return await earlier.answer()
        lookup = Lookup(host, inner_limit(min(seconds, self.time_left()), self.cut), ask)
        return await (lookup.answer_soon() if leave and earlier is None else lookup.answer())

    async def hop(self, connect: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        """Go into the pool, and again after a slow lookup. Nothing was sent by then, so it is one hop."""
        self.in_hop, lookup = True, None
        try:
            try:
                result = await connect(*args)
            except SlowLookup as slow:
                lookup = self._lookup = slow.lookup
            if lookup is not None:
                await lookup.wait()
                result = await connect(*args)
        finally:
            self._lookup, self.in_hop = None, False
        self.connected = True
        return result
