import signal
from contextlib import suppress

import httpx
import pytest

from tests.adoption.support import PATIENCE, Site, until


@pytest.fixture
def site(tmp_path):
    with Site("fastapi.md", tmp_path, STORMSAIL_STORE="sqlite:///runs.db") as site:
        yield site


def test_orders_outlive_killed_and_restarted_workers(site):
    def put(order, cents=650):
        return site.browser.put(f"/orders/{order}", json={"cents": cents}).status_code

    def completed(order):
        with suppress(httpx.TransportError):  # A uvicorn that is stopping drops what it has not read.
            return site.browser.get(f"/orders/{order}").json() == {"status": "completed"}

    server = site.gunicorn("shop:app --worker-class uvicorn_worker.UvicornWorker")
    assert site.browser.get("/orders/1").status_code == 404
    assert [put(1), put(1), put(1, cents=700)] == [202, 202, 409]
    first = site.provider.next_request()
    until(lambda: site.log().count("Application startup complete") == 2)
    site.kill_gunicorns_workers()
    again = site.provider.next_request()
    assert (again.path, again.key) == ("/charges", first.key)
    again.answer()
    until(lambda: completed(1))

    until(lambda: site.log().count("Application startup complete") == 4)
    assert put(2) == 202
    charge = site.provider.next_request()
    server.send_signal(signal.SIGHUP)
    until(lambda: site.log().count("Waiting for application shutdown") == 2)
    charge.answer()
    until(lambda: completed(2))
    assert site.provider.requests.empty()

    until(lambda: "payments" in site.run("stormsail dependencies"))
    site.run("stormsail force-open payments")
    until(lambda: site.browser.get("/health").json()["status"] == "degraded")
    assert site.run("stormsail runs").count("completed") == 2

    until(lambda: site.log().count("Application startup complete") == 6)
    server.terminate()
    assert server.wait(PATIENCE) == 0
    assert "Traceback" not in site.log()


def test_the_pages_own_test_passes(site):
    assert "1 passed" in site.run("pytest --asyncio-mode=auto")
    assert not (site.folder / "runs.db").exists()
