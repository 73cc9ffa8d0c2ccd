import json
import re
import shutil
import subprocess
from pathlib import Path

import httpx

from examples.restaurant.deployment import deployed
from stormsail.integrations import prometheus
from stormsail.integrations.metrics.catalog import METRICS
from tests.integrations.metrics.support import eventually, program
from tests.servers import HOST, Server


def promtool(*arguments, **options):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_rules_fire_when_they_should_and_only_then(tmp_path):
    (tmp_path / "alerts.yml").write_text(prometheus.alert_rules())
    promtool("test", "rules", shutil.copy(Path(__file__).with_name("alerts_test.yml"), tmp_path))


def test_the_rules_name_only_metrics_that_exist():
    named = set(re.findall(r"stormsail_\w+", prometheus.alert_rules()))
    assert set() < named <= set(map(prometheus.name_of, METRICS))


class Prometheus(Server):
    def __init__(self, folder, target):
        super().__init__(folder)
        self.program = program("prometheus")
        # The shipped rules, with the minutes that they wait cut to seconds.
        (folder / "alerts.yml").write_text(re.sub(r"(for: \d)m", r"\1s", prometheus.alert_rules()))
        settings = {
            "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
            "rule_files": ["alerts.yml"],
            "scrape_configs": [{"job_name": "restaurant", "static_configs": [{"targets": [target]}]}],
        }
        (folder / "prometheus.yml").write_text(json.dumps(settings))

    def command(self):
        return [
            self.program,
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={HOST}:{self.port}",
            "--scrape.discovery-reload-interval=100ms",
        ]


async def test_a_real_prometheus_fires_during_the_restaurants_outage(tmp_path):
    program("prometheus")
    # The shipped timeouts are real seconds, which a stall could use up, and then no message would be sent.
    patient = {f"STORMSAIL_{name}__TIMEOUT": "60" for name in ("MENUS", "PAYMENTS", "SMS")}
    async with deployed(tmp_path, STORMSAIL_SMS__BREAKER__COOLDOWN="600", **patient) as restaurant:
        server = Prometheus(tmp_path, f"{HOST}:{restaurant.servers['api'].port}")
        server.start()
        try:
            with httpx.Client(
                base_url=f"http://{HOST}:{server.port}/api/v1", trust_env=False, timeout=60
            ) as api:

                def labels(query, *names):
                    response = api.get("/query", params={"query": query})
                    found = response.json()["data"]["result"] if response.is_success else []
                    return [tuple(series["metric"][name] for name in names) for series in found]

                assert (await restaurant.order()).status_code == 201
                delivered = 'stormsail_calls_total{dependency="sms", outcome="ok"} == 1'
                await eventually(lambda: labels(delivered, "job"), [("restaurant",)])
                alert = 'ALERTS{alertname="StormsailBreakerOpen"}'
                assert labels(alert) == []

                await restaurant.set_mode("sms", "fail")
                for _ in range(6):
                    assert (await restaurant.order()).status_code == 201
                await eventually(lambda: labels(alert, "alertstate", "dependency"), [("firing", "sms")])
                degraded = "stormsail_feature_degraded == 1"
                await eventually(lambda: labels(degraded, "feature"), [("order_updates",)])
        finally:
            server.crash()
        exposed = (await restaurant.get("/metrics")).text
    promtool("check", "metrics", input=exposed)
