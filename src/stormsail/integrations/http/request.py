"""What every client's request means: when it may be repeated, how it ended, and how long it has.

An attempt is one whole call of the client. Its hops are the requests that this puts on the wire, of which
redirects and authentication make several. Only a failure of the first hop can prove that nothing was sent.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, MutableMapping
from contextvars import Context, ContextVar, copy_context
from functools import partial
from operator import attrgetter
from typing import Any

from stormsail import clock, context, outcome
from stormsail.errors import NotSentError
from stormsail.guards import Attempt, Dependency, Exchange, deadlines, enclosing
from stormsail.guards.exchange import Made
from stormsail.integrations.http.routes import Origin, Routes
from stormsail.outcome import Outcome

DEFAULT_TIMEOUT = 10.0
# For a 429 that does not say how long.
DEFAULT_HOLD = 1.0
# An inner phase gives up a little before the whole does, so that the error names that phase.
_INNER_SHARE = 0.9

_IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "QUERY", "PUT", "DELETE"})
_KEY_HEADERS = ("Idempotency-Key", "X-Idempotency-Key")
_saga_body, _enclosing, _deadline = context.saga_body.get, enclosing.current.get, deadlines.current.get

# The guarded request that the running code is part of. A task that it started may outlive it.
current: ContextVar[Request | None] = ContextVar("stormsail.http.sending", default=None)
sending = current.get


class Request(Exchange[Any]):
    """An adapter's subclass knows its library's objects, and decides nothing."""

    default_timeout: float | None = DEFAULT_TIMEOUT
    joins_enclosing = True
    may_have_acted = False
    _verdict: Outcome | None = None

    routes: Routes
    method: str
    _request: Any  # The library's own, if it has one for the whole call.
    attempt: Attempt | None  # A first attempt gets one only when it needs more than `gate.succeed`.
    reports_later: bool  # Its adapter will call `gate.succeed` when the body has come.
    hops: int
    connected: bool  # A hop got that far, so a later failure to connect is another request's, as a hook's.
    timeout: float | None
    cut: bool  # By the deadline.
    ends: float | None  # None once the client's call has returned.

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
        return isinstance(error, UnicodeError) and not self.connected and not self.origin().has_valid_host

    def is_own_answer(self, error: Exception) -> bool:
        """Whether an error with a status was raised for this request, and not for one that a hook made."""
        try:
            return error.response.request is self._request  # type: ignore[attr-defined]
        except (AttributeError, RuntimeError):  # httpx raises the latter for a response with no request.
            return False

    def can_resend_body(self) -> bool:
        raise NotImplementedError

    def dependency(self) -> Dependency:
        return self.routes.only or self.routes.per_host[self.origin().key]

    def begin(self, attempt: Attempt | None) -> bool:
        """Start the given attempt, or else a first one, if it needs nothing but a ticket that is free now."""
        if attempt is None:
            gate = (self.routes.only or self.dependency())._gate
            if gate.interceptor or _saga_body() is not None or _enclosing() or _deadline():
                return False
            started = clock.active.monotonic()
            ticket = gate.admit(started, True)
            if ticket is None:
                return False
            self.ticket = ticket
            timeout = gate.timeout or self.default_timeout
            self.cut = self.reports_later = False
        else:
            gate, started, timeout, self.cut = attempt.gate, attempt.started, attempt.timeout, attempt.cut
        self.attempt = attempt
        self.gate = gate
        self.started = started
        self.timeout = timeout
        self.ends = started + (timeout or math.inf)
        self.hops = 0
        self.connected = False
        self._in_loop = attempt is not None
        self._token = current.set(self)
        return True

    def end(self, ending: Any) -> Made | None:
        """End what `begin` began, with a response or an error. Returns what the loop must take over."""
        self.ends = None
        try:  # noqa: SIM105 - suppress would cost a healthy request more than the reset does
            current.reset(self._token)
        except ValueError:  # The garbage collector closes a dropped coroutine from any context.
            pass
        raised = isinstance(ending, BaseException)
        if raised and isinstance(ending, Exception):
            self._failed(ending)
        if self._in_loop:
            return None
        if raised or self.status(ending) >= 400:
            return Made(self.as_attempt(), ending)
        if self.attempt is not None:
            self.attempt.answered(Outcome.OK)
        elif not self.reports_later:
            self.gate.succeed(self.ticket, self.started)
        return None

    def as_attempt(self) -> Attempt:
        if self.attempt is None:
            self.attempt = Attempt(self.gate, self.ticket, self.started, self.timeout)
        return self.attempt

    @property
    def idempotent(self) -> bool:  # type: ignore[override]
        keys = (self.header(name) for name in _KEY_HEADERS)
        return self.method.upper() in _IDEMPOTENT_METHODS or any(key and key.strip() for key in keys)

    @property
    def repeatable(self) -> bool:  # type: ignore[override]
        return self.can_resend_body()

    def time_left(self) -> float:
        return math.inf if self.ends is None else self.ends - clock.active.monotonic()

    def add_step_headers(self, headers: MutableMapping[str, Any], origin: Origin) -> Collection[str]:
        """Add them to a hop that may have them, and return their names."""
        if context.step_attempt.get() is None or origin not in self.routes.own or origin != self.origin():
            return ()
        from stormsail.isolation import step_headers

        added = step_headers()
        headers.update(added)
        return added

    def body_pending(self) -> Callable[[BaseException | None], object]:
        attempt = self.as_attempt()
        attempt.keep_open()
        # In the request's own context: whoever reads or closes the body may be another step.
        return partial(_end_in, copy_context(), attempt)

    def classify_response(self, response: Any) -> Outcome:
        return self._judged(outcome.classify_status(self.status(response)))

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
            self.as_attempt().abandon()
            return
        verdict = Outcome.NOT_SENT if self.never_connected(error) else self.read_error(error)
        throttled = outcome.error_status(error) == 429 and self.is_own_answer(error)
        if (
            verdict is Outcome.NOT_SENT
            and self.connected
            and not (throttled or isinstance(error, NotSentError))
        ):
            verdict = Outcome.UNKNOWN
        verdict = self._verdict = self._judged(verdict)
        if verdict is Outcome.NOT_SENT and throttled:
            seconds = outcome.retry_after(error)
            self.dependency().hold_back(DEFAULT_HOLD if seconds is None else seconds)
        if self.may_have_acted and verdict is not Outcome.REFUSED:
            outcome.mark_escaped(error)  # Or a guard further out would go by its class.

    def read_error(self, error: Exception) -> Outcome:
        """An error from after the connection was made: a raise_for_status hook's, or a broken exchange."""
        return outcome.classify(error)


def own_methods(client: object, *names: str) -> Any:
    """Where to find these methods, unbound, at each call: mocks and tracers patch the class later on."""
    kind = type(client)
    bound = {name: getattr(client, name) for name in names}
    replaced = {
        name: partial(_without_self, method)
        for name, method in bound.items()
        if getattr(method, "__func__", None) is not getattr(kind, name)
    }
    return _Overlay(kind, replaced) if replaced else kind


class _Overlay:
    """A client's class, behind the methods that were replaced on the client itself."""

    def __init__(self, kind: type, replaced: dict[str, Any]) -> None:
        self._kind = kind
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kind, name)


def _without_self(method: Callable[..., Any], client: object, /, *args: Any, **options: Any) -> Any:
    return method(*args, **options)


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
