"""Applies the writes of many runs in one transaction, with a fixed number of statements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stormsail.store.changes import NewRun, Reply, State, Write
from stormsail.store.database import Connection
from stormsail.store.locks import Locks


def run_row(new: NewRun, state: State | None = None, worker: str | None = None) -> tuple[Any, ...]:
    """A row for the query `insert_runs`. With no state, the run is left for any worker to claim."""
    state = state or State("pending", new.phase, owned=False, wake_at=new.created_at)
    return (
        new.id,
        new.saga,
        new.token,
        state.status,
        state.phase,
        worker if state.owned else None,
        state.wake_at,
        new.deadline,
        new.created_at,
        state.problem,
        state.waits,
        state.answer,
        new.arguments,
    )


def apply_writes(db: Connection, worker: str, writes: Sequence[Write]) -> list[Reply]:
    fences = {row[0]: row for row in db.run("fence_runs", ids=[write.id for write in writes])}
    locks = Locks(db, writes[0].at, [key for write in writes for key in write.takes])
    replies = []
    accepted = []
    for write in writes:
        reply = _judge(write, fences.get(write.id), worker)
        if reply.verdict == "written" and write.takes and not locks.take(write.id, write.takes):
            reply.verdict = "contended"
        if reply.verdict == "written":
            accepted.append((write, reply))
            if write.create is not None:
                fences[write.id] = (write.id, worker, 0, False, 0)
        replies.append(reply)
    locks.flush()
    _store(db, worker, [write for write, _ in accepted])
    # Last, so that a grant finds its run as this transaction leaves it, and wakes it if it is unloaded.
    if finished := [write.id for write, _ in accepted if write.unlock]:
        locks.free(finished)
    for write, reply in accepted:
        if write.withdraw:
            locks.withdraw(write.id)
        if write.ask is not None:
            reply.lock = locks.ask(write.id, write.ask)
    for write, reply in accepted:
        reply.stirred = locks.handed_over or bool(write.spawns)
    return replies


def _judge(write: Write, fence: Sequence[Any] | None, worker: str) -> Reply:
    if write.create is not None:
        return Reply("written" if fence is None else "exists")
    if fence is None or fence[1] != worker or fence[2] != write.epoch:
        return Reply("fenced")
    cancelled, mail = fence[3], fence[4]
    if (cancelled and not write.knows_cancel) or write.newest_mail not in (None, mail):
        return Reply("stale")
    return Reply("written", mail)


def _store(db: Connection, worker: str, writes: list[Write]) -> None:
    created, entries, updated = [], [], []
    for write in writes:
        state = write.state
        if write.create is not None:
            created.append(run_row(write.create, state, worker))
        elif state is not None:
            updated.append(
                (
                    write.id,
                    state.status,
                    state.phase,
                    worker if state.owned else None,
                    state.wake_at,
                    write.at,
                    state.problem,
                    state.waits,
                    state.answer,
                )
            )
        if write.entry is not None:
            entries.append((write.id, write.position, write.entry))
        if write.spawns:
            created += map(run_row, write.spawns)
        for name, value in write.published.items():
            db.run("publish", id=write.id, name=name, value=value)
    for query, rows in (("insert_runs", created), ("insert_entries", entries), ("update_runs", updated)):
        if rows:
            db.run(query, rows=rows)
