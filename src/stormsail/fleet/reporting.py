"""What a worker tells the operator: what it has, and how its calls went."""

from __future__ import annotations

import threading
from collections import deque
from functools import partial
from weakref import WeakValueDictionary

from stormsail.degradation import features
from stormsail.fleet import samples
from stormsail.fleet.link import real_time
from stormsail.fleet.members import Member
from stormsail.fleet.records import (
    HISTORY_MS,
    MAX_NAMES,
    SAMPLE_MS,
    Counts,
    DependencyReport,
    FeatureReport,
    Report,
)
from stormsail.fleet.samples import Tally
from stormsail.fleet.site import Site
from stormsail.guards import Dependency


def report(members: list[tuple[Dependency, Member]]) -> Report:
    # Past the limit, a PerKey's healthy members are the first to be left out.
    ranked = sorted((dependency for dependency, _ in members), key=lambda d: (d.name != d.group, d.available))
    slots_shared = all(member.shares_bulkhead for _, member in members)
    by_name = {dependency.name: _describe(dependency, slots_shared) for dependency in ranked[:MAX_NAMES]}
    return Report(
        list(by_name.values()),
        [
            FeatureReport(feature.name, tuple(need.name for need in feature.needs), feature.essential)
            for feature in features.living()[:MAX_NAMES]
        ],
    )


def _describe(dependency: Dependency, slots_shared: bool) -> DependencyReport:
    now, rate_limit = dependency.snapshot(), dependency.settings.rate_limit
    return DependencyReport(
        name=now.name,
        group=now.group,
        state=now.state.value,
        available=now.available,
        cause=now.cause,
        slots=now.slots,
        slots_shared=slots_shared,
        slots_in_use=now.slots_in_use,
        timeout=dependency.settings.timeout,
        rate_limit=(rate_limit.limit, rate_limit.per) if rate_limit else None,
    )


class Sampler:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._tallies: WeakValueDictionary[str, Tally] = WeakValueDictionary()
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._drain()  # Those calls are the parent's to report.
        self._began = self._site.now() // SAMPLE_MS * SAMPLE_MS
        self._unsent: deque[tuple[int, dict[str, Counts]]] = deque(maxlen=HISTORY_MS // SAMPLE_MS)
        self._send_at = 0.0

    def meter_for(self, dependency: Dependency) -> Tally:
        with self._lock:
            return self._tallies.setdefault(dependency.name, Tally(dependency.name, dependency.group))

    def cut(self, *, last: bool) -> None:
        """End the sample if its time is up."""
        began = self._site.now() // SAMPLE_MS * SAMPLE_MS
        self._began = self._began or began
        if began and (began != self._began or last):
            if last or not self._unsent:
                # Each worker has its own moment in the next second, since they all add to one record.
                self._send_at = 0.0 if last else real_time() + int(self._site.id[:2], 16) / 256
            if counts := self._drain():
                self._unsent.append((self._began, counts))
            self._began = began

    def send(self) -> None:
        while self._unsent and real_time() >= self._send_at:
            began, counts = self._unsent.popleft()  # Better lost than counted twice.
            self._site.link.run(partial(samples.add, began=began, new=counts))

    def _drain(self) -> dict[str, Counts]:
        with self._lock:
            tallies = sorted(self._tallies.values(), key=lambda tally: tally.name != tally.group)
        counted = [(tally.name, counts) for tally in tallies if (counts := tally.drain())]
        return dict(counted[:MAX_NAMES])
