import pytest

from stormsail.testing import FakeClock


@pytest.fixture
def clock():
    with FakeClock() as fake:
        yield fake
