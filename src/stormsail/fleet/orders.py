"""An operator's orders, whether given from outside or by a call in one worker."""

from __future__ import annotations

from stormsail.fleet import records
from stormsail.fleet.backend import Backend
from stormsail.fleet.records import Switch, Verdict, after


def force(backend: Backend, name: str, forced: bool, sender: str, cause: str) -> tuple[int, Verdict | None]:
    def ordered(old: Verdict | None, now: int) -> Verdict:
        return Verdict("forced" if forced else "closed", cause, after(old, now), sender=sender, kept=True)

    result = records.change(backend, Verdict, name, ordered)
    records.note_action(backend, sender, f"forced {name} open" if forced else f"released {name}")
    return result


def switch(backend: Backend, name: str, on: bool, sender: str) -> tuple[int, Switch | None]:
    result = records.change(backend, Switch, name, lambda old, now: Switch(on, after(old, now), sender))
    records.note_action(backend, sender, f"switched {name} {'on' if on else 'off'}")
    return result
