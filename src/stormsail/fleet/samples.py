"""Counts of calls, which add up across workers and over time. Latencies are kept in bands 9% wide."""

from __future__ import annotations

import math
from collections.abc import Iterable

from stormsail.fleet import records
from stormsail.fleet.backend import Backend
from stormsail.fleet.records import MAX_NAMES, Counts, Period
from stormsail.outcome import Outcome

_BANDS_PER_DOUBLING = 8
_SHORTEST = 1e-5
_OK, _REFUSED = Outcome.OK, Outcome.REFUSED


class Tally:
    """A dependency's meter. It takes no lock, so a call that ends during `drain` may go uncounted."""

    def __init__(self, name: str, group: str) -> None:
        self.name = name
        self.group = group
        self._counts = Counts()

    def call(self, outcome: Outcome, seconds: float, /) -> None:
        counts = self._counts
        if outcome is _OK:
            counts.ok += 1
        elif outcome is _REFUSED:
            counts.refused += 1
        else:
            counts.failed += 1
        counts.seconds += seconds
        band = math.ceil(math.log2(seconds / _SHORTEST) * _BANDS_PER_DOUBLING) if seconds > _SHORTEST else 0
        latencies = counts.latencies
        latencies[band] = latencies.get(band, 0) + 1

    def rejection(self, reason: str, /) -> None:
        self._counts.rejected += 1

    def drain(self) -> Counts | None:
        counts = self._counts
        if not (counts.latencies or counts.rejected):
            return None
        self._counts = Counts()
        counts.busiest = calls(counts)
        return counts


def calls(counts: Counts) -> int:
    """Those that ran."""
    return counts.ok + counts.refused + counts.failed


def total(parts: Iterable[Counts]) -> Counts:
    whole = Counts()
    for part in parts:
        whole.ok += part.ok
        whole.refused += part.refused
        whole.failed += part.failed
        whole.rejected += part.rejected
        whole.seconds += part.seconds
        whole.busiest = max(whole.busiest, part.busiest)
        for band, count in part.latencies.copy().items():
            whole.latencies[band] = whole.latencies.get(band, 0) + count
    return whole


def quantile(counts: Counts, share: float) -> float | None:
    """The top of the band, so never too low."""
    left = sum(counts.latencies.values()) * share
    for band, count in sorted(counts.latencies.items()):
        left -= count
        if left <= 0:
            return float(_SHORTEST * 2 ** (band / _BANDS_PER_DOUBLING))
    return None


def add(backend: Backend, began: int, new: dict[str, Counts]) -> None:
    """Add one worker's counts to the fleet's. Past MAX_NAMES, the last names are left out."""

    def merged(old: Period | None, now: int) -> Period:
        counts = dict(old.counts) if old else {}
        for name, part in new.items():
            if name in counts or len(counts) < MAX_NAMES:
                counts[name] = total([counts.get(name, Counts()), part])
        return Period(counts)

    records.change(backend, Period, str(began), merged)
