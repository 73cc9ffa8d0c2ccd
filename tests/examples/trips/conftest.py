from decimal import Decimal

import pytest

from examples.trips import steps
from examples.trips.world import World


@pytest.fixture(autouse=True)
def fresh_guards():
    yield
    for dependency in steps.DEPENDENCIES:
        dependency.reset()


@pytest.fixture(params=["sqlite", "postgres", "mongo"])
def payments_url(request):
    if request.param == "sqlite":
        return "sqlite:///:memory:"
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def world():
    with World() as world:
        world.add_users(["ada"], Decimal("300.00"))
        world.add_flights(["AZ203"], capacity=2)
        world.add_flights(["SK806"], capacity=2, refundable=False)
        yield world


@pytest.fixture
async def engine(world):
    async with world.engine() as engine:
        yield engine
