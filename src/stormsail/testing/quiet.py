"""Whether an engine has come to rest: nothing more happens until time passes or a caller acts."""

from __future__ import annotations

import asyncio

from stormsail.sagas.worker import Worker
from stormsail.testing.clock import FakeClock

# Word of a timer or a commit takes a few turns of the loop to reach whoever acts on it.
CALM_TURNS = 20
POLL_SECONDS = 0.0005


def busy_with(worker: Worker) -> str | None:
    """What the worker is doing, in words. A step that waits for the fake clock is doing nothing."""
    if not worker.settled:
        return "its store"
    waiting = worker.clock.waiting_steps() if isinstance(worker.clock, FakeClock) else []
    parked = {step._identity[:2] for step in waiting}
    for execution in list(worker._executions):
        if execution._stragglers:
            return f"a timed-out function of run {execution.run.id!r}"
        for attempt in list(execution._attempts.values()):
            if not attempt.ended and attempt.context._identity not in parked:
                return f"{attempt.command.kind} {attempt.context.name!r} of run {execution.run.id!r}"
    return None


def is_housekeeping(worker: Worker, task: asyncio.Task[object] | None) -> bool:
    return task is worker._pruner


async def come_to_rest(worker: Worker, timeout: float) -> None:
    """`timeout` is in real seconds."""
    give_up_at = worker.loop.time() + timeout
    calm = 0
    while calm < CALM_TURNS:
        doing = busy_with(worker)
        calm = 0 if doing else calm + 1
        if doing and worker.loop.time() > give_up_at:
            raise TimeoutError(
                f"the engine was still busy with {doing} after {timeout:g} s of real time; let it end before "
                "drain, or give drain a longer timeout="
            )
        await asyncio.sleep(POLL_SECONDS if doing and not _in_memory_work(worker) else 0)


def _in_memory_work(worker: Worker) -> bool:
    return worker.store.database.in_memory and not worker.settled
