"""What an operator can read and do across the fleet's dependencies and features."""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import replace

from stormsail.console.errors import InputError
from stormsail.console.wording import duration, without_passwords
from stormsail.fleet import Operator
from stormsail.fleet.records import SAMPLE_MS
from stormsail.fleet.views import ActionView, DependencyView, FeatureView

_SAMPLES_IN_A_MINUTE = 60_000 // SAMPLE_MS
_FAILING_SHARE = 0.1
_FAILING_CALLS = 3
_URGENCY = {"open": 0, "half_open": 1}


class LastMinute(NamedTuple):
    rate: float
    failed: int
    failed_share: float  # Of the calls that ran.
    rejected: int
    p99: float | None  # Of the slowest ten seconds.

    @property
    def troubled(self) -> bool:
        return self.rejected > 0 or (self.failed >= _FAILING_CALLS and self.failed_share >= _FAILING_SHARE)


def last_minute(view: DependencyView) -> LastMinute:
    samples = view.samples[-_SAMPLES_IN_A_MINUTE:]
    failed, rejected = sum(s.failed for s in samples), sum(s.rejected for s in samples)
    ran = failed + sum(s.ok + s.refused for s in samples)
    p99 = max((s.p99 for s in samples if s.p99 is not None), default=None)
    seconds = len(samples) * SAMPLE_MS / 1000
    return LastMinute((ran + rejected) / (seconds or 1), failed, failed / (ran or 1), rejected, p99)


def explain(view: DependencyView) -> str:
    """Why a breaker is not closed, and what will happen next."""
    if view.state == "closed":
        return ""
    if view.retry_after is not None:
        return f"{view.cause}; next probe in {duration(max(round(view.retry_after), 1))}"
    return f"{view.cause}; the next call is a probe" if view.state == "half_open" else view.cause or ""


class FleetDesk:
    """Each call has its own connection, so threads may share a desk."""

    def __init__(self, url: str) -> None:
        Operator(url).close()  # To refuse a malformed URL now.
        self._url = url

    def dependencies(self) -> list[DependencyView]:
        """Those that are down come first."""
        with Operator(self._url) as fleet:
            views = [replace(v, cause=v.cause and without_passwords(v.cause)) for v in fleet.dependencies()]
        return sorted(views, key=lambda view: _URGENCY.get(view.state, len(_URGENCY)))

    def dependency(self, name: str) -> DependencyView:
        views = {view.name: view for view in self.dependencies()}
        if name not in views:
            known = ", ".join(list(views)[:10]) or "none; workers join with stormsail.fleet.share(url)"
            raise InputError(f"no live worker has a dependency named {name!r}; they have {known}")
        return views[name]

    def features(self) -> list[FeatureView]:
        with Operator(self._url) as fleet:
            return sorted(fleet.features(), key=lambda view: view.available)

    def actions(self) -> list[ActionView]:
        with Operator(self._url) as fleet:
            return fleet.actions()

    def force_open(self, name: str, sender: str) -> str:
        with Operator(self._url) as fleet:
            fleet.force_open(name, sender)
        return f"Forced {name} open. Every worker rejects its calls until it is released."

    def release(self, name: str, sender: str) -> str:
        with Operator(self._url) as fleet:
            fleet.release(name, sender)
        return f"Released {name}. Its breaker is closed."

    def switch(self, feature: str, position: str, sender: str) -> str:
        if position not in ("on", "off"):
            raise InputError(f"a switch is on or off, not {position!r}")
        with Operator(self._url) as fleet:
            fleet.switch(feature, position == "on", sender)
        return f"Switched {feature} {position}." + " It follows its dependencies again." * (position == "on")
