"""Every client, through an HTTP proxy."""

import pytest

from stormsail import Dependency, PerKey, Retry
from tests.integrations.http.wire import drop, reply, trickle, tunnel


@pytest.fixture
def proxy(other_server):
    return other_server


async def test_a_request_counts_towards_its_own_host_and_not_the_proxy(guarded, proxy, outcomes, clock):
    hosts = PerKey("hosts", retry=Retry(2))
    proxy.play(502)
    assert (await guarded(hosts, proxy=proxy.url).get("http://shop.test/menu")).status == 502
    assert [seen.path for seen in proxy.seen] == ["http://shop.test/menu"] * 2
    assert (outcomes, len(hosts), hosts["shop.test"].snapshot().failures) == (["unknown"] * 2, 1, 2)


async def test_a_proxy_that_is_down_has_sent_nothing(guarded, closed_url, outcomes):
    client = guarded(Dependency("api"), proxy=closed_url)
    with pytest.raises(client.errors):
        await client.post("http://shop.test")
    assert outcomes == ["not_sent"]


@pytest.mark.parametrize(
    ("scheme", "answer", "outcome"), [("https", reply(502), "not_sent"), ("http", drop, "unknown")]
)
async def test_only_a_refused_tunnel_proves_that_the_proxy_sent_nothing(
    guarded, proxy, outcomes, scheme, answer, outcome
):
    proxy.play(answer)
    client = guarded(Dependency("api"), proxy=proxy.url)
    with pytest.raises(client.errors):
        await client.post(f"{scheme}://shop.test", body=b"pay")
    assert (outcomes, len(proxy.seen)) == ([outcome], 1)


async def test_the_steps_headers_stay_inside_the_tunnel(guarded, proxy, secure, certificate, step):
    proxy.play(tunnel)
    url = f"https://healthy.test:{secure.port}"
    client = guarded(Dependency("api"), own_service=url, proxy=proxy.url, trust=certificate)
    assert await client.post(url) == (200, b"ok")
    assert [seen.headers["Stormsail-Key"] for seen in proxy.seen + secure.seen] == [None, step.key]


async def test_a_body_that_trickles_through_a_tunnel_times_out(
    guarded, proxy, secure, certificate, clock, outcomes
):
    proxy.play(tunnel)
    secure.play(trickle(clock))
    client = guarded(Dependency("api", timeout=30), proxy=proxy.url, trust=certificate)
    with pytest.raises(client.timeouts):
        await client.post(f"https://healthy.test:{secure.port}")
    assert outcomes == ["unknown"]
