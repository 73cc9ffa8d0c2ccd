"""The store on PostgreSQL, in a schema of its own."""

from stormsail.store.postgresql.database import PostgresDatabase

__all__ = ["PostgresDatabase"]
