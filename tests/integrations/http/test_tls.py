import ssl
import subprocess

import pytest

from stormsail import Dependency
from tests.integrations.http.wire import Server, trickle


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("tls") / "healthy.pem")
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=healthy.test"
    options = ["-addext", "subjectAltName=DNS:healthy.test", "-keyout", f"{path}.key", "-out", path]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    return path


@pytest.fixture
def secure(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, f"{certificate}.key")
    with Server(context) as started:
        yield started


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
