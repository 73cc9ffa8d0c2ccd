"""The fleet as an operator sees it, worked out from the records. Times are Unix seconds, by the server."""

from __future__ import annotations

from collections import Counter

import msgspec

from stormsail.fleet import samples
from stormsail.fleet.records import SAMPLE_MS, Counts, DependencyReport, FeatureReport, Switch, Verdict

_SAMPLE_SECONDS = SAMPLE_MS / 1000


class Sample(msgspec.Struct, frozen=True):
    """The ten seconds from `at`. The latencies are None if no call ran."""

    at: float
    ok: int
    refused: int
    failed: int
    rejected: int
    p50: float | None
    p99: float | None


class DependencyView(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    group: str
    state: str
    available: bool
    forced: bool
    forced_by: str | None
    cause: str | None
    since: float | None
    retry_after: float | None
    workers: int
    workers_open: int
    slots: int | None
    slots_shared: bool  # If not, each worker has `slots` of its own.
    slots_in_use: int
    timeout: float | None
    rate_limit: int | None
    rate_per: float | None
    samples: list[Sample]  # Oldest first, with no gaps.
    # Over all the samples. Rates are calls that ran, per second; peaks are of the busiest sample.
    calls: int
    rate: float
    peak_rate: float
    worker_peak_rate: float
    mean: float | None
    p99: float | None


class FeatureView(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    needs: list[str]
    essential: bool
    switched_off: bool
    switched_by: str | None
    switched_at: float | None
    blocked_by: list[str]
    available: bool
    reason: str | None


class ActionView(msgspec.Struct, frozen=True):
    at: float
    sender: str
    what: str


def dependency_view(
    name: str, now: int, verdict: Verdict | None, reports: list[DependencyReport], periods: dict[int, Counts]
) -> DependencyView:
    # Workers can differ during a deploy.
    settings = reports[0] if reports else DependencyReport(name, name)
    state, cause, since, available = _standing(now, verdict, reports)
    forced = verdict is not None and verdict.state == "forced"
    whole = samples.total(periods.values())
    calls = samples.calls(whole)
    # Workers send each period within two seconds of its end.
    last = max([(now - 2000) // SAMPLE_MS * SAMPLE_MS - SAMPLE_MS, *periods])
    beginnings = range(min(periods), last + 1, SAMPLE_MS) if periods else range(0)
    return DependencyView(
        name=name,
        group=settings.group,
        state=state,
        available=available,
        forced=forced,
        forced_by=verdict.sender if verdict and forced else None,
        cause=cause,
        since=since,
        retry_after=(verdict.until - now) / 1000 if verdict and verdict.until > now else None,
        workers=len(reports),
        workers_open=sum(report.state == "open" for report in reports),
        slots=settings.slots,
        slots_shared=settings.slots_shared,
        slots_in_use=sum(report.slots_in_use for report in reports),
        timeout=settings.timeout,
        rate_limit=settings.rate_limit[0] if settings.rate_limit else None,
        rate_per=settings.rate_limit[1] if settings.rate_limit else None,
        samples=[_sample(began, periods.get(began) or Counts()) for began in beginnings],
        calls=calls,
        rate=calls / (len(beginnings) * _SAMPLE_SECONDS) if calls else 0.0,
        peak_rate=max(map(samples.calls, periods.values()), default=0) / _SAMPLE_SECONDS,
        worker_peak_rate=whole.busiest / _SAMPLE_SECONDS,
        mean=whole.seconds / calls if calls else None,
        p99=samples.quantile(whole, 0.99),
    )


def feature_view(
    name: str, switch: Switch | None, reports: list[FeatureReport], down: set[str]
) -> FeatureView:
    needs = list(dict.fromkeys(need for report in reports for need in report.needs))
    blocked_by = [need for need in needs if need in down]
    reason = f"needs {', '.join(blocked_by)}" if blocked_by else None
    if switch and not switch.on:
        reason = f"switched off by {switch.sender}"
    return FeatureView(
        name=name,
        needs=needs,
        essential=any(report.essential for report in reports),
        switched_off=switch is not None and not switch.on,
        switched_by=switch.sender if switch else None,
        switched_at=switch.at / 1000 if switch else None,
        blocked_by=blocked_by,
        available=reason is None,
        reason=reason,
    )


def _standing(
    now: int, verdict: Verdict | None, reports: list[DependencyReport]
) -> tuple[str, str | None, float | None, bool]:
    """The state, its cause, since when, and whether calls get through."""
    if verdict is not None and (verdict.state == "forced" or verdict.until > now):
        return "open", verdict.cause, verdict.at / 1000, False
    if verdict is not None and verdict.state == "open":
        return "half_open", verdict.cause, verdict.until / 1000, True
    # Maintenance, and a breaker that only observes, show in the workers' reports alone.
    if verdict is None or now - verdict.at > 2000:
        for state, _ in Counter(report.state for report in reports).most_common(1):
            if state != "closed":
                report = next(report for report in reports if report.state == state)
                return state, report.cause, None, report.available
    return "closed", verdict.cause if verdict else None, verdict.at / 1000 if verdict else None, True


def _sample(began: int, counts: Counts) -> Sample:
    p50, p99 = samples.quantile(counts, 0.5), samples.quantile(counts, 0.99)
    return Sample(began / 1000, counts.ok, counts.refused, counts.failed, counts.rejected, p50, p99)
