"""Runs a batch of jobs as one transaction, however long the database takes to allow it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stormsail.errors import EngineClosedError, StoreError, StormsailError
from stormsail.store.changes import Write
from stormsail.store.database import Connection, Database
from stormsail.store.writes import apply_writes

log = logging.getLogger("stormsail.store")

Operation = Callable[[Connection], Any]


class Job(NamedTuple):
    work: Write | Operation
    done: Callable[[Any], object]  # Gets the result, or the StormsailError that stands for it.


class Persistent:
    """Tries again while the database is down or busy."""

    def __init__(self, database: Database, abandoned: threading.Event) -> None:
        self._database = database
        self._abandoned = abandoned

    def insist(self, attempt: Callable[[], Any]) -> Any:
        failures = 0
        while True:
            try:
                return attempt()
            except Exception as error:
                failures += 1
                delay = self._database.retry_delay(error, failures)
                if delay is None:
                    raise
                if failures >= 32 and failures.bit_count() == 1:
                    log.warning("The store at %s is down or busy, and runs wait: %s", self._database, error)
                if self._abandoned.wait(delay):
                    raise EngineClosedError(
                        f"the engine closed while {self._database} was down or busy"
                    ) from error


class Reader(Persistent):
    def __init__(self, database: Database, abandoned: threading.Event) -> None:
        super().__init__(database, abandoned)
        self.connection = database.connect()

    def perform(self, jobs: Sequence[Job]) -> list[Any]:
        """A result for each job. One that can never succeed is singled out, and spoils no other."""
        try:
            results: list[Any] = self.insist(lambda: self._attempt(jobs))
        except EngineClosedError as error:
            return [error] * len(jobs)
        except Exception as error:
            if len(jobs) > 1:
                return self.perform(jobs[: len(jobs) // 2]) + self.perform(jobs[len(jobs) // 2 :])
            if isinstance(error, StormsailError):
                return [error]
            failure = StoreError(f"{self._database} refused a request: {type(error).__name__}: {error}")
            failure.__cause__ = error
            return [failure]
        return results

    def _attempt(self, jobs: Sequence[Job]) -> list[Any]:
        try:
            return self._transact(jobs)
        except BaseException:
            self.connection.rollback()
            raise

    def _transact(self, jobs: Sequence[Job]) -> list[Any]:
        self.connection.begin(writing=False)
        results = [job.work(self.connection) for job in jobs if not isinstance(job.work, Write)]
        self.connection.commit()
        return results


class Writer(Reader):
    """Numbers its commits in its worker's row, so that it can tell whether one that seemed to fail did."""

    def __init__(self, database: Database, abandoned: threading.Event, worker: str, lease_ms: int) -> None:
        super().__init__(database, abandoned)
        self._worker = worker
        self._lease_ms = lease_ms
        self._number = 0
        self._in_doubt: tuple[Sequence[Job], list[Any]] | None = None

    def _transact(self, jobs: Sequence[Job]) -> list[Any]:
        db = self.connection
        db.begin(writing=True)
        if self._in_doubt is not None:
            committed = db.run("last_commit", worker=self._worker) == [(self._number,)]
            if committed and self._in_doubt[0] is jobs:
                db.rollback()
                results, self._in_doubt = self._in_doubt[1], None
                return results
            self._in_doubt = None
        self._number += 1
        db.run("renew_lease", worker=self._worker, lease=self._lease_ms, commit_number=self._number)
        writes = [job.work for job in jobs if isinstance(job.work, Write)]
        replies = iter(apply_writes(db, self._worker, writes) if writes else ())
        results = [next(replies) if isinstance(job.work, Write) else job.work(db) for job in jobs]
        self._in_doubt = jobs, results
        db.commit()
        self._in_doubt = None
        return results
