"""How an operator reaches a store: one short transaction at a time, each on a connection of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeVar

from stormsail import clock
from stormsail.errors import StoreError, StormsailError
from stormsail.store.database import Connection, Database

T = TypeVar("T")

_PATIENCE_SECONDS = 5


class Transactions:
    def __init__(self, database: Database) -> None:
        self.database = database

    def read(self, operation: Callable[[Connection], T]) -> T:
        return self._transact(operation, writing=False)

    def change(self, operation: Callable[[Connection], T]) -> T:
        return self._transact(operation, writing=True)

    def migrate(self) -> None:
        self._patiently(self.database.prepare)

    def _transact(self, operation: Callable[[Connection], T], *, writing: bool) -> T:
        def attempt() -> T:
            self.database.verify()
            with contextlib.closing(self.database.connect(read_only=not writing)) as db:
                try:
                    db.begin(writing=writing)
                    result = operation(db)
                    self._commit(db, writing)
                except BaseException:
                    db.rollback()
                    raise
            return result

        return self._patiently(attempt)

    def _commit(self, db: Connection, writing: bool) -> None:
        try:
            db.commit()
        except Exception as error:
            if not writing:
                raise
            # It may have gone through, and a second try could send a second signal or settle the next step.
            raise StoreError(
                f"{self.database} did not confirm the change ({error}); look before you repeat it"
            ) from error

    def _patiently(self, attempt: Callable[[], T]) -> T:
        """Unlike an engine, it soon gives up on a store that is down or busy, since a person is waiting."""
        give_up_at = clock.active.monotonic() + _PATIENCE_SECONDS
        failures = 0
        while True:
            try:
                return attempt()
            except StormsailError:
                raise
            except Exception as error:
                failures += 1
                delay = self.database.retry_delay(error, failures)
                if delay is None or clock.active.monotonic() > give_up_at:
                    raise StoreError(f"{self.database} cannot be used now: {error}") from error
            clock.active.block(delay)
