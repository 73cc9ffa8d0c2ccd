"""Keeps what one test does to the guards from reaching the next."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from stormsail.degradation import features, stale
from stormsail.guards import dependencies


@contextlib.contextmanager
def fresh_guards() -> Iterator[None]:
    """Breakers, limits and stale answers start empty, and are emptied afterwards.

    Settings, feature switches, outages and faults are put back as the block found them.
    """
    found = WeakKeyDictionary(
        {each: (each.settings, each.snapshot(), each._interceptor) for each in dependencies()}
    )
    switched_off = features.switched_off()

    def restore() -> None:
        for dependency in dependencies():
            dependency.reset()
            if dependency in found:
                settings, snapshot, interceptor = found[dependency]
                if dependency.settings is not settings:
                    dependency.configure(**settings.options())
                if interceptor is not None:
                    dependency.intercept(interceptor)
                if snapshot.forced:
                    dependency.force_open(snapshot.cause or "forced open")
        stale.reset()
        if features.switched_off() != switched_off:
            features.reset()
            for name in switched_off:
                features.switch(name, False)

    restore()
    try:
        yield
    finally:
        restore()
