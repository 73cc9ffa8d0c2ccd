from contextlib import closing

import pytest

from stormsail.fleet.backend import backend_at


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/store.db"


@pytest.fixture(params=["sqlite", "postgres", "redis"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def backend(url):
    with closing(backend_at(url, worker=True)) as backend:
        yield backend
