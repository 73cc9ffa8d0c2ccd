"""Wakes one waiting thread from any other."""

from __future__ import annotations

import threading


class Bell:
    """A ring is kept until it is heard, and several count as one. Look for work after each `wait`.

    SimpleQueue.get would do, but on CPython 3.11 it waits for ever if its timeout runs out as it begins.
    """

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        if self._silent.locked():
            try:  # noqa: SIM105 - suppress() would cost a tenth of a hand-over
                self._silent.release()
            except RuntimeError:  # Another thread rang first.
                pass

    def wait(self, timeout: float | None) -> bool:
        """Whether it has rung."""
        return self._silent.acquire(True, -1 if timeout is None else timeout)
