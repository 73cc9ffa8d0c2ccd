import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.integrations.metrics.support import eventually, parse
from tests.servers import HOST, Server

WORKERS = 3


class Gunicorn(Server):
    def __init__(self, folder, options):
        super().__init__(folder)
        self.options = options

    def command(self):
        shared = tempfile.mkdtemp(dir=self.folder)
        return [
            *(
                "env",
                f"PROMETHEUS_MULTIPROC_DIR={shared}",
                f"HOME={self.folder}",
                sys.executable,
                "-m",
                "gunicorn",
            ),
            *(f"--bind={HOST}:{self.port}", f"--workers={WORKERS}", f"--pythonpath={Path(__file__).parent}"),
            *self.options,
            "forked:app",
        ]


@pytest.mark.parametrize("preload", [True, False])
async def test_every_worker_is_counted_once_and_a_dead_ones_breaker_is_forgotten(tmp_path, preload):
    server = Gunicorn(tmp_path, ["--preload"] * preload)
    server.start()
    try:
        with httpx.Client(base_url=f"http://{HOST}:{server.port}", trust_env=False, timeout=60) as client:

            def read(*names):
                samples = parse(client.get("/metrics").text)
                return [samples.get((f"stormsail_{name}", "payments", *labels)) for name, *labels in names]

            answers = []
            with ThreadPoolExecutor(6) as pool:
                while len(set(answers)) < WORKERS:
                    answers += pool.map(lambda _: int(client.get("/pay").text), range(30))
            tripped = int(client.get("/trip").text)
            total = len(answers) + 1 + (1 if preload else WORKERS)
            counted = ("calls_total", "ok"), ("call_duration_seconds_count",)
            breaker = ("breakers", "open"), ("breaker_transitions_total", "open")
            await eventually(lambda: read(*counted, *breaker), [total, total, 1, 1])
            assert [read(*counted) for _ in range(6)] == [[total, total]] * 6

            os.kill(tripped, signal.SIGKILL)
            total += not preload  # Its replacement imports the application.
            await eventually(lambda: read(*counted, *breaker), [total, total, 0, 1])
    finally:
        server.stop()
