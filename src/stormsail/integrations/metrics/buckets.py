"""A histogram as plain numbers, for an exporter that takes it whole."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable

from stormsail.integrations.metrics.catalog import Labels, Metric

Observe = Callable[[float], object]
Series = tuple[Metric, Labels]


class Buckets:
    def __init__(self) -> None:
        self._cells: dict[Series, list[float]] = {}

    def new_histogram(self, metric: Metric, labels: Labels) -> Observe:
        bounds = metric.buckets
        cells = self._cells.setdefault((metric, labels), [0] * (len(bounds) + 2))

        def observe(seconds: float) -> None:
            cells[bisect_left(bounds, seconds)] += 1
            cells[-1] += seconds

        return observe

    def read(self) -> dict[Series, list[float]]:
        """For each series, a count for each bucket and then the sum."""
        return {series: cells[:] for series, cells in self._cells.copy().items()}

    def clear(self) -> None:
        for cells in self._cells.values():
            cells[:] = [0] * len(cells)
