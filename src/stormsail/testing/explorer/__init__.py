"""Finds races and unsafe steps by running sagas on the real engine, in every order that matters.

A `trial` runs one schedule: its `strands` stop wherever another could come between, and a chooser says who
goes next. `search` lists the schedules, `judge` compares each with the serial orders, and `shrink`, `table`
and `advice` turn a bad one into a finding.
"""

from stormsail.testing.explorer.api import explore, explore_blocking
from stormsail.testing.explorer.report import AnomalyError, Report
from stormsail.testing.explorer.scenario import Scenario

__all__ = ["AnomalyError", "Report", "Scenario", "explore", "explore_blocking"]
