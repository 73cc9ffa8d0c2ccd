"""Hands OpenTelemetry's SDK the recorder's totals, so that a call need not go through the SDK."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from stormsail import threads
from stormsail.integrations.metrics.buckets import Buckets, Series
from stormsail.integrations.metrics.catalog import SCOPE, Metric
from stormsail.integrations.metrics.recorder import Recorder
from stormsail.integrations.metrics.switch import Switch

_CUMULATIVE = export.AggregationTemporality.CUMULATIVE


class Producer(export.MetricProducer):
    def __init__(self) -> None:
        self._buckets = Buckets()
        self.recorder = Recorder(self._buckets.new_histogram)
        self.switch = Switch()
        self._restart()
        threads.after_fork(self, Producer._restart)

    def _restart(self) -> None:
        self._buckets.clear()
        self._since = time.time_ns()  # The SDK's clock, never a test's.

    def produce(self, timeout_millis: float = 10_000) -> list[export.ScopeMetrics]:
        values: Mapping[Series, Any] = (
            self.recorder.totals()
            | self._buckets.read()
            | (self.recorder.gauges() if self.switch.is_on else {})
        )
        now = time.time_ns()
        points: dict[Metric, list[Any]] = defaultdict(list)
        for (metric, labels), value in values.items():
            points[metric].append(_point(metric, value, metric.attributes(labels), self._since, now))
        metrics = [
            export.Metric(metric.dotted_name, metric.description, metric.unit, _data(metric, found))
            for metric, found in points.items()
        ]
        return [export.ScopeMetrics(InstrumentationScope(SCOPE), metrics, "")] if metrics else []


def _point(metric: Metric, value: Any, attributes: dict[str, str], since: int, now: int) -> object:
    if metric.kind != "histogram":
        return export.NumberDataPoint(attributes, since, now, value)
    *counts, total = value
    unknown: Any = None  # The least and the greatest, which the protocol leaves optional.
    return export.HistogramDataPoint(
        attributes, since, now, sum(counts), total, counts, metric.buckets, unknown, unknown
    )


def _data(metric: Metric, points: list[Any]) -> export.Sum | export.Gauge | export.Histogram:
    if metric.kind == "counter":
        return export.Sum(points, _CUMULATIVE, is_monotonic=True)
    return export.Gauge(points) if metric.kind == "gauge" else export.Histogram(points, _CUMULATIVE)
