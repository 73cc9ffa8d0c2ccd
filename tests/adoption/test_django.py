import signal

import pytest

from tests.adoption.support import PATIENCE, Site, until

VARIABLES = {"DJANGO_SETTINGS_MODULE": "shop.settings", "STORMSAIL_STORE": "sqlite:///shop.db?shared=true"}


@pytest.fixture
def site(tmp_path):
    with Site("django.md", tmp_path, **VARIABLES) as site:
        (tmp_path / "shop/__init__.py").touch()
        yield site


def state(site, order):
    return site.browser.get(f"/orders/{order}").json()["state"]


def test_orders_outlive_a_killed_and_a_stopped_worker(site):
    site.run("python -m django migrate --run-syncdb")
    site.gunicorn("shop.wsgi")
    assert site.browser.put("/orders/1").json() == {"state": "new"}

    worker = site.start("stormsail worker shop.worker:engine")
    first = site.provider.next_request()
    assert state(site, 1) == "accepted"
    worker.kill()
    worker = site.start("stormsail worker shop.worker:engine")
    again = site.provider.next_request()
    assert (again.path, again.key) == ("/charges", first.key)

    worker.terminate()
    again.answer()
    assert worker.wait(PATIENCE) == 0
    assert state(site, 1) == "paid"
    assert "completed" in site.run("stormsail show order-1")
    assert "Traceback" not in site.log()


def test_preloaded_workers_do_the_work_and_share_their_guards(site):
    site.run("python -m django migrate --run-syncdb")
    server = site.gunicorn("shop.wsgi --preload --config gunicorn_working.py")
    site.browser.put("/orders/1")
    first = site.provider.next_request()
    site.kill_gunicorns_workers()
    again = site.provider.next_request()
    assert (again.path, again.key) == ("/charges", first.key)

    server.send_signal(signal.SIGHUP)
    until(lambda: "Worker exiting" in site.log())
    again.answer()
    until(lambda: state(site, 1) == "paid")
    assert site.provider.requests.empty()

    until(lambda: "payments" in site.run("stormsail dependencies"))
    site.run("stormsail force-open payments")
    orders = iter(range(2, 10_000))
    until(lambda: site.browser.put(f"/orders/{next(orders)}").status_code == 503)
    assert site.browser.get(f"/orders/{next(orders) - 1}").status_code == 404
    assert "Traceback" not in site.log()


def test_the_pages_own_test_passes(site):
    assert "1 passed" in site.run("python -m pytest")
    assert not (site.folder / "shop.db").exists()


STARTING = """
import django, pytest
django.setup()
from django.db import transaction
from shop.sagas import engine, place_order
from stormsail import UsageError

with transaction.atomic():
    for write in (engine.start, engine.run):
        with pytest.raises(UsageError, match="on_commit"):
            write(place_order("1", 650))
    transaction.on_commit(lambda: print(engine.prune(older_than=60)))
"""


def test_a_write_that_would_wait_for_its_own_transaction_is_refused(site):
    (site.folder / "starting.py").write_text(STARTING)
    assert site.run("python starting.py") == "0\n"
