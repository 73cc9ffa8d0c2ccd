import pytest

from stormsail import Dependency
from tests.integrations.http.wire import trickle


async def test_the_certificate_is_checked_against_the_name(guarded, secure, certificate, dns, outcomes):
    dns.names["impostor.test"] = ["127.0.0.1"]
    client = guarded(Dependency("api"), trust=certificate)
    assert await client.post(f"https://healthy.test:{secure.port}") == (200, b"ok")
    with pytest.raises(client.errors):
        await client.post(f"https://impostor.test:{secure.port}")
    assert (outcomes, len(secure.seen)) == (["ok", "not_sent"], 1)


async def test_an_encrypted_body_that_trickles_times_out(guarded, secure, certificate, outcomes):
    secure.play(trickle)
    client = guarded(Dependency("api", timeout=0.3), trust=certificate)
    with pytest.raises(client.timeouts):
        await client.post(f"https://healthy.test:{secure.port}")
    assert outcomes == ["unknown"]
