"""Stormsail's metrics in prometheus_client, in one process or across many."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from stormsail.integrations.metrics.buckets import Buckets, Series
from stormsail.integrations.metrics.catalog import METRICS, Metric
from stormsail.integrations.metrics.recorder import Recorder
from stormsail.integrations.metrics.switch import Instrumentation, Switch

try:
    import prometheus_client
    from prometheus_client import multiprocess, values
except ImportError as error:
    raise ImportError(
        "Prometheus metrics need prometheus-client; install Stormsail with its prometheus extra"
    ) from error

__all__ = ["alert_rules", "exposition", "instrument", "name_of"]


def name_of(metric: Metric) -> str:
    return f"stormsail_{metric.name}{'_seconds' * metric.seconds}{'_total' * (metric.kind == 'counter')}"


def _shared_folder() -> str | None:
    """prometheus_client chooses its mode once, when it is imported."""
    return os.environ.get("PROMETHEUS_MULTIPROC_DIR") if values.ValueClass._multiprocess else None


def _family(metric: Metric) -> Any:
    common = (name_of(metric), metric.description, metric.labels)
    if metric.kind == "counter":
        return prometheus_client.Counter(*common, registry=None)
    if metric.kind == "histogram":
        return prometheus_client.Histogram(*common, buckets=metric.buckets, registry=None)
    return prometheus_client.Gauge(*common, multiprocess_mode="livemax", registry=None)


class _Mirror:
    """Copies the recorder's numbers into prometheus_client: at each scrape, and into files each second."""

    def __init__(self) -> None:
        self._buckets = Buckets()
        self.recorder = Recorder(self._buckets.new_histogram, self.copy if _shared_folder() else None)
        self._families = functools.cache(_family)
        self._copied: dict[tuple[Series, int], float] = {}
        self._gauges: set[Series] = set()
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            # A child must not inherit prometheus_client's lock from a copy that was under way.
            os.register_at_fork(
                before=lambda: self._lock.acquire(),
                after_in_parent=lambda: self._lock.release(),
                after_in_child=self._after_fork,
            )

    def _after_fork(self) -> None:
        self._copied.clear()
        self._buckets.clear()
        self._lock = threading.RLock()

    def _child(self, series: Series) -> Any:
        metric, labels = series
        return self._families(metric).labels(*labels) if labels else self._families(metric)

    def _bring_up(self, target: Any, key: tuple[Series, int], value: float) -> None:
        if (growth := value - self._copied.get(key, 0)) > 0:
            target.inc(growth)
            self._copied[key] = value

    def copy(self) -> None:
        gauges = self.recorder.gauges()  # It may run listeners, so not under the lock.
        with self._lock:
            for series, total in self.recorder.totals().items():
                self._bring_up(self._child(series), (series, 0), total)
            for series, cells in self._buckets.read().items():
                # prometheus_client has no public way to add many observations at once.
                child = self._child(series)
                for index, (target, value) in enumerate(
                    zip([*child._buckets, child._sum], cells, strict=True)
                ):
                    self._bring_up(target, (series, index), value)
            self._gauges.update(gauges)
            for series in self._gauges:
                self._child(series).set(gauges.get(series, 0))
        if folder := _shared_folder():
            _forget_dead_workers(folder)

    def collect(self) -> Iterable[prometheus_client.Metric]:
        self.copy()
        used = {
            metric for metric, _ in (*self.recorder.totals(), *self._buckets.read(), *self._gauges.copy())
        }
        return [family for metric in METRICS if metric in used for family in self._families(metric).collect()]

    def describe(self) -> Iterable[prometheus_client.Metric]:
        return []


def _forget_dead_workers(folder: str) -> None:
    """Else a breaker that was open in a worker when it died would read open for ever."""
    if os.name != "posix":  # On Windows, signal 0 is not a question.
        return
    for file in Path(folder).glob("gauge_livemax_*.db"):
        try:
            os.kill(int(file.stem.rpartition("_")[2]), 0)
        except ProcessLookupError:
            file.unlink(missing_ok=True)
        except (PermissionError, ValueError):
            continue


_mirror = functools.cache(_Mirror)
_switch = Switch()


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    mirror = _mirror()
    with contextlib.ExitStack() as stack:
        if _shared_folder():
            atexit.register(mirror.copy)
            stack.callback(atexit.unregister, mirror.copy)
            stack.callback(mirror.copy)
        else:
            prometheus_client.REGISTRY.register(mirror)
            stack.callback(prometheus_client.REGISTRY.unregister, mirror)
        stack.enter_context(mirror.recorder.recording())
        yield


def instrument() -> Instrumentation:
    """Measure every dependency, feature and engine of this process, and of any that it forks."""
    return _switch.turn_on(_exporting)


def exposition() -> tuple[bytes, str]:
    """The body and the content type for /metrics, with the application's own metrics too."""
    registry = prometheus_client.REGISTRY
    if _shared_folder():
        if _switch.is_on:
            _mirror().copy()
        registry = prometheus_client.CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return prometheus_client.generate_latest(registry), "text/plain; version=0.0.4; charset=utf-8"


def alert_rules() -> str:
    """A Prometheus rule file."""
    return (resources.files("stormsail.integrations.metrics") / "alerts.yml").read_text("utf-8")
