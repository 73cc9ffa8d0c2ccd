"""The dependencies that are alive in this process. Nothing here keeps one alive."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar
from weakref import ref

from stormsail.events import Channel

if TYPE_CHECKING:
    from stormsail.guards.dependency import Dependency
    from stormsail.guards.guard import Guard
    from stormsail.guards.hooks import Observer

T = TypeVar("T")


class Living(Generic[T]):
    """Unlike a WeakSet, it keeps order and can be read while another thread adds to it."""

    def __init__(self) -> None:
        self._references: dict[int, ref[T]] = {}
        self._numbers = itertools.count()

    def add(self, item: T) -> None:
        number, references = next(self._numbers), self._references
        references[number] = ref(item, lambda _: references.pop(number, None))

    def all(self) -> list[T]:
        return [item for reference in self._references.copy().values() if (item := reference()) is not None]


living: Living[Dependency] = Living()
with_fallbacks: Living[Guard] = Living()
observers: dict[object, Observer] = {}
kept_local = False  # True under a test, whose outages must not reach a real fleet.

# Hears each new dependency before its first call, to give it settings or shared state.
created: Channel[Dependency] = Channel()


def dependencies(name: str | None = None) -> list[Dependency]:
    """All live dependencies, or those with this name, oldest first. Names need not be unique."""
    return [dependency for dependency in living.all() if name is None or dependency.name == name]


def fallbacks() -> list[Guard]:
    """The live guarded functions that have a fallback."""
    return with_fallbacks.all()


def observe(observer: Observer) -> Callable[[], None]:
    """Measure every dependency, present and future, until the returned function is called."""
    key = object()

    def update_all() -> None:
        for dependency in living.all():
            dependency._update_meters()

    def stop() -> None:
        observers.pop(key, None)
        update_all()

    observers[key] = observer
    update_all()
    return stop
