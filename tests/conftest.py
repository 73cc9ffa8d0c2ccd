import gc

import pytest

from stormsail.testing import FakeClock

pytest_plugins = ["tests.servers"]


@pytest.fixture
def clock():
    with FakeClock() as fake:
        yield fake


def pytest_collection_finish():
    # With every library loaded, a full collection pauses for longer than the real timeouts of some tests.
    gc.collect()
    gc.freeze()
