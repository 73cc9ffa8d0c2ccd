"""A limit on calls in flight."""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from dataclasses import dataclass
from weakref import WeakSet

from stormsail import validate
from stormsail.guards.waiting import Signal, Waits
from stormsail.validate import Duration


@dataclass(frozen=True, init=False)
class Bulkhead:
    """At most `limit` calls at once. The rest are rejected, or queue in order for at most `wait`."""

    limit: int
    wait: float

    def __init__(self, limit: int, *, wait: Duration = 0) -> None:
        vars(self).update(
            limit=validate.count("Bulkhead.limit", limit),
            wait=validate.seconds("Bulkhead.wait", wait, zero=True),
        )


class Slots:
    """A fair semaphore for threads and event loops together.

    A free slot is an item in a deque, whose pop and append are atomic, so the usual take and release need no
    lock. Slots are made as they are first needed.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._made = 0
        self._free: deque[None] = deque()
        self._queue: OrderedDict[Signal, None] = OrderedDict()
        self._orphaned: WeakSet[Signal] = WeakSet()  # Waiters whose event loop was closed.
        # Someone waits, or there are slots above a lowered limit: a freed slot is not anyone's to take.
        self._spoken_for = False
        # Reentrant, since the garbage collector may close a guarded generator at any point.
        self._lock = threading.RLock()

    @property
    def in_use(self) -> int:
        return self._made - len(self._free)

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def resize(self, limit: int) -> None:
        with self._lock:
            self._limit = limit
            self._hand_out()

    def take(self) -> bool:
        if not self._spoken_for:
            try:
                self._free.pop()
                return True
            except IndexError:
                pass
        with self._lock:  # `_hand_out` raises the flag while it works, so it is only sure under the lock.
            return not self._spoken_for and self._find()

    def release(self) -> None:
        self._free.append(None)
        if self._spoken_for:
            with self._lock:
                self._hand_out()

    async def wait(self, waits: Waits, timeout: float) -> bool:
        if self.take():
            return True
        if timeout <= 0:
            return False
        signal = waits.signal()
        with self._lock:
            self._queue[signal] = None
            self._hand_out()
        try:
            await signal.wait(timeout)
        except BaseException:
            if self._leave(signal):
                self.release()
            raise
        return self._leave(signal)

    def _leave(self, signal: Signal) -> bool:
        """Stop waiting, and say whether a slot had been handed over."""
        with self._lock:
            served = signal not in self._queue and signal not in self._orphaned
            self._queue.pop(signal, None)
            self._orphaned.discard(signal)
            self._hand_out()
            return served

    def _find(self) -> bool:
        try:
            self._free.pop()
        except IndexError:
            if self._made >= self._limit:
                return False
            self._made += 1
        return True

    def _hand_out(self) -> None:
        # Set first: a release that misses the flag has already put its slot where this will find it.
        self._spoken_for = True
        while self._made > self._limit and self._find():
            self._made -= 1
        while self._queue and self._made <= self._limit and self._find():
            signal, _ = self._queue.popitem(last=False)
            if not signal.set():
                self._orphaned.add(signal)
                self._free.append(None)
        self._spoken_for = bool(self._queue) or self._made > self._limit
