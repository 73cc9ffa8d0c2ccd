import asyncio
import contextlib
import shutil
import time

from prometheus_client.parser import text_string_to_metric_families

from tests.servers import ServerMissingError, or_skip


def parse(text):
    """As {("stormsail_calls_total", "sms", "ok"): 1}, with the labels in the order of their names."""
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


async def eventually(read, expected):
    """Exporters work in real time, on threads and in processes of their own."""
    deadline = time.monotonic() + 60
    while (found := read()) != expected and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    assert found == expected, found


def program(name):
    @contextlib.contextmanager
    def find():
        if (path := shutil.which(name)) is None:
            raise ServerMissingError(
                f"{name} is missing: apt-get install prometheus, or brew install prometheus"
            )
        yield path

    with or_skip(find()) as path:
        return path
