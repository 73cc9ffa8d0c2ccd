import pytest

from stormsail.integrations.metrics import recorder, stores


@pytest.fixture
def quick_ticks(monkeypatch):
    monkeypatch.setattr(recorder, "TICK_SECONDS", 0.005)
    monkeypatch.setattr(stores, "READ_EVERY_SECONDS", 0.02)
