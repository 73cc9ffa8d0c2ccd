"""Deletes finished runs, a few at a time, so that new runs never wait long for the store."""

from __future__ import annotations

from stormsail.store.database import Connection

BATCH = 250  # A limit that keeps each transaction to a few milliseconds.


def prune_some(db: Connection, before_ms: int, limit: int = BATCH) -> int:
    """Delete runs that finished before `before_ms`, oldest first. Fewer than `limit` means no more."""
    deleted = db.run("delete_finished", before=before_ms, limit=limit)
    delete_remains(db, deleted)
    return len(deleted)


def delete_remains(db: Connection, rows: list[tuple[int, str]]) -> None:
    """What other tables hold for the runs with these numbers and ids."""
    if rows:
        ids = [run_id for _, run_id in rows]
        db.send("delete_entries", numbers=[number for number, _ in rows])
        db.send("delete_mail", ids=ids)
        db.send("delete_published", ids=ids)
