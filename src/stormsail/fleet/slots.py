"""One dependency's bulkhead across the fleet."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

from stormsail.fleet.backend import Backend, Lease, milliseconds
from stormsail.fleet.link import LinkDownError, real_time
from stormsail.fleet.site import Site
from stormsail.guards import Bulkhead

# A slot that is wanted again before it has gone back is used again, but not for long enough to go stale.
_REUSE_SECONDS = 0.1
_JUST_FREED_SECONDS = 0.02
_WAITING_SECONDS = 0.2  # How long a sign of waiting lasts. Waiters ask several times in that.


@dataclass(slots=True)
class _Slot:
    holder: str
    granted_at: float = -math.inf
    sent_at: float = -math.inf  # When the server may last have heard of it.


class SharedSlots:
    """With the link down, the local bulkhead alone decides. Calls in flight are counted once it is back."""

    def __init__(self, site: Site, name: str) -> None:
        self._site = site
        self._pool = f"slots:{name}"
        self._waiting_pool = f"waiting:{name}"
        self._freed_at = self._signed_at = self._looked_at = -math.inf
        self._others_wait = False
        self.after_fork()

    def after_fork(self) -> None:
        self._held: deque[_Slot] = deque()
        self._spare: deque[_Slot] = deque()
        self._returning = False

    def take(self, policy: Bulkhead) -> bool:
        if policy.wait and self._gives_way():
            return False
        slot = self._reusable() or _Slot(self._site.new_holder())
        link = self._site.link
        if slot.granted_at == -math.inf and link.up:
            slot.sent_at = real_time()
            try:
                if link.take(self._pool, policy.limit, slot.holder, milliseconds(self._site.lease)):
                    if policy.wait:
                        self._sign_as_waiting()
                    return False
                slot.granted_at = real_time()
            except LinkDownError:
                pass
        self._held.append(slot)
        return True

    def free(self) -> None:
        try:
            slot = self._held.pop()
        except IndexError:  # It was taken before a fork, or the bulkhead is not shared.
            return
        link, self._freed_at = self._site.link, real_time()
        if link.up or self._on_server(slot):
            self._spare.append(slot)
            if link.up and not self._returning:
                self._returning = True
                link.post(self.give_back)

    def give_back(self, backend: Backend) -> None:
        self._returning = False
        slots = []
        while slot := self._pop_spare():
            slots.append(slot)
        try:
            if slots:
                backend.hold([Lease(self._pool, slot.holder, 0) for slot in slots])
        except Exception:
            self._spare.extend(filter(self._on_server, slots))
            raise

    def renewals(self) -> list[Lease]:
        """Call this on the link's thread, or it could renew a slot that has just gone back."""
        slots, now = self._held.copy(), real_time()
        for slot in slots:
            slot.sent_at = now
        return [Lease(self._pool, slot.holder, milliseconds(self._site.lease)) for slot in slots]

    def _gives_way(self) -> bool:
        """A busy process always hears first of a slot that it frees, and so would starve all who wait."""
        now, link = real_time(), self._site.link
        if now > self._freed_at + _JUST_FREED_SECONDS or not link.up:
            return False
        self._freed_at = -math.inf
        if now > self._looked_at + _WAITING_SECONDS / 4:
            self._looked_at, pool = now, self._waiting_pool
            try:
                self._others_wait = link.ask(lambda backend: backend.count([pool]))[pool] > 0
            except LinkDownError:
                return False
        return self._others_wait

    def _sign_as_waiting(self) -> None:
        now = real_time()
        if now > self._signed_at + _WAITING_SECONDS / 3:
            self._signed_at = now
            sign = Lease(self._waiting_pool, self._site.id, milliseconds(_WAITING_SECONDS))
            self._site.link.post(lambda backend: backend.hold([sign]))

    def _on_server(self, slot: _Slot) -> bool:
        return real_time() < slot.sent_at + self._site.lease

    def _reusable(self) -> _Slot | None:
        slot = self._pop_spare()
        if slot is not None and real_time() > slot.granted_at + _REUSE_SECONDS:
            self._spare.append(slot)
            if self._site.link.up:
                self._site.link.post(self.give_back)
            return None
        return slot

    def _pop_spare(self) -> _Slot | None:
        try:
            return self._spare.pop()
        except IndexError:
            return None
