"""The store on SQLite: WAL, with every commit synced."""

from stormsail.store.sqlite.database import SqliteDatabase

__all__ = ["SqliteDatabase"]
