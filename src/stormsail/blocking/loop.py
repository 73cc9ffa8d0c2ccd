"""An event loop that threads can wake cheaply.

asyncio wakes a loop through a socket. Each write, read and poll of it gives up the GIL, so one hand-over
makes both threads sleep and wake several times. While this loop has no other socket, as with `def` steps,
it waits on a lock instead.
"""

from __future__ import annotations

import asyncio
import selectors

from stormsail.store.bell import Bell


class _Selector(selectors.DefaultSelector):
    def __init__(self) -> None:
        super().__init__()
        self.bell = Bell()
        self.on_sockets = False
        self._sockets = self.get_map()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        # Set before the bell is heard, and read after it is rung, so that no ring is missed.
        self.on_sockets = len(self._sockets) > 1
        if self.on_sockets:
            return super().select(0 if self.bell.wait(0) else timeout)
        self.bell.wait(timeout)
        return []


class HostLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._waiter = _Selector()
        super().__init__(self._waiter)

    def _write_to_self(self) -> None:
        self._waiter.bell.ring()
        if self._waiter.on_sockets:
            super()._write_to_self()  # type: ignore[misc]
