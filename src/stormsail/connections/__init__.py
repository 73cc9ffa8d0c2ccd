"""The application's own SQL connections, each kind adapted once. No driver is imported here."""

from stormsail.connections.adapt import adapt, library_of
from stormsail.connections.base import Connection, Dialect, Row, run_sync
from stormsail.connections.tidy import django_holds, tidy_django

__all__ = ["Connection", "Dialect", "Row", "adapt", "django_holds", "library_of", "run_sync", "tidy_django"]
