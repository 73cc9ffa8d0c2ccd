"""Keeps what one test does to the guards from reaching the next, or a real fleet."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from stormsail.degradation import features, stale
from stormsail.guards import dependencies, registry


@contextlib.contextmanager
def local_guards() -> Iterator[None]:
    """`share` does nothing inside the block. A fleet that was joined before it is left, for good."""
    sharing = sys.modules.get("stormsail.fleet.sharing")
    if sharing is not None and sharing._current is not None:
        sharing._current.close()
        # What that fleet's operators had forced or switched is no part of the test.
        for dependency in dependencies():
            dependency.reset()
        features.reset()
    before, registry.kept_local = registry.kept_local, True
    try:
        yield
    finally:
        registry.kept_local = before


class Arrangement:
    """The settings, feature switches, outages and faults of this moment, to come back to."""

    def __init__(self) -> None:
        self._found = WeakKeyDictionary(
            {each: (each.settings, each.snapshot(), each._interceptor) for each in dependencies()}
        )
        self._switched_off = features.switched_off()

    def reset_guards(self) -> None:
        """Forget all that breakers, limits and stale answers have learnt. Outages and faults stay."""
        for dependency in dependencies():
            dependency.reset()
            if dependency in self._found:
                _, snapshot, interceptor = self._found[dependency]
                if interceptor is not None:
                    dependency.intercept(interceptor)
                if snapshot.forced:
                    dependency.force_open(snapshot.cause or "forced open")
        stale.reset()

    def restore(self) -> None:
        self.reset_guards()
        for dependency, (settings, _, _) in self._found.items():
            if dependency.settings is not settings:
                dependency.configure(**settings.options())
        if features.switched_off() != self._switched_off:
            features.reset()
            for name in self._switched_off:
                features.switch(name, False)


@contextlib.contextmanager
def fresh_guards() -> Iterator[None]:
    """Breakers, limits and stale answers start empty, and are emptied afterwards.

    Settings, feature switches, outages and faults are put back as the block found them.
    """
    arrangement = Arrangement()
    arrangement.restore()
    try:
        yield
    finally:
        arrangement.restore()
