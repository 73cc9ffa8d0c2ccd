"""Asks PostgreSQL whether a statement waits for another step's lock, so that nothing rests on timing."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from stormsail.testing.explorer.frames import module_of
from stormsail.testing.explorer.strands import Strand

_PLAIN_READ = re.compile(r"\s*SELECT\b(?!.*(\bFOR\s|advisory))", re.IGNORECASE | re.DOTALL)

_probes: dict[str, Any] = {}


@contextlib.contextmanager
def statement(strand: Strand, connection: Any, query: Any) -> Iterator[None]:
    text = query if isinstance(query, str) else ""
    applications = not (strand.in_block and _is_stormsails(strand))
    if applications:
        strand.has_written |= not _PLAIN_READ.match(text)
        strand.before_call(" ".join(["PostgreSQL", *text.upper().split(maxsplit=1)[:1]]))
    info = connection.info
    if strand.on_loop and isinstance(connection, sys.modules["psycopg"].Connection):
        # Coroutines may share a blocking connection, since none comes between another's writes and commit.
        if info.transaction_status.name != "INTRANS":
            strand.transactions.pop(connection, None)
        if not _PLAIN_READ.match(text):
            strand.transactions[connection] = lambda: info.transaction_status.name == "INTRANS"
    strand.was_blocked = False
    strand.waits_for_lock = lambda: _is_blocked(info)
    try:
        yield
    finally:
        strand.waits_for_lock = None
    # Others can run before it commits. The pause is here, where a crash still meets the step's rollback.
    uncommitted = applications and strand.has_written and info.transaction_status.name == "INTRANS"
    if uncommitted or strand.was_blocked:  # If so, the step that let go of the lock is still running.
        strand.offer_switch("")


@contextlib.contextmanager
def ending(strand: Strand, *args: Any) -> Iterator[None]:
    """The pause after a transaction's last statement was for its end, so the next call needs its own."""
    if strand.has_written and strand.fresh:
        strand.before_call("PostgreSQL end of transaction")
    yield


def _is_stormsails(strand: Strand) -> bool:
    callers = strand.stage.application.library_calls(sys._getframe())
    return any(module_of(frame).startswith("stormsail.connections") for frame in callers)


def _is_blocked(info: Any) -> bool:
    if info.dsn not in _probes:
        connect = sys.modules["psycopg"].connect
        _probes[info.dsn] = connect(info.dsn, password=info.password or None, autocommit=True)
    query = "SELECT cardinality(pg_blocking_pids(%s)) > 0"
    return bool(_probes[info.dsn].execute(query, [info.backend_pid]).fetchone()[0])


def close_probes() -> None:
    while _probes:
        _probes.popitem()[1].close()
