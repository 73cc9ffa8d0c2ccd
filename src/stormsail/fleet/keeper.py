"""The background round that keeps a process in step with the fleet.

An idle round is one small read, and another if there are rate limits. Listeners to what it brings in run
here, and not on the link's thread, so one may make a guarded call.
"""

from __future__ import annotations

import math
import threading
from functools import partial

from stormsail import events
from stormsail.fleet import records
from stormsail.fleet.backend import FOREVER, Backend, Lease, Write, milliseconds
from stormsail.fleet.board import Board
from stormsail.fleet.link import LinkDownError, real_time
from stormsail.fleet.members import Members
from stormsail.fleet.records import EPOCH, NEWS, PULSE, Report
from stormsail.fleet.reporting import Sampler, report
from stormsail.fleet.site import Site, census_pool

POLL_SECONDS = 0.25
_REPORT_GAP_SECONDS = 1
_LEASES_AT_ONCE = 1000


class Keeper:
    def __init__(self, site: Site, board: Board, members: Members, sampler: Sampler) -> None:
        self.tried = threading.Event()  # The first round is over, whether or not it worked.
        self._site = site
        self._board = board
        self._members = members
        self._sampler = sampler
        self._pulse: dict[str, str] = {}
        self._pools: set[str] = set()  # Those of the census that this worker is in.
        self._beat_at = self._in_touch_at = -math.inf
        self._stopping = False
        self._thread = threading.Thread(target=self._keep, name="stormsail-fleet", daemon=True)
        self._thread.start()

    def stop(self, patience: float) -> None:
        self._stopping = True
        self._site.wake.set()
        if self._thread is not threading.current_thread():
            self._thread.join(patience)

    def _keep(self) -> None:
        last = False
        while not last:
            self._site.wake.clear()
            last = self._stopping
            self._sampler.cut(last=last)
            try:
                self._round()
                if last:
                    self._site.link.run(self._leave)
            except LinkDownError:
                pass
            except Exception:
                events.log_ignored(self._round)
            self.tried.set()
            if not last:
                self._site.wake.wait(min(POLL_SECONDS, self._site.lease / 6))
        self._site.link.close()

    def _round(self) -> None:
        link, began = self._site.link, real_time()
        was_up, old = link.up, self._pulse
        pulse = link.run(self._read_pulse)
        flushed = pulse.get(EPOCH) != old.get(EPOCH)
        self._board.publish_switches()
        self._members.publish()
        if pulse != old or not was_up:
            self._board.refresh()
            self._members.follow()
        if flushed or not was_up:
            self._pools = set()
            self._restore_turns(-math.inf if flushed else self._in_touch_at)
        gap = _REPORT_GAP_SECONDS if self._members.changed else math.inf
        beating = not self._pools or began - self._beat_at >= min(gap, self._site.lease / 3)
        if beating:
            self._beat()
        if beating or pulse != old:
            self._site.counts = link.run(lambda backend: backend.count(list(self._pools)))
        self._count_turns(of_keys=beating)
        self._pulse = pulse
        self._sampler.send()
        if was_up and link.up:
            self._in_touch_at = began
        elif not was_up and self._is_prompt():
            link.mark_up()
            self._restore_turns(began)

    def _read_pulse(self, backend: Backend) -> dict[str, str]:
        now, pulse = backend.read(PULSE)
        if EPOCH not in pulse:
            backend.write(Write(PULSE, EPOCH, records.token(), FOREVER, ""))
            now, pulse = backend.read(PULSE)
        self._site.set_time(now)
        return pulse

    def _restore_turns(self, since: float) -> None:
        turns = [lease for limits in self._members.limits() for lease in limits.turns.taken_since(since)]
        for start in range(0, len(turns), _LEASES_AT_ONCE):
            self._site.link.run(partial(_hold, leases=turns[start : start + _LEASES_AT_ONCE]))

    def _count_turns(self, *, of_keys: bool) -> None:
        """In case the server is lost. A PerKey has too many members to count in every round."""
        limited = {
            member.limits.turns.pool: member.limits.turns
            for dependency, member in self._members.all()
            if dependency.settings.rate_limit and (of_keys or dependency.name == dependency.group)
        }
        if limited:
            asked_at = real_time()
            for pool, count in self._site.link.run(lambda backend: backend.count(list(limited))).items():
                limited[pool].hear_count(count, asked_at)

    def _beat(self) -> None:
        site, life = self._site, milliseconds(self._site.lease)
        self._beat_at, self._members.changed = real_time(), False
        members = self._members.all()
        groups = {dependency.group for dependency, _ in members if dependency.settings.rate_limit}
        pools = {census_pool(group) for group in (None, *groups)}
        writes = [Write(Report.shelf, site.id, records.encode(report(members)), life)]
        if not pools <= self._pools:
            writes.append(Write(PULSE, NEWS, records.token(), FOREVER))  # So that the others count again.

        def renew(backend: Backend) -> None:
            slots = [limits.slots for limits in self._members.limits()]
            held = [lease for each in slots for lease in each.renewals()]
            backend.hold([*held, *(Lease(pool, site.id, life) for pool in pools)])
            for each in slots:
                each.give_back(backend)
            backend.write(*writes)

        site.link.run(renew)
        self._pools = pools

    def _is_prompt(self) -> bool:
        """A server that answers too slowly would make callers wait, again and again, to find that out."""
        began, site = real_time(), self._site
        site.link.run(partial(_hold, leases=[Lease(census_pool(None), site.id, milliseconds(site.lease))]))
        return real_time() - began < site.link.timeout / 2

    def _leave(self, backend: Backend) -> None:
        backend.hold([Lease(pool, self._site.id, 0) for pool in self._pools])
        backend.write(Write(Report.shelf, self._site.id, "", 0), records.news())


def _hold(backend: Backend, leases: list[Lease]) -> None:
    backend.hold(leases)
