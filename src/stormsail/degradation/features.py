"""Parts of a service that can be left out, and the operator's switches for them.

A switch belongs to a name, so it also holds for a feature that is created later.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from stormsail import validate
from stormsail.degradation.report import note_off
from stormsail.errors import RejectedError, SettingError
from stormsail.events import Channel
from stormsail.guards import Dependency
from stormsail.guards.registry import Living


class FeatureUnavailableError(RejectedError):
    """`Feature.check` found the feature unavailable. `dependency` is the feature's name."""


class Switched(NamedTuple):
    """`source` is "operator", or "shared" for a switch that came from another process."""

    feature: str
    on: bool
    source: str


class FeatureSnapshot(NamedTuple):
    name: str
    available: bool
    switched_off: bool
    essential: bool
    needs: tuple[str, ...]
    blocked_by: tuple[str, ...]


created: Channel[Feature] = Channel()
switches: Channel[Switched] = Channel()
# Each time that the application asks for a feature and must do without.
found_unavailable: Channel[Feature] = Channel()

_features: Living[Feature] = Living()
_off: set[str] = set()


class Feature:
    """Unavailable while one of `needs` is open, or while an operator has switched it off.

    It is available again once the cool-down has passed, so the call that it hides becomes the breaker's
    probe. Without an `essential` feature the service counts as down, not as degraded.
    """

    def __init__(self, name: str, *, needs: Iterable[Dependency] = (), essential: bool = False) -> None:
        self.name = validate.name("a feature's name", name)
        self.needs = tuple(needs) if isinstance(needs, Iterable) else ()
        if not isinstance(needs, Iterable) or not all(isinstance(need, Dependency) for need in self.needs):
            raise SettingError(f"needs must be a list of Dependency objects, not {needs!r}")
        if not isinstance(essential, bool):
            raise SettingError(f"essential must be True or False, not {essential!r}")
        self.essential = essential
        _features.add(self)
        created.emit(self)

    def __repr__(self) -> str:
        return f"Feature({self.name!r})"

    @property
    def available(self) -> bool:
        """A false answer goes into the request's report. To look without that, use `snapshot`."""
        if self.name not in _off and all(need.available for need in self.needs):
            return True
        note_off(self.name)
        found_unavailable.emit(self)
        return False

    def __bool__(self) -> bool:
        return self.available

    def check(self) -> None:
        """Raise FeatureUnavailableError unless it is available. The web middleware makes that a 503."""
        if not self.available:
            needs = [need.snapshot() for need in self.needs]
            waits = [need.retry_after for need in needs if not need.available]
            known = [wait for wait in waits if wait is not None]
            ends_by_itself = self.name not in _off and known == waits
            raise FeatureUnavailableError(self.name, max(known, default=0.0) if ends_by_itself else None)

    def switch_off(self) -> None:
        switch(self.name, False)

    def switch_on(self) -> None:
        """Undo `switch_off`. The feature still needs its dependencies."""
        switch(self.name, True)

    def snapshot(self) -> FeatureSnapshot:
        blocked_by = tuple(need.name for need in self.needs if not need.available)
        off = self.name in _off
        needs = tuple(need.name for need in self.needs)
        return FeatureSnapshot(self.name, not (off or blocked_by), off, self.essential, needs, blocked_by)


def living(name: str | None = None) -> list[Feature]:
    """All live features, or those with this name, oldest first. Nothing here keeps one alive."""
    return [feature for feature in _features.all() if name is None or feature.name == name]


def switch(name: str, on: bool, *, source: str = "operator") -> None:
    """Set the switch of every feature with this name, present or future. Only a change is announced."""
    validate.name("a feature's name", name)
    if not isinstance(on, bool):
        raise SettingError(f"on must be True or False, not {on!r}")
    if on != (name in _off):
        return
    (_off.discard if on else _off.add)(name)
    import logging

    logging.getLogger("stormsail.degradation").log(
        logging.INFO if on else logging.WARNING, "%s: switched %s (%s)", name, "on" if on else "off", source
    )
    switches.emit(Switched(name, on, source))


def switched_off() -> frozenset[str]:
    return frozenset(_off)


def reset() -> None:
    """For tests: put every switch back on, silently."""
    _off.clear()
