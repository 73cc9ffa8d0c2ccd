import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, ParentBasedTraceIdRatio

from stormsail import Dependency, Engine, task
from stormsail.integrations import opentelemetry
from stormsail.testing import drain, failing, outage


def test_a_run_is_one_trace_across_a_crash(tmp_path):
    command = [sys.executable, Path(__file__).with_name("traced.py"), f"sqlite:///{tmp_path}/runs.db"]
    first, second = (
        subprocess.run([*command, how], capture_output=True, text=True) for how in ("crash", "live")
    )
    assert (first.returncode, second.returncode) == (9, 0), first.stderr + second.stderr
    own, reserve = map(json.loads, first.stdout.splitlines())
    charge, release, root = map(json.loads, second.stdout.splitlines())
    spans = [reserve, charge, release, root]
    assert [span["name"] for span in spans] == ["step reserve", "step charge", "undo reserve", "run order"]
    assert len({span["context"]["trace_id"] for span in [own, *spans]}) == 1
    assert [span["parent_id"] for span in spans] == [root["context"]["span_id"]] * 3 + [None]
    assert own["parent_id"] == reserve["context"]["span_id"]
    assert root["start_time"] <= reserve["start_time"] < release["end_time"] <= root["end_time"]
    assert charge["attributes"] == {
        "stormsail.saga": "order",
        "stormsail.run_id": "order-1",
        "stormsail.attempt": 2,
        "stormsail.dependency": "payments",
        "stormsail.outcome": "refused",
        "error.type": "RefusedError",
    }
    assert (root["attributes"]["stormsail.status"], root["status"]["status_code"]) == ("undone", "ERROR")
    assert "secret" not in first.stdout + second.stdout


sms = Dependency("sms", breaker=None)


@task(via=sms, give_up_after=60)
async def text() -> None:
    pass


def collecting(sampler=ALWAYS_ON):
    provider, exporter = TracerProvider(sampler, shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return opentelemetry.instrument(tracer_provider=provider), exporter.get_finished_spans


async def test_a_trace_is_sampled_whole_or_not_at_all():
    instrumented, spans = collecting(ParentBasedTraceIdRatio(0.5))
    with instrumented:
        async with Engine("sqlite:///:memory:", sagas=[text]) as engine:
            for _ in range(60):
                await engine.run(text())
    traces = Counter(span.context.trace_id for span in spans())
    assert set(traces.values()) == {2}
    assert 0 < len(traces) < 60


async def test_a_stuck_run_shows_and_ends_in_the_same_trace_once_resumed(clock):
    instrumented, spans = collecting()
    with instrumented:
        async with Engine("sqlite:///:memory:", sagas=[text]) as engine:
            with outage(sms):
                run = await engine.start(text())
                await drain(engine)
            with failing(sms):
                await drain(engine, advance=61)
            await run.resume()
            await drain(engine)
    assert [span.attributes["stormsail.outcome"] for span in spans()[:2]] == ["rejected", "not_sent"]
    assert [span.name for span in spans()[-3:]] == ["stuck text", "step text", "run text"]
    assert len({span.context.trace_id for span in spans()}) == 1
