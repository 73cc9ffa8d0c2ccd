"""The fallback that serves the last good answer to the same question from the same caller."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

from stormsail import clock, validate
from stormsail.degradation import callers
from stormsail.degradation.answers import Answer, Answers, next_number
from stormsail.degradation.fingerprint import Fingerprinter, NoFingerprintError
from stormsail.degradation.hidden_state import HiddenState
from stormsail.degradation.report import note_stale
from stormsail.errors import SettingError, UsageError
from stormsail.guards import DECLINED, Dependency, Fallback
from stormsail.guards.guard import Args, Kwargs
from stormsail.guards.registry import Living

_ANSWERS_BEFORE_DOUBT = 50
_NEEDS_SCOPE = (
    "uses `{}`, so its answer may depend on who is asking; pass that in as an argument, or give "
    "Stale a scope=, a function that returns the tenant (or None for all)"
)


class Stale(Fallback):
    """Answer a failed or rejected call with a copy of the last good result, if it is within `max_age`.

    Answers are kept apart by function, dependency, arguments, context variables, and globals that are named
    for a tenant. `key`, a function of the call's arguments, replaces the arguments in that; `scope`, a
    function of nothing that says who is asking, replaces the last two. The limits are for each function.
    Reports show `name`, or else the dependency's.
    """

    def __init__(
        self,
        max_age: validate.Duration,
        *,
        max_entries: int = 1000,
        max_bytes: int = 32 << 20,
        key: Callable[..., object] | None = None,
        scope: Callable[[], object] | None = None,
        name: str | None = None,
    ) -> None:
        self.max_age = validate.seconds("Stale.max_age", max_age)
        self.max_entries = validate.count("Stale.max_entries", max_entries)
        self.max_bytes = validate.count("Stale.max_bytes", max_bytes)
        for field, given, example in (("key", key, "lambda db, id: id"), ("scope", scope, "tenant.get")):
            if given is not None and (not callable(given) or inspect.iscoroutinefunction(given)):
                raise SettingError(f"Stale.{field} must be a plain function, like {example}, not {given!r}")
        self.key = key
        self.scope = scope
        self.name = None if name is None else validate.name("Stale.name", name)

    def __repr__(self) -> str:
        return f"Stale(max_age={self.max_age:g})"

    def bind(self, function: Callable[..., Any]) -> Fallback:
        return _Keeper(self, function)

    def clear(self) -> None:
        """Forget every answer, as after a change that makes them wrong."""
        for keeper in _keepers.all():
            if keeper.policy is self:
                keeper.answers.clear()


class _Question:
    """One call, pictured before it ran, since a function may change its arguments."""

    __slots__ = ("__weakref__", "asked", "built_on_stale", "key", "prints")

    def __init__(self) -> None:
        self.key: tuple[Hashable, Any] | None = None
        self.prints = Fingerprinter()
        self.asked = next_number()
        self.built_on_stale = False


_keepers: Living[_Keeper] = Living()

# Weak, so that a call leaves by itself, however it ends.
_in_flight: ContextVar[tuple[weakref.ref[_Question], ...]] = ContextVar("stormsail.stale", default=())


class _Keeper(Fallback):
    def __init__(self, policy: Stale, function: Callable[..., Any]) -> None:
        self.policy = policy
        self.answers = Answers(policy.max_age, policy.max_entries, policy.max_bytes)
        self._name = getattr(function, "__qualname__", type(function).__qualname__)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(f"{self._name} is a generator, with no one answer to keep; return a list")
        self._function = function
        if policy.scope is None and (name := HiddenState(function, None).unreadable):
            raise UsageError(f"{self._name} {_NEEDS_SCOPE.format(name)}")
        self._hidden: dict[type | None, HiddenState] = {}
        self._signature = _signature(function)
        parameters = self._signature.parameters
        self._is_method = next(iter(parameters), None) == "self"
        plain = all(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters.values())
        self._arity = len(parameters) if plain else None
        self._latest: tuple[tuple[Hashable, Any], Fingerprinter] | None = None
        self._unrepeated: int | None = 0  # Answers so far, until some question comes twice.
        self._warned: set[str] = set()
        _keepers.add(self)

    def begin(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        question = _Question()
        try:
            question.key = self._key(question.prints, args, kwargs)
        except Exception as error:
            cause = str(error) if isinstance(error, NoFingerprintError) else type(error).__name__
            self._warn_once("key", f"its arguments or context have no key ({cause}); check key= and scope=")
        outer = [reference for reference in _in_flight.get() if reference() is not None]
        _in_flight.set((*outer, weakref.ref(question)))
        return (question,), {}

    def remember(self, dependency: Dependency, args: Args, kwargs: Kwargs, result: Any) -> None:
        question = args[0]
        if question.key is None or question.built_on_stale:
            return
        key = (weakref.ref(dependency), question.key)
        try:
            answer = Answer.of(result, question.asked, clock.active.monotonic())
        except Exception:
            self.answers.drop(key)
            self._warn_once("copy", f"its {type(result).__name__} cannot be copied; return plain data")
        else:
            if self._unrepeated is not None:
                self._watch_for_repeats(question, key in self.answers)
            self.answers.put(key, answer)
            self._latest = question.key, question.prints

    def forget(self, dependency: Dependency, args: Args, kwargs: Kwargs) -> None:
        self.answers.revoke((weakref.ref(dependency), args[0].key))

    def recover(self, dependency: Dependency, args: Args, kwargs: Kwargs, error: Exception) -> Any:
        question, now = args[0], clock.active.monotonic()
        answer = self.answers.get((weakref.ref(dependency), question.key), now)
        if answer is None:
            self._explain_miss(question)
            return DECLINED
        try:
            value = answer.value()
        except Exception:
            self._warn_once("copy", "its result cannot be copied; return plain data")
            return DECLINED
        # A function that called this one must not keep its own result as a fresh one.
        for reference in _in_flight.get():
            if (outer := reference()) is not None:
                outer.built_on_stale = True
        note_stale(self.policy.name or dependency.group, now - answer.received)
        return value

    def _hidden_state(self, args: Args) -> HiddenState:
        """By the first call, its class and the helpers that are written below it exist too."""
        owner = type(args[0]) if self._is_method and args else None
        if owner not in self._hidden:
            self._hidden[owner] = HiddenState(self._function, owner)
        return self._hidden[owner]

    def _key(self, prints: Fingerprinter, args: Args, kwargs: Kwargs) -> tuple[Hashable, Hashable] | None:
        policy = self.policy
        if policy.scope is not None:
            caller = prints.of(policy.scope())
        elif (hidden := self._hidden_state(args)).unreadable:
            self._warn_once("hidden", f"it {_NEEDS_SCOPE.format(hidden.unreadable)}")
            return None
        else:
            caller = callers.current(prints, hidden)
        if policy.key is not None:
            return prints.of(policy.key(*args, **kwargs)), caller
        if kwargs or len(args) != self._arity:
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = tuple(bound.arguments.values())
        if self._is_method and type(args[0]).__hash__ is None:  # A mutable dataclass that acts as a client.
            return (prints.of_instance(args[0]), prints.of(args[1:])), caller
        return prints.of(args), caller

    def _watch_for_repeats(self, question: _Question, repeated: bool) -> None:
        """If no question ever comes twice, say why now, and not in the first outage."""
        count = self._unrepeated = None if repeated else (self._unrepeated or 0) + 1
        if count and count >= _ANSWERS_BEFORE_DOUBT:
            self._explain_miss(question)

    def _explain_miss(self, question: _Question) -> None:
        if question.key is None or self._latest is None:
            return
        key, (latest, prints) = question.key, self._latest
        if key[0] != latest[0]:
            pairs = zip(prints.instances, question.prints.instances, strict=False)
            for (kind, old), (new_kind, new) in pairs:
                if kind is new_kind and old != new:
                    self._warn_once(
                        "instance",
                        f"it was given another {kind.__name__} than when it last answered; if that does not "
                        "change the answer, give Stale a key=, a function of the arguments that omits it",
                    )
        elif self.policy.scope is None and key[1] != latest[1]:
            names = ", ".join(sorted({name for _, name, _ in key[1] ^ latest[1]}))
            self._warn_once(
                "context",
                f"the global or context variable {names} differs from when it last answered; if that does "
                "not change the answer, give Stale a scope=, a function that returns the tenant (or None for "
                "all)",
            )

    def _warn_once(self, kind: str, problem: str) -> None:
        if kind not in self._warned:
            import logging

            self._warned.add(kind)
            logging.getLogger("stormsail.degradation").warning(
                "%s has no stale answer for a call: %s", self._name, problem
            )


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function, follow_wrapped=False)
    except ValueError:  # Some built-in functions do not say.
        return inspect.signature(lambda *args, **kwargs: None)


def reset() -> None:
    """For tests: forget every answer in the process."""
    for keeper in _keepers.all():
        keeper.answers.clear()
