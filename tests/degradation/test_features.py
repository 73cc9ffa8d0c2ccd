import asyncio
import contextlib
import gc

import pytest

from stormsail import Breaker, Dependency, PerKey, SettingError, UnavailableError, UsageError
from stormsail.degradation import Feature, current_report, features, health, note_deferred, reporting


def trip(dependency):
    while dependency.state != "open":
        with contextlib.suppress(ZeroDivisionError):
            dependency.guard(lambda: 1 / 0)()


def test_a_feature_that_hides_the_only_caller_recovers(clock):
    sms = Dependency("sms")
    updates = Feature("updates", needs=[sms])
    trip(sms)
    assert not updates.available
    clock.advance(31)
    assert updates.available
    trip(sms)
    assert not updates
    clock.advance(31)
    if updates.available:
        sms.guard(lambda: None)()
    assert sms.state == "closed"


def test_a_switch_holds_for_later_features_and_announces_only_changes():
    heard = []
    stop = features.switches.listen(heard.append)
    features.switch("tips", False, source="shared")
    tips = Feature("tips")
    assert not tips.available
    tips.switch_off()
    tips.switch_on()
    stop()
    assert tips.available
    assert heard == [("tips", False, "shared"), ("tips", True, "operator")]


def test_check_says_how_long_to_wait_if_anyone_knows(clock):
    short, long = Dependency("short"), Dependency("long", breaker=Breaker(cooldown=90))
    both = Feature("both", needs=[short, long])
    both.check()
    trip(short)
    trip(long)
    with pytest.raises(UnavailableError) as timed:
        both.check()
    both.switch_off()
    with pytest.raises(UnavailableError) as untimed:
        both.check()
    assert (timed.value.retry_after, untimed.value.retry_after) == (pytest.approx(90), None)


def test_asking_is_reported_and_announced_but_a_snapshot_is_not():
    tips, heard = Feature("tips"), []
    tips.switch_off()
    stop = features.found_unavailable.listen(heard.append)
    with reporting() as report:
        assert tips.snapshot().switched_off
        assert not report and not heard
        assert not tips.available
    stop()
    assert report.off == ["tips"]
    assert [feature.name for feature in heard] == ["tips"]


def test_the_registry_keeps_no_feature_alive():
    feature = Feature("passing")
    assert features.living("passing") == [feature]
    del feature
    gc.collect()
    assert features.living("passing") == []


@pytest.mark.parametrize("needs", [["sms"], "sms", Dependency("sms"), [PerKey("hosts")]])
def test_needs_must_be_dependencies(needs):
    with pytest.raises(SettingError, match="list of Dependency"):
        Feature("updates", needs=needs)


async def test_a_report_hears_its_own_tasks_threads_and_inner_blocks_only():
    async def request(name):
        with reporting() as report:
            await asyncio.to_thread(note_deferred, f"{name} thread")
            with reporting() as inner:
                note_deferred(f"{name} inner")
            assert current_report() is report
            return report.deferred, inner.deferred

    assert await asyncio.gather(request("a"), request("b")) == [
        (["a thread", "a inner"], ["a inner"]),
        (["b thread", "b inner"], ["b inner"]),
    ]
    note_deferred("outside")
    with pytest.raises(UsageError, match="middleware"):
        current_report()


def test_health_tells_degraded_from_down_and_comes_back_without_traffic(no_leftovers, clock):
    hosts, payments = PerKey("hosts"), Dependency("payments")
    tuning = Dependency("tuning", breaker=Breaker(observe_only=True))
    ordering = Feature("ordering", needs=[payments], essential=True)
    trip(tuning)
    assert health() == ("ok", [], {})
    hosts["10.0.0.7"].force_open()
    assert health() == ("degraded", [], {"hosts": "open"})
    trip(payments)
    assert health()[:2] == ("down", [ordering.name])
    clock.advance(31)
    assert health() == ("degraded", [], {"hosts": "open", "payments": "half_open"})
