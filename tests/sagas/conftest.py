import contextlib

import pytest

from stormsail import Engine
from tests.sagas.support import Journal


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/runs.db"
    return request.getfixturevalue("postgres_url")


@pytest.fixture
async def open_engine(store):
    """Opens engines on one store, and closes those that the test leaves open."""
    async with contextlib.AsyncExitStack() as stack:

        async def opened(*sagas, **options):
            options = {"store": store, "drain": 0} | options
            return await stack.enter_async_context(Engine(sagas=sagas, **options))

        yield opened


@pytest.fixture
def journal():
    return Journal()
