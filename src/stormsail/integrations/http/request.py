"""What every client's request means: when it may be repeated, how it ended, and how long it has.

An attempt is one whole call of the client. Its hops are the requests that this puts on the wire, of which
redirects and authentication make several. Only a failure of the first hop can prove that nothing was sent.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Collection, MutableMapping
from contextlib import nullcontext
from contextvars import Context, ContextVar, copy_context
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

from stormsail import clock, context, outcome
from stormsail.errors import CallTimeoutError
from stormsail.guards import Attempt, Dependency, Exchange, PerKey
from stormsail.guards.timeouts import Watch
from stormsail.integrations.http.resolver import Lookup
from stormsail.integrations.http.routes import Origin, Routes
from stormsail.outcome import Outcome

DEFAULT_TIMEOUT = 10.0
# For a 429 that does not say how long.
DEFAULT_HOLD = 1.0
# An inner phase gives up a little before the whole does, so that the error names that phase.
_INNER_SHARE = 0.9

_IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "QUERY", "PUT", "DELETE"})
_KEY_HEADERS = ("Idempotency-Key", "X-Idempotency-Key")
_OK = Outcome.OK

# The guarded request that the running code is part of. A task that it started may outlive it.
_sending: ContextVar[Request | None] = ContextVar("stormsail.http.sending", default=None)
sending = _sending.get


class Request(Exchange[Any]):
    """An adapter's subclass knows its library's objects, and decides nothing."""

    default_timeout: float | None = DEFAULT_TIMEOUT
    joins_enclosing = True
    may_have_acted = False
    _verdict: Outcome | None = None

    routes: Routes
    method: str
    attempt: Attempt
    hops: int
    ends: float  # Infinite once the attempt's call has returned.

    status: Callable[[Any], int] = attrgetter("status_code")

    def origin(self) -> Origin:
        raise NotImplementedError

    def header(self, name: str) -> str | bytes | None:
        raise NotImplementedError

    def call(self) -> Any:
        """Make the client's own call."""
        raise NotImplementedError

    def never_connected(self, error: Exception) -> bool:
        raise NotImplementedError

    def is_malformed(self, error: Exception) -> bool:
        """Whether the library refused the request itself, which says nothing about the dependency."""
        return False

    def can_resend_body(self) -> bool:
        raise NotImplementedError

    def dependency(self) -> Dependency:
        dependency = self.routes.dependency
        return dependency[self.origin().key] if isinstance(dependency, PerKey) else dependency

    @property
    def idempotent(self) -> bool:  # type: ignore[override]
        keys = (self.header(name) for name in _KEY_HEADERS)
        return self.method.upper() in _IDEMPOTENT_METHODS or any(key and key.strip() for key in keys)

    @property
    def repeatable(self) -> bool:  # type: ignore[override]
        return self.can_resend_body()

    def time_left(self) -> float:
        return self.ends - clock.active.monotonic()

    def add_step_headers(self, headers: MutableMapping[str, Any], origin: Origin) -> Collection[str]:
        """Add them to a hop that may have them, and return their names."""
        if context.step_attempt.get() is None or origin not in self.routes.own or origin != self.origin():
            return ()
        from stormsail.isolation import step_headers

        added = step_headers()
        headers.update(added)
        return added

    def body_pending(self) -> Callable[[BaseException | None], object]:
        self.attempt.keep_open()
        # In the request's own context: whoever reads or closes the body may be another step.
        return partial(_end_in, copy_context(), self.attempt)

    def classify_response(self, response: Any) -> Outcome:
        status = self.status(response)
        return _OK if status < 400 else self._judged(outcome.classify_status(status))

    def retry_after(self, response: Any) -> float | None:
        seconds = outcome.parse_retry_after(response.headers.get("Retry-After"))
        return DEFAULT_HOLD if seconds is None and self.status(response) == 429 else seconds

    def classify_error(self, error: Exception) -> Outcome | None:
        verdict, self._verdict = self._verdict, None  # An injected fault has none.
        return verdict

    def _judged(self, verdict: Outcome) -> Outcome:
        if verdict is Outcome.NOT_SENT and self.hops > 1:
            verdict = Outcome.UNKNOWN
        self.may_have_acted |= verdict is Outcome.UNKNOWN
        return verdict

    def _failed(self, error: Exception) -> None:
        if not self.hops or (self.hops == 1 and self.is_malformed(error)):
            self.attempt.abandon()
            return
        verdict = self._judged(Outcome.NOT_SENT if self.never_connected(error) else self.read_error(error))
        self._verdict = verdict
        if verdict is Outcome.NOT_SENT and outcome.error_status(error) == 429:
            seconds = outcome.retry_after(error)
            self.dependency().hold_back(DEFAULT_HOLD if seconds is None else seconds)
        if self.may_have_acted and verdict is not Outcome.REFUSED:
            outcome.mark_escaped(error)  # Or a guard further out would go by its class.

    def read_error(self, error: Exception) -> Outcome:
        """An error from after the connection was made: a raise_for_status hook's, or a broken exchange."""
        return outcome.classify(error)


class BlockingRequest(Request):
    """Its adapter cuts each wait on the socket to the time left."""

    in_flight: bool

    def watch_body(self, response: Any) -> None:
        """If the body is still to come, arrange to call what `body_pending` returns when it ends."""
        raise NotImplementedError

    def send(self, attempt: Attempt) -> Any:
        self.attempt, self.hops, self.in_flight = attempt, 0, True
        self.ends = attempt.started + (attempt.timeout or math.inf)
        token = _sending.set(self)
        try:
            response = self.call()
        except Exception as error:
            self._failed(error)
            raise
        finally:
            self.in_flight, self.ends = False, math.inf
            _sending.reset(token)
        self.watch_body(response)
        return response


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

    async def send(self, attempt: Attempt) -> Any:
        self.attempt, self.hops = attempt, 0
        gate, timer = attempt.gate, None
        self.ends = attempt.started + (attempt.timeout or math.inf)
        if attempt.timeout:
            timer = gate.watchdogs.watch(gate.timeout or self.default_timeout, attempt.started)
        token = _sending.set(self)
        try:
            response = await self.call()
        except BaseException:
            self._raise_ending(timer)
        finally:
            self.ends = math.inf
            _sending.reset(token)
        if not self.watch_body(response, timer) and timer is not None:
            timer.__exit__(None, None, None)
        return response

    def _raise_ending(self, timer: Watch | None) -> NoReturn:
        """Raise the error being handled, or the library's timeout if it is the timer's cancellation."""
        try:
            try:
                with timer or nullcontext():
                    raise
            except CallTimeoutError as error:
                if error.dependency != self.attempt.gate.name:  # From a hook's own guarded call.
                    raise
                raise self.timeout_error() from None
        except Exception as error:
            self._failed(error)
            raise

    async def look_up(
        self, host: str, seconds: float, ask: Callable[[], Awaitable[Any]], *, leave: bool
    ) -> Any:
        """From inside a connection pool. To `leave` it may raise SlowLookup, for the hop to catch."""
        earlier = self._lookup
        if earlier is not None and earlier.host == host:
            return await earlier.answer()
        lookup = Lookup(host, inner_limit(min(seconds, self.time_left()), self.attempt.cut), ask)
        return await (lookup.answer_soon() if leave and earlier is None else lookup.answer())

    async def hop_after(self, lookup: Lookup, hop: Callable[[], Awaitable[Any]]) -> Any:
        """Go back into the pool once a slow lookup has ended. Nothing was sent, so it is the same hop."""
        await lookup.wait()
        self._lookup = lookup
        try:
            return await hop()
        finally:
            self._lookup = None


def inner_limit(seconds: float, cut: bool) -> float:
    """A little less than `seconds`, unless the deadline is what ends them, which is no failure."""
    return seconds if cut else seconds * _INNER_SHARE


def shorter(own: float | None, limit: float | None) -> float:
    """The timeout of one phase, from the caller's for that phase and the attempt's."""
    if own is None or limit is None:
        return limit or (DEFAULT_TIMEOUT if own is None else own)
    return min(own, limit)


def position(body: object) -> int | None:
    """Where a file must be rewound to for a second sending. None for what cannot be."""
    file: Any = body
    try:
        return int(file.tell()) if file.seekable() else None
    except (AttributeError, OSError, TypeError, ValueError):
        return None


def _end_in(variables: Context, attempt: Attempt, error: BaseException | None) -> None:
    if error is None or isinstance(error, GeneratorExit):
        attempt.succeed()
    else:
        variables.copy().run(attempt.fail, error, Outcome.UNKNOWN)
