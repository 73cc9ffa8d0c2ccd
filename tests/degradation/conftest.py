import gc

import pytest

from stormsail.degradation import features


@pytest.fixture(autouse=True)
def switches_on():
    yield
    features.reset()


@pytest.fixture
def no_leftovers():
    """Health looks at every live dependency, those of earlier tests too."""
    from stormsail.guards import dependencies

    gc.collect()
    for dependency in dependencies():
        dependency.reset()
