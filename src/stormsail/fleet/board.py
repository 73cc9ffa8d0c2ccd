"""This process's copy of the fleet's verdicts and switches. It puts back those that the server has lost."""

from __future__ import annotations

from functools import partial
from typing import TypeVar

from stormsail.degradation import features
from stormsail.fleet import orders, records
from stormsail.fleet.backend import Backend
from stormsail.fleet.records import Switch, Verdict
from stormsail.fleet.site import Site
from stormsail.fleet.verdicts import worth_restoring

R = TypeVar("R", Verdict, Switch)


class Board:
    def __init__(self, site: Site) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self._site = site
        self._switches: dict[str, Switch] = {}
        self._unsent = dict.fromkeys(features.switched_off(), False)

    def hear_switch(self, switched: features.Switched) -> None:
        if switched.source != "shared":
            self._unsent[switched.feature] = switched.on
            self._site.wake.set()

    def publish_switches(self) -> None:
        for name in list(self._unsent):
            on = self._unsent.pop(name)
            try:
                self._site.link.run(partial(orders.switch, name=name, on=on, sender=self._site.sender))
            except Exception:
                self._unsent.setdefault(name, on)
                raise

    def refresh(self) -> None:
        now, link = self._site.now(), self._site.link
        kept = {name: verdict for name, verdict in self.verdicts.items() if worth_restoring(verdict, now)}
        self.verdicts = link.run(lambda backend: _reconciled(backend, Verdict, kept))
        old = self._switches
        self._switches = link.run(lambda backend: _reconciled(backend, Switch, old))
        for name, switch in self._switches.items():
            if switch != old.get(name) and name not in self._unsent:
                features.switch(name, switch.on, source="shared")


def _reconciled(backend: Backend, kind: type[R], known: dict[str, R]) -> dict[str, R]:
    found = records.read(backend, kind).records
    for name, mine in known.items():
        if _newer(found.get(name), 0, mine):
            found[name] = records.change(backend, kind, name, partial(_newer, mine=mine))[1] or mine
    return found


def _newer(theirs: R | None, now: int, mine: R) -> R | None:
    return mine if theirs is None or theirs.at < mine.at else None
