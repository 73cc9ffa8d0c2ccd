"""Reads for operators. They change nothing, and stay quick however many runs have completed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import msgspec

from stormsail.store.database import Connection
from stormsail.store.records import FINISHED, Phase, Status

STATUSES: tuple[Status, ...] = get_args(Status)
UNFINISHED = tuple(status for status in STATUSES if status not in FINISHED)

_END = 2**62
_FEW = 5000
_SHOWN_IN_LINE = 20


class RunFilter(msgspec.Struct, frozen=True):
    statuses: tuple[Status, ...] = STATUSES
    saga: str = ""
    text: str = ""  # Part of the id, or of why the run is stuck.
    since: int = 0


class Cursor(NamedTuple):
    """A place in the order of listing: stuck runs, then the others, each newest first."""

    among_stuck: bool = True
    before: int = _END


class ListedRun(msgspec.Struct, gc=False):
    number: int
    id: str
    saga: str
    status: Status
    phase: Phase
    cancelled: bool
    created_at: int
    updated_at: int
    problem: str | None
    waits: str | None
    answer: str | None


class Claim(msgspec.Struct):
    run: str
    saga: str
    status: Status
    shared: bool


class LockLine(msgspec.Struct):
    """The lists have the first few, and the counts have all."""

    key: str
    holders: list[Claim] = []
    waiters: list[Claim] = []
    holder_count: int = 0
    waiter_count: int = 0


def _containing(text: str) -> str:
    return "%" + re.sub("[!%_]", r"!\g<0>", text) + "%"


def find_runs(
    db: Connection, wanted: RunFilter, limit: int, after: Cursor | None = None, reach: int | None = None
) -> tuple[list[ListedRun], Cursor | None]:
    """A page, and where the next begins. A search of completed runs pauses after `reach` of them."""
    among_stuck, before = after or Cursor()
    terms = {"saga": wanted.saga, "since": wanted.since, "text": wanted.text and _containing(wanted.text)}

    def numbers(query: str, **parameters: Any) -> list[int]:
        return [number for (number,) in db.run(query, limit=limit + 1, **terms, **parameters)]

    stuck: list[int] = []
    if among_stuck:
        if "stuck" in wanted.statuses:
            stuck = numbers("list_resting", status="stuck", before=before)
        if len(stuck) > limit:
            return _listed(db, stuck[:limit]), Cursor(True, stuck[limit] + 1)
        before = _END
    statuses: list[Status] = [status for status in wanted.statuses if status != "stuck"]
    floor = 0

    def through_partial_indexes(statuses: list[Status]) -> list[int]:
        owned = numbers("list_owned", statuses=statuses, before=before) if statuses else []
        return owned + [
            n for status in statuses for n in numbers("list_resting", status=status, before=before)
        ]

    # A walk from the newest run soon fills a page, unless few runs match. An index can tell when that is.
    if "completed" not in statuses:
        others = through_partial_indexes(statuses)
    elif wanted.since and db.run("count_finished_since", since=wanted.since, limit=_FEW)[0][0] < _FEW:
        others = through_partial_indexes([status for status in statuses if status not in FINISHED])
        others += numbers("list_finished_since", statuses=statuses, before=before)
    elif wanted.text and len(ids := db.run("ids_like", text=terms["text"], limit=_FEW)) < _FEW:
        others = numbers("list_by_ids", ids=[id for (id,) in ids], statuses=statuses, before=before)
    else:
        if reach is not None:
            floor = max(0, min(before, db.run("newest_number")[0][0] + 1) - reach)
        others = numbers("list_any", statuses=statuses, before=before, floor=floor)
    others.sort(reverse=True)
    room = limit - len(stuck)
    rest = others[room] + 1 if len(others) > room else floor
    return _listed(db, stuck) + _listed(db, others[:room]), Cursor(False, rest) if rest > 1 else None


def _listed(db: Connection, numbers: list[int]) -> list[ListedRun]:
    return [ListedRun(*row) for row in db.run("listed_runs", numbers=numbers)] if numbers else []


def count_unfinished(db: Connection) -> dict[Status, int]:
    counts = Counter(dict(db.run("count_owned")))
    return {status: counts[status] + db.run("count_resting", status=status)[0][0] for status in UNFINISHED}


def count_finished(db: Connection, before: int) -> int:
    count: int = db.run("count_finished", before=before)[0][0]
    return count


def backlog(db: Connection, now: int) -> tuple[int, float]:
    """How many runs are due and have no worker, and for how many seconds the oldest has been."""
    [(count, oldest)] = db.run("count_due", now=now)
    return count, 0.0 if oldest is None else (now - oldest) / 1000


def live_workers(db: Connection) -> int:
    count: int = db.run("count_live_workers", now=db.run("now")[0][0])[0][0]
    return count


def count_behind_stuck(db: Connection) -> int:
    """How many runs wait for a key that a stuck run holds."""
    count: int = db.run("count_behind_stuck")[0][0]
    return count


def find_locks(db: Connection, text: str, limit: int) -> list[LockLine]:
    """Keys that contain the text, those with the longest lines first."""
    rows = [
        row
        for query in ("awaited_keys", "held_keys")
        for row in db.run(query, text=_containing(text), limit=limit)
    ]
    return _lines(db, list(dict.fromkeys(key for (key,) in rows))[:limit])


def locks_of(db: Connection, run_id: str, limit: int) -> list[LockLine]:
    """The keys that a run holds or waits for."""
    return _lines(db, [key for (key,) in db.run("keys_of_run", run=run_id, limit=limit)])


def _lines(db: Connection, keys: Sequence[str]) -> list[LockLine]:
    lines = {key: LockLine(key) for key in keys}
    rows = db.run("lock_lines", keys=list(keys), limit=_SHOWN_IN_LINE) if keys else []
    for key, waiting, total, run, saga, status, shared in rows:
        line, claim = lines[key], Claim(run, saga, status, bool(shared))
        if waiting:
            line.waiters.append(claim)
            line.waiter_count = total
        else:
            line.holders.append(claim)
            line.holder_count = total
    return list(lines.values())
