"""A dependency's recent samples as SVG paths, in a box of 100 by 100. All plots of a page share one axis."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from stormsail.fleet.records import SAMPLE_MS
from stormsail.fleet.views import DependencyView, Sample

_STEP = SAMPLE_MS / 1000
_FEWEST_COLUMNS = 12
_THINNEST = 4  # So that one failure among thousands of calls still shows.


class Window(NamedTuple):
    start: float
    columns: int

    @property
    def seconds(self) -> float:
        return self.columns * _STEP

    def x(self, sample: Sample, within: float) -> float:
        return round(100 * ((sample.at - self.start) / _STEP + within) / self.columns, 2)


class Plots(NamedTuple):
    bars: dict[str, str]
    top_rate: float
    lines: dict[str, str]
    top_latency: float


def window_of(views: Sequence[DependencyView]) -> Window:
    times = [sample.at for view in views for sample in (*view.samples[:1], *view.samples[-1:])] or [0.0]
    columns = max(round((max(times) - min(times)) / _STEP) + 1, _FEWEST_COLUMNS)
    return Window(max(times) - (columns - 1) * _STEP, columns)


def plots_of(view: DependencyView, window: Window) -> Plots:
    most = max((s.ok + s.refused + s.failed + s.rejected for s in view.samples), default=0)
    bars = {"ok": "", "rejected": "", "failed": ""}
    for sample in view.samples:
        left, right, base = window.x(sample, 0.12), window.x(sample, 0.88), 100.0
        for kind, count in zip(
            bars, (sample.ok + sample.refused, sample.rejected, sample.failed), strict=True
        ):
            if count:
                top = base - max(100 * count / most, _THINNEST)
                bars[kind] += f"M{left} {base:.1f}V{top:.1f}H{right}V{base:.1f}Z"
                base = top
    slowest = max((s.p99 or 0 for s in view.samples), default=0) * 1.1
    lines = {"under": "", "p50": "", "p99": ""}
    for measured, group in itertools.groupby(view.samples, lambda sample: sample.p99 is not None):
        if measured:  # Where no call ran, the line breaks.
            stretch = list(group)
            left, right = window.x(stretch[0], 0.12), window.x(stretch[-1], 0.88)
            for kind in ("p50", "p99"):
                heights = [round(100 - 100 * getattr(s, kind) / slowest, 1) for s in stretch]
                points = "".join(f"L{window.x(s, 0.5)} {y}" for s, y in zip(stretch, heights, strict=True))
                line = f"M{left} {heights[0]}{points}H{right}"
                lines[kind] += line
            lines["under"] += f"{line}V100H{left}Z"
    return Plots(bars, most / _STEP, lines, slowest)
