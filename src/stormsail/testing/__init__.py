"""Make the failure paths the easy ones to test."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stormsail.testing.clock import FakeClock
    from stormsail.testing.draining import drain
    from stormsail.testing.explorer import AnomalyError, Report, Scenario, explore, explore_blocking
    from stormsail.testing.faults import Fault, failing, losing_replies, outage, slow
    from stormsail.testing.histories import ReplayError, check_replay, save_histories
    from stormsail.testing.rehearsal import rehearse
    from stormsail.testing.sandboxes import sandbox
    from stormsail.testing.skipping import SkippingClock
    from stormsail.testing.state import fresh_guards, local_guards
    from stormsail.testing.unguarded import UnguardedCallError, allow_unguarded, forbid_unguarded

__all__ = [
    "AnomalyError",
    "FakeClock",
    "Fault",
    "ReplayError",
    "Report",
    "Scenario",
    "SkippingClock",
    "UnguardedCallError",
    "allow_unguarded",
    "check_replay",
    "drain",
    "explore",
    "explore_blocking",
    "failing",
    "forbid_unguarded",
    "fresh_guards",
    "local_guards",
    "losing_replies",
    "outage",
    "rehearse",
    "sandbox",
    "save_histories",
    "slow",
]

_HOMES = {
    "clock": ("FakeClock",),
    "draining": ("drain",),
    "explorer": ("AnomalyError", "Report", "Scenario", "explore", "explore_blocking"),
    "faults": ("Fault", "failing", "losing_replies", "outage", "slow"),
    "histories": ("ReplayError", "check_replay", "save_histories"),
    "rehearsal": ("rehearse",),
    "sandboxes": ("sandbox",),
    "skipping": ("SkippingClock",),
    "state": ("fresh_guards", "local_guards"),
    "unguarded": ("UnguardedCallError", "allow_unguarded", "forbid_unguarded"),
}

if not TYPE_CHECKING:
    # pytest loads this package for every suite, and most of it needs the whole engine.
    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
