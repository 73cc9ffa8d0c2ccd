from datetime import datetime

import pytest

from stormsail.errors import CircuitOpenError
from stormsail.guards import Dependency, Maintenance

NIGHTLY = Maintenance("2:00", "03:00", zone="Europe/London")


def set_wall(clock, utc):
    clock.shift_wall(datetime.fromisoformat(f"{utc}Z").timestamp() - clock.wall())


@pytest.mark.parametrize(
    ("windows", "utc", "minutes_left"),
    [
        (NIGHTLY, "2030-01-10 02:15", 45),
        (NIGHTLY, "2030-07-10 02:15", 0),
        (NIGHTLY, "2030-07-10 01:15", 45),
        (Maintenance("23:00", "01:00", zone="UTC", days="Sat"), "2030-01-06 00:30", 30),
        (Maintenance("23:00", "01:00", zone="UTC", days=["sunday"]), "2030-01-06 00:30", 0),
        (Maintenance("01:00", "01:30", zone="Europe/London"), "2030-10-27 00:15", 75),
        (Maintenance("01:15", "01:45", zone="Europe/London"), "2030-03-31 01:30", 15),
        (Maintenance("2030-05-01 09:00", "2030-05-01T11:00", zone="Asia/Tokyo"), "2030-05-01 01:00", 60),
        ([NIGHTLY, Maintenance("03:00", "04:00", zone="UTC")], "2030-01-10 02:15", 105),
    ],
)
def test_a_window_follows_its_zones_clocks(clock, windows, utc, minutes_left):
    set_wall(clock, utc)
    assert (Dependency("bank", maintenance=windows).snapshot().retry_after or 0) == pytest.approx(
        minutes_left * 60
    )


def test_calls_stop_for_the_window_and_a_probe_catches_an_overrun(service, clock):
    set_wall(clock, "2030-01-10 01:59")
    dependency = Dependency("bank", maintenance=NIGHTLY)
    bank = service(dependency, "ok", OSError(), "ok")
    bank()
    clock.advance(61)
    assert bank.fails(1, CircuitOpenError).retry_after == pytest.approx(3599)
    clock.advance(3600)
    bank.fails(1, OSError)
    bank.fails(1, CircuitOpenError)
    clock.advance(30)
    assert (bank(), dependency.state) == ("ok", "closed")
    clock.advance(23 * 3600)
    assert dependency.snapshot().cause == "announced maintenance"


def test_the_breaker_catches_an_early_start_and_sends_no_probe_into_the_window(service, clock):
    set_wall(clock, "2030-01-10 01:59:50")
    bank = service(Dependency("bank", maintenance=NIGHTLY), OSError())
    bank.fails(5, OSError)
    bank.fails(1, CircuitOpenError)
    clock.advance(60)
    bank.fails(1, CircuitOpenError)
