"""What every client's request means: when it may be repeated, how it ended, and how long it has.

An attempt is one whole call of the client. Its hops are the requests that this puts on the wire, of which
redirects and authentication make several. Only a failure of the first hop can prove that nothing was sent.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Collection, MutableMapping
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

from stormsail import clock, context, outcome
from stormsail.errors import CallTimeoutError
from stormsail.guards import Attempt, Dependency, Exchange, PerKey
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
    in_flight = False
    hops = 0
    ends = math.inf
    may_have_acted = False
    _verdict: Outcome | None = None

    routes: Routes
    method: str
    attempt: Attempt

    def origin(self) -> Origin:
        raise NotImplementedError

    def header(self, name: str) -> str | bytes | None:
        raise NotImplementedError

    def status(self, response: Any) -> int:
        return response.status_code  # type: ignore[no-any-return]

    def call(self) -> Any:
        """Make the client's own call."""
        raise NotImplementedError

    def watch_body(self, response: Any) -> None:
        """If the body is still to come, arrange to call what `body_pending` returns when it ends."""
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
        return self.method in _IDEMPOTENT_METHODS or any(key and key.strip() for key in keys)

    @property
    def repeatable(self) -> bool:  # type: ignore[override]
        return self.can_resend_body()

    def time_left(self) -> float:
        return self.ends - clock.active.monotonic()

    def inner_limit(self, seconds: float | None) -> float:
        """A little less than `seconds`, unless the deadline is what ends them, which is no failure."""
        if seconds is None:
            return math.inf
        return seconds if self.attempt.cut else seconds * _INNER_SHARE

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

    def timeout_error(self) -> Exception:
        """The library's own."""
        raise NotImplementedError

    async def send(self, attempt: Attempt) -> Any:
        self.attempt, self.hops, self.in_flight = attempt, 0, True
        self.ends = attempt.started + (attempt.timeout or math.inf)
        gate = attempt.gate
        token = _sending.set(self)
        try:
            try:
                if attempt.timeout is None:
                    response = await self.call()
                else:
                    with gate.watchdogs.watch(gate.timeout or self.default_timeout, attempt.started):
                        response = await self.call()
            except CallTimeoutError as error:
                if error.dependency != gate.name:  # From a hook's own guarded call.
                    raise
                raise self.timeout_error() from None
        except Exception as error:
            self._failed(error)
            raise
        finally:
            self.in_flight = False
            _sending.reset(token)
        self.watch_body(response)
        return response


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


def _end_in(variables: Any, attempt: Attempt, error: BaseException | None) -> None:
    if error is None or isinstance(error, GeneratorExit):
        attempt.succeed()
    else:
        variables.copy().run(attempt.fail, error, Outcome.UNKNOWN)
