"""What the running code is part of: a saga's body, or an attempt at one of its steps."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from stormsail.errors import UsageError

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")


class StepContext:
    """One attempt at a step or at its undo. `current_step()` returns it."""

    __slots__ = (
        "_born",
        "_identity",
        "_resources",
        "attempt",
        "began",
        "in_doubt",
        "key_sent",
        "name",
        "run_id",
        "stragglers",
        "undoing",
        "uses",
    )

    def __init__(
        self,
        name: str,
        run_id: str | None,
        born: float,
        identity: tuple[str, ...],
        resources: Sequence[object] = (),
        attempt: int = 1,
        undoing: bool = False,
    ) -> None:
        self.name = name
        self.run_id = run_id
        self.attempt = attempt
        self.undoing = undoing
        self._born = born
        self._identity = identity
        self._resources = resources
        self.began = False  # Whether the call got past its own guard.
        # Guards set this when a call inside the attempt ends unknown or is cancelled in flight.
        self.in_doubt = False
        self.key_sent = False  # To one's own service, by `step_headers`.
        # Guards add each timed-out function that is still running, so that an undo can wait for it.
        self.stragglers: list[Future[Any]] = []
        self.uses: dict[str, int] = {}

    @property
    def key(self) -> str:
        """Names this step of this run: the same on every attempt, and for its undo."""
        from stormsail import keys

        return keys.step_key(self._born, *self._identity)

    def idempotency_key(self, label: str = "") -> str:
        """For a provider: the same on every attempt, but different for the undo and for each label."""
        from stormsail import keys

        return keys.provider_key(self.key, undoing=self.undoing, label=label)

    def resource(self, kind: type[T]) -> T:
        """The one object of this type among `Engine(resources=...)`."""
        found = [resource for resource in self._resources if isinstance(resource, kind)]
        if len(found) == 1:
            return found[0]
        remedy = (
            "give each its own subclass"
            if found
            else "yield one from Engine(resources=...), or in a unit test use stormsail.resources(...)"
        )
        raise UsageError(f"step {self.name!r} asked for a {kind.__name__} and found {len(found)}; {remedy}")

    def occurrence(self, what: str) -> int:
        """Count `what` within this attempt, from 1, to tell apart two uses of one key."""
        self.uses[what] = number = self.uses.get(what, 0) + 1
        return number

    def nested(self, name: str, undoing: bool) -> StepContext:
        """The context for a step, or its undo, that this one calls as a plain function.

        An undo called by an undo gets the key that its step had, so that steps can be built from steps.
        """
        label = name if undoing == self.undoing else f"{name}, against the flow"
        identity = (*self._identity, label, str(self.occurrence(f"step:{label}")))
        return StepContext(name, self.run_id, self._born, identity, self._resources, self.attempt, undoing)


# The saga scope while a body's own code runs, else None. Guards refuse to be called there.
saga_body: ContextVar[Any] = ContextVar("stormsail.saga_body", default=None)
step_attempt: ContextVar[StepContext | None] = ContextVar("stormsail.step_attempt", default=None)

# Numbers that put a guard's retries in order with other events, and that of the running code's latest retry.
next_moment = itertools.count(1).__next__
retried_at: ContextVar[int] = ContextVar("stormsail.retried_at", default=0)


def current_step() -> StepContext:
    """The step, undo or task that is running."""
    context = step_attempt.get()
    if context is None:
        raise UsageError("current_step() works only inside a step, an undo or a task")
    return context
