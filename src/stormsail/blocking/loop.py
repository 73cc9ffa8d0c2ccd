"""An event loop that threads can wake cheaply.

asyncio wakes a loop through a socket. Each write, read and poll of it gives up the GIL, so one hand-over
makes both threads sleep and wake several times. While this loop has no other socket, as with `def` steps,
it waits on a queue instead.
"""

from __future__ import annotations

import asyncio
import selectors
from queue import Empty, SimpleQueue


class _Selector(selectors.DefaultSelector):
    def __init__(self) -> None:
        super().__init__()
        self.rings: SimpleQueue[None] = SimpleQueue()
        self.on_sockets = False
        self._sockets = self.get_map()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        # Set before the queue is read, and read after it is rung, so that no ring is missed.
        self.on_sockets = len(self._sockets) > 1
        while not self.rings.empty():
            self.rings.get()
            timeout = 0
        if self.on_sockets:
            return super().select(timeout)
        if timeout != 0:
            try:  # noqa: SIM105 - suppress() would cost a tenth of a hand-over
                self.rings.get(timeout=timeout)
            except Empty:
                pass
        return []


class HostLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._bell = _Selector()
        super().__init__(self._bell)

    def _write_to_self(self) -> None:
        self._bell.rings.put(None)
        if self._bell.on_sockets:
            super()._write_to_self()  # type: ignore[misc]
