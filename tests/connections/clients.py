"""Every kind of connection behind one async interface, so that one suite runs on them all."""

import asyncio
import contextvars
import inspect
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext
from unittest import mock
from urllib.parse import urlsplit

import psycopg
import psycopg.rows
import pymongo
import sqlalchemy
import sqlalchemy.ext.asyncio
import sqlalchemy.orm

from stormsail.connections import run_sync


async def settled(value):
    return await value if inspect.isawaitable(value) else value


def _sqlite3(path, **options):
    @contextmanager
    def opened():
        with closing(sqlite3.connect(path, timeout=60, **options)) as raw:
            raw.row_factory = sqlite3.Row
            raw.execute("PRAGMA synchronous = OFF")
            yield raw, lambda: raw

    return opened()


def _committing(raw):
    @asynccontextmanager
    async def transaction():
        try:
            yield
        except BaseException:
            await settled(raw.rollback())
            raise
        await settled(raw.commit())

    return transaction


@contextmanager
def _psycopg(url, **options):
    with closing(psycopg.connect(url, row_factory=psycopg.rows.dict_row, **options)) as raw:
        yield raw, _committing(raw)


@asynccontextmanager
async def _psycopg_async(url):
    async with await psycopg.AsyncConnection.connect(url) as raw:
        yield raw, _committing(raw)


def _engine(create, place, sqlite_driver, **options):
    if place.startswith("postgresql"):
        return create(place.replace("postgresql", "postgresql+psycopg", 1), **options)
    return create(f"sqlite+{sqlite_driver}:///{place}", connect_args={"timeout": 60}, **options)


@contextmanager
def _sqlalchemy(place, session, **options):
    engine = _engine(sqlalchemy.create_engine, place, "pysqlite", **options)
    with sqlalchemy.orm.Session(engine) if session else engine.connect() as raw:
        yield raw, _committing(raw)
    engine.dispose()


@asynccontextmanager
async def _sqlalchemy_async(place, session):
    engine = _engine(sqlalchemy.ext.asyncio.create_async_engine, place, "aiosqlite")
    async with sqlalchemy.ext.asyncio.AsyncSession(engine) if session else engine.connect() as raw:
        yield raw, _committing(raw)
    await engine.dispose()


@contextmanager
def django_settings():
    """Django's defaults, leaving it as it was for other tests to configure."""
    from django.apps import apps
    from django.conf import UserSettingsHolder, global_settings, settings

    before, settings._wrapped = settings._wrapped, UserSettingsHolder(global_settings)
    try:
        with mock.patch.multiple(apps, ready=True, apps_ready=True, models_ready=True):
            yield
    finally:
        settings._wrapped = before


@contextmanager
def _django(place):
    from django.db import connections, transaction, utils

    options = {"ENGINE": "django.db.backends.sqlite3", "NAME": place, "OPTIONS": {"timeout": 60}}
    if place.startswith("postgresql"):
        url = urlsplit(place)
        address = {"HOST": url.hostname, "PORT": url.port, "USER": url.username, "NAME": url.path[1:]}
        options = {"ENGINE": "django.db.backends.postgresql", **address}
    # Django keeps connections by thread, and each client has a thread of its own.
    connections["default"] = raw = utils.ConnectionHandler({"default": options}).create_connection("default")
    with closing(raw):
        yield raw, transaction.atomic


@contextmanager
def _pymongo(url):
    with pymongo.MongoClient(url) as client:
        yield client.get_default_database(), nullcontext


@asynccontextmanager
async def _pymongo_async(url):
    async with pymongo.AsyncMongoClient(url) as client:
        yield client.get_default_database(), nullcontext


OPENERS = {
    "sqlite/sqlite3": _sqlite3,
    "sqlite/sqlite3-autocommit": lambda path: _sqlite3(path, isolation_level=None),
    "sqlite/sqlalchemy-connection": lambda path: _sqlalchemy(path, session=False),
    "sqlite/sqlalchemy-async-session": lambda path: _sqlalchemy_async(path, session=True),
    "sqlite/django": _django,
    "postgresql/psycopg": _psycopg,
    "postgresql/psycopg-async": _psycopg_async,
    "postgresql/sqlalchemy-session": lambda url: _sqlalchemy(url, session=True),
    "postgresql/sqlalchemy-async-connection": lambda url: _sqlalchemy_async(url, session=False),
    "postgresql/django": _django,
    "mongodb/pymongo": _pymongo,
    "mongodb/pymongo-async": _pymongo_async,
}
AUTOCOMMIT_OPENERS = {
    "sqlite/sqlalchemy-autocommit": lambda path: _sqlalchemy(path, True, isolation_level="AUTOCOMMIT"),
    "postgresql/sqlalchemy-autocommit": lambda url: _sqlalchemy(url, False, isolation_level="AUTOCOMMIT"),
    "postgresql/psycopg-autocommit": lambda url: _psycopg(url, autocommit=True),
}
SQL = [kind for kind in OPENERS if not kind.startswith("mongodb")]


@asynccontextmanager
async def _entered(manager):
    if hasattr(manager, "__aenter__") and not hasattr(manager, "__enter__"):
        async with manager as value:
            yield value
    else:
        with manager as value:
            yield value


class Client:
    """One connection. A blocking one lives on its own thread, with no event loop."""

    def __init__(self, kind, place):
        self.is_async = "async" in kind
        self._opened = _entered((OPENERS | AUTOCOMMIT_OPENERS)[kind](place))
        self._thread = ThreadPoolExecutor(1)

    async def _on_its_thread(self, coroutine):
        if self.is_async:
            return await coroutine
        future = self._thread.submit(contextvars.copy_context().run, run_sync, coroutine)
        return await asyncio.wrap_future(future)

    async def __aenter__(self):
        self.raw, self._transaction = await self._on_its_thread(self._opened.__aenter__())
        return self

    async def __aexit__(self, *error):
        await self._on_its_thread(self._opened.__aexit__(None, None, None))
        self._thread.shutdown()

    async def run(self, work, *args):
        """`work(connection, *args)` as one request: commit if it returns, and roll back if it raises."""

        async def request():
            async with _entered(self._transaction()):
                return await settled(work(self.raw, *args))

        return await self._on_its_thread(request())
