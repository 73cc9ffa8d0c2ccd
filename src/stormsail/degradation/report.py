"""What was stale, deferred or switched off while one request was served."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from stormsail.errors import UsageError


class Report:
    """False while nothing has degraded. The request's tasks and threads all write to the same one."""

    __slots__ = ("_deferred", "_off", "_outer", "_stale")

    def __init__(self) -> None:
        self._stale: dict[str, float] = {}
        self._deferred: dict[str, None] = {}
        self._off: dict[str, None] = {}
        self._outer = active.get()

    @property
    def stale(self) -> dict[str, float]:
        """By name, the age in seconds of the oldest stale answer."""
        return self._stale.copy()

    @property
    def deferred(self) -> list[str]:
        """The tasks that were stored while their dependency was open."""
        return list(self._deferred)

    @property
    def off(self) -> list[str]:
        """The features that were asked for and were unavailable."""
        return list(self._off)

    def __bool__(self) -> bool:
        return bool(self._stale or self._deferred or self._off)

    def __repr__(self) -> str:
        return f"Report(stale={self.stale}, deferred={self.deferred}, off={self.off})"

    def as_dict(self) -> dict[str, Any]:
        """For a JSON body."""
        ages = {name: round(age, 3) for name, age in self.stale.items()}
        return {"stale": ages, "deferred": self.deferred, "off": self.off}


active: ContextVar[Report | None] = ContextVar("stormsail.report", default=None)


@contextmanager
def reporting() -> Iterator[Report]:
    """Collect what degrades inside the block. An enclosing report hears of it too."""
    report = Report()
    token = active.set(report)
    try:
        yield report
    finally:
        active.reset(token)


def current_report() -> Report:
    """The report of the request being served, or of the innermost `reporting()` block."""
    report = active.get()
    if report is None:
        raise UsageError(
            "current_report() works only under Stormsail's web middleware or inside `with reporting():`"
        )
    return report


def note_stale(name: str, age: float) -> None:
    for report in _open_reports():
        report._stale[name] = max(age, report._stale.get(name, 0.0))


def note_deferred(name: str) -> None:
    """Record that this work was put off until later. Outside a request it does nothing."""
    for report in _open_reports():
        report._deferred[name] = None


def note_off(name: str) -> None:
    for report in _open_reports():
        report._off[name] = None


def _open_reports() -> Iterator[Report]:
    report = active.get()
    while report is not None:
        yield report
        report = report._outer
