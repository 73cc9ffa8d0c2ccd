import pytest

from stormsail.testing import FakeClock

pytest_plugins = ["tests.servers"]


@pytest.fixture
def clock():
    with FakeClock() as fake:
        yield fake
