"""Where runs are kept: one contract, written once over a small driver for each database."""

from typing import TYPE_CHECKING, Any

from stormsail.store.database import Connection, Database, database_at

if TYPE_CHECKING:
    from stormsail.store.store import Store

__all__ = ["Connection", "Database", "Store", "database_at"]


def __getattr__(name: str) -> Any:
    # A command that only reads the store starts sooner without asyncio.
    if name != "Store":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from stormsail.store.store import Store

    return Store
