"""Keeps the strands of a schedule, and knows when none of them can go on by itself."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from greenlet import greenlet

from stormsail.store.store import resolve
from stormsail.testing.explorer.clocks import GuardClock
from stormsail.testing.explorer.frames import Application
from stormsail.testing.explorer.strands import Strand, ThreadStrand

# All of these are real time. A step that is silent this long may be waiting for one that is paused.
_BLOCKED_SECONDS = 1.0
HUNG_SECONDS = 10.0
_POLL_SECONDS = 0.002
_LONGEST_POLL_SECONDS = 0.05  # Past this the whole process stood still, which is no silence of a step's.
# Other tasks may keep the loop busy for good, and no chain of callbacks between two steps is this long.
_CALM_TURNS = 25


class Stage:
    def __init__(self, profile: Callable[[FrameType, str, Any], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.profile = profile
        self.clock = GuardClock()
        self.application = Application()
        self.strands: list[Strand] = []
        self.spare_greenlets: list[greenlet] = []
        self.on_call: Callable[[str], object] = lambda label: None
        self._thread = threading.get_ident()
        self._ready = getattr(self.loop, "_ready", True)  # Loops other than asyncio's do not show theirs.
        self._news: asyncio.Future[None] | None = None

    def wake(self) -> None:
        if threading.get_ident() != self._thread:
            with contextlib.suppress(RuntimeError):  # A hung step has outlived the loop.
                self.loop.call_soon_threadsafe(self.wake)
        elif self._news is not None:
            resolve(self._news, None)

    def dismiss(self, strand: Strand) -> None:
        with contextlib.suppress(ValueError):
            self.strands.remove(strand)
        self.wake()

    def has_offspring(self, parent: Strand) -> bool:
        return any(strand.parent is parent for strand in self.strands[:])

    def is_anyone_midway(self) -> bool:
        """Whether a paused step has begun, and so may hold something that others need."""
        return any(strand.state == "paused" and strand.owner.begun for strand in self.strands[:])

    def _is_busy(self, strand: Strand) -> bool:
        if strand.state == "on_thread":
            return not self.has_offspring(strand)
        if strand.state != "running":
            return False
        return strand.on_loop or not any(
            isinstance(other, ThreadStrand) and other.parent is strand and other.awaited
            for other in self.strands[:]
        )

    async def settle(self, engine_settled: Callable[[], bool]) -> bool:
        """Return once nothing moves but by the schedule's choice. False if a step hangs."""
        waited, polled_at = 0.0, time.monotonic()
        while True:
            calm = self.loop.create_future()
            self.loop.call_soon(self._watch_loop, calm, _CALM_TURNS)
            never_calm = await calm
            if not engine_settled():
                continue
            # A copy, since threads come and go. One that has just gone has left a callback on the loop.
            strands = self.strands[:]
            busy = [strand for strand in strands if self._is_busy(strand)]
            before, polled_at = polled_at, time.monotonic()
            waited += min(polled_at - before, _LONGEST_POLL_SECONDS)
            if busy and not await self._are_blocked(busy, waited):
                if waited > HUNG_SECONDS:
                    return False
            elif strands == self.strands and (never_calm or not self._ready):
                due = next(
                    (s for s in strands if s.state == "blocked" and s.condition and s.condition()), None
                )
                if due is None:
                    return True
                due.resume()

    def _watch_loop(self, calm: asyncio.Future[bool], turns: int) -> None:
        if self._ready and turns:
            self.loop.call_soon(self._watch_loop, calm, turns - 1)
        else:
            resolve(calm, not turns)

    async def _are_blocked(self, busy: list[Strand], waited: float) -> bool:
        if await self.hear_news(_POLL_SECONDS) or not self.is_anyone_midway():
            return False
        for strand in busy:
            ask = strand.waits_for_lock
            if not self._is_busy(strand) or not (ask() if ask else waited > _BLOCKED_SECONDS):
                return False
        for strand in busy:
            strand.was_blocked = True
        return True

    async def hear_news(self, seconds: float) -> bool:
        """Whether a strand stops or ends within this time."""
        news = self._news = self.loop.create_future()
        timer = self.loop.call_later(seconds, resolve, news, "silence")
        try:
            return await news is None
        finally:
            timer.cancel()
            self._news = None

    async def clear(self) -> None:
        """End every strand, as the death of their process would."""
        deadline = time.monotonic() + HUNG_SECONDS
        doomed: set[Strand] = set()
        while self.strands and time.monotonic() < deadline:
            for strand in set(self.strands) - doomed:
                doomed.add(strand)
                strand.doom()
            await self.hear_news(_POLL_SECONDS)
        self.strands.clear()
