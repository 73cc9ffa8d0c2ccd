"""What `instrument()` returns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Self


class Instrumentation:
    """It is on until `close()`, or the end of a `with` block. Most applications never close it."""

    def __init__(self, stop: Callable[[], object]) -> None:
        self._stop = [stop]

    def close(self) -> None:
        if self._stop:
            self._stop.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class Switch:
    """Keeps one thing on for as long as anyone wants it, so that asking twice counts nothing twice."""

    def __init__(self) -> None:
        self._users = 0
        self._stack = contextlib.ExitStack()

    @property
    def is_on(self) -> bool:
        return self._users > 0

    def turn_on(self, start: Callable[[], contextlib.AbstractContextManager[object]]) -> Instrumentation:
        if not self._users:
            self._stack.enter_context(start())
        self._users += 1
        return Instrumentation(self._release)

    def _release(self) -> None:
        self._users -= 1
        if not self._users:
            self._stack.close()
