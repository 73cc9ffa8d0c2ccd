"""Make the failure paths the easy ones to test."""

from typing import TYPE_CHECKING

from stormsail.testing.clock import FakeClock

if TYPE_CHECKING:
    from stormsail.testing.explorer import AnomalyError, Report, Scenario, explore, explore_blocking

__all__ = ["AnomalyError", "FakeClock", "Report", "Scenario", "explore", "explore_blocking"]


def __getattr__(name: str) -> object:
    # The explorer loads the whole engine, which a test of guards does not need.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from stormsail.testing import explorer

    return getattr(explorer, name)
