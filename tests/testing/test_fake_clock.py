from stormsail import clock
from stormsail.testing import FakeClock


def test_whole_seconds_add_up_exactly_whatever_the_uptime(monkeypatch):
    monkeypatch.setattr(clock.active, "monotonic", lambda: 8150.123456789123)
    fake = FakeClock()
    start = fake.monotonic()
    fake.advance(50)
    assert fake.monotonic() - start == 50
