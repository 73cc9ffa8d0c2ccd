"""Stores a run inside the application's own transaction, so that both commit or neither does.

No engine need be open here. Workers see the run when it commits, as they see any other change.
"""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any

import msgspec

from stormsail.connections import Connection, adapt, run_sync
from stormsail.store.changes import NewRun
from stormsail.store.database import Database, too_new

Existing = tuple[str, str] | None


def enqueue(
    database: Database, new_run: NewRun, connection: object, *, only_look: bool = False
) -> Existing | Coroutine[Any, Any, Existing]:
    """None, or the saga and arguments of the run that has this id. Await it on an async connection."""
    adapted = adapt(connection)
    enqueuing = _enqueue(database, new_run, adapted, only_look)
    return enqueuing if adapted.is_async else run_sync(enqueuing)


async def _enqueue(database: Database, new_run: NewRun, connection: Connection, only_look: bool) -> Existing:
    queries = await database.admit(connection)
    fields = msgspec.structs.asdict(new_run)
    while only_look or not await connection.execute(queries["enqueue_run"], fields):
        for row in await connection.execute(queries["newer_format"]):
            raise too_new(database, row["found"], row["known"])
        for row in await connection.execute(queries["enqueued_call"], fields):  # Unless it was just pruned.
            return row["saga"], row["arguments"]
        if only_look:
            break
    return None
