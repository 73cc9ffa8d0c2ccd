"""Whether this process is well, degraded or down. Asking calls no dependency."""

from __future__ import annotations

from typing import Literal, NamedTuple

from stormsail.degradation import features
from stormsail.events import State
from stormsail.guards import dependencies


class Health(NamedTuple):
    status: Literal["ok", "degraded", "down"]
    degraded_features: list[str]
    # Those that are not closed, by group: the keys of a PerKey may be tenants or internal hosts.
    dependencies: dict[str, State]


def health() -> Health:
    """Down while an essential feature is unavailable; degraded while any is, or a breaker is not closed."""
    lost = [seen for feature in features.living() if not (seen := feature.snapshot()).available]
    troubled: dict[str, State] = {}
    for dependency in dependencies():
        seen_now = dependency.snapshot()
        breaker = dependency.settings.breaker
        only_observed = seen_now.available and breaker is not None and breaker.observe_only
        if seen_now.state is State.CLOSED or only_observed:
            continue
        if troubled.get(seen_now.group) is not State.OPEN:
            troubled[seen_now.group] = seen_now.state
    names = sorted({feature.name for feature in lost})
    if any(feature.essential for feature in lost):
        return Health("down", names, troubled)
    return Health("degraded" if lost or troubled else "ok", names, troubled)
