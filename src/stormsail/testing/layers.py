"""A dependency has room for one interceptor. This lets the kit's come and go in any order."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from stormsail.guards import Dependency, Interceptor, registry

T = TypeVar("T")


class _Layers:
    """The newest is innermost."""

    def __init__(self, layers: tuple[Interceptor, ...]) -> None:
        self.layers = layers

    def around(self, proceed: Callable[[], T], /) -> T:
        for layer in reversed(self.layers):
            proceed = partial(layer.around, proceed)
        return proceed()

    async def around_async(self, proceed: Callable[[], Awaitable[T]], /) -> T:
        for layer in reversed(self.layers):
            proceed = partial(layer.around_async, proceed)
        return await proceed()


@contextlib.contextmanager
def layered(dependency: Dependency, layer: Interceptor) -> Iterator[None]:
    dependency.intercept(_Layers((*_layers_of(dependency), layer)))
    try:
        yield
    finally:
        rest = tuple(other for other in _layers_of(dependency) if other is not layer)
        dependency.intercept(_Layers(rest) if rest else None)


def _layers_of(dependency: Dependency) -> tuple[Interceptor, ...]:
    current = dependency._interceptor
    return current.layers if isinstance(current, _Layers) else () if current is None else (current,)


def innermost(proceed: Any) -> Any:
    """What an interceptor's `proceed` finally calls."""
    while isinstance(proceed, partial) and getattr(proceed.func, "__name__", "").startswith("around"):
        proceed = proceed.args[0]
    return proceed


@contextlib.contextmanager
def for_each(
    wanted: Callable[[Dependency], bool],
    change: Callable[[Dependency], contextlib.AbstractContextManager[None]],
) -> Iterator[None]:
    """Enter `change` for the wanted dependencies, also those that are made inside the block."""
    with contextlib.ExitStack() as changes:

        def consider(dependency: Dependency) -> None:
            if wanted(dependency):
                changes.enter_context(change(dependency))

        changes.callback(registry.created.listen(consider))
        for dependency in registry.dependencies():
            consider(dependency)
        yield
