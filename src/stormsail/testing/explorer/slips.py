"""Notices a run that a slip in the code always undoes. It leaves no trace, so its races would be missed."""

from __future__ import annotations

from stormsail.errors import UsageError
from stormsail.testing.explorer.moves import Ending
from stormsail.values.failures import Failure

# Nobody raises these to have a run undone.
_SLIPS = {
    *("AssertionError", "AttributeError", "NameError", "TypeError", "UnboundLocalError"),
    *("ImportError", "ModuleNotFoundError", "SettingError", "UnstorableError", "UsageError"),
}


class Slips:
    def __init__(self) -> None:
        self._completed: set[str] = set()
        self._found: dict[str, Failure] = {}

    def note(self, ending: Ending) -> None:
        self._completed.update(ending.completed)
        for name, run in ending.runs.items():
            if run.failure is not None and run.failure.name in _SLIPS:
                self._found.setdefault(name, run.failure)

    def check(self) -> None:
        for name, failure in self._found.items():
            if name not in self._completed:
                where = f" (at {failure.where})" if failure.where else ""
                raise UsageError(
                    f"{name} completed in no schedule, so the search shows nothing; mend the code or the "
                    f"scenario. It was undone by {failure}{where}"
                )
