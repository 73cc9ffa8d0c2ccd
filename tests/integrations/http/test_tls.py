import asyncio
import gc

import httpx
import httpx2
import pytest

from stormsail import Dependency
from stormsail.integrations.http import guard_client
from tests.integrations.http.wire import trickle


async def test_the_certificate_is_checked_against_the_name(guarded, secure, certificate, dns, outcomes):
    dns.names["impostor.test"] = ["127.0.0.1"]
    client = guarded(Dependency("api"), trust=certificate)
    assert await client.post(f"https://healthy.test:{secure.port}") == (200, b"ok")
    with pytest.raises(client.errors):
        await client.post(f"https://impostor.test:{secure.port}")
    assert (outcomes, len(secure.seen)) == (["ok", "not_sent"], 1)


async def test_an_encrypted_body_that_trickles_times_out(guarded, secure, certificate, clock, outcomes):
    secure.play(trickle(clock))
    client = guarded(Dependency("api", timeout=30), trust=certificate)
    with pytest.raises(client.timeouts):
        await client.post(f"https://healthy.test:{secure.port}")
    assert outcomes == ["unknown"]


@pytest.mark.parametrize("library", [httpx, httpx2])
async def test_a_handshake_that_is_cut_short_closes_its_socket(library):
    accepted = asyncio.Queue()
    async with (
        await asyncio.start_server(lambda *ends: accepted.put_nowait(ends), "127.0.0.1", 0) as silent,
        guard_client(library.AsyncClient(trust_env=False), Dependency("api")) as client,
    ):
        request = asyncio.create_task(client.get(f"https://127.0.0.1:{silent.sockets[0].getsockname()[1]}"))
        reader, writer = await accepted.get()
        await reader.read(1)
        request.cancel()
        await asyncio.wait([request])
        del request
        gc.collect()  # An open socket would warn here, which fails the test.
        await reader.read()
        assert reader.at_eof()
        writer.close()
