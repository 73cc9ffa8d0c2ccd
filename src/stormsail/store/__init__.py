"""Where runs are kept: one contract, written once over a small driver for each database."""

from stormsail.store.database import Connection, Database, database_at
from stormsail.store.store import Store

__all__ = ["Connection", "Database", "Store", "database_at"]
