"""Sagas of other shapes and sizes: `python -m benchmarks.shapes`.

Each is timed once at full size and ten times at a tenth, half before and half after, so that checkpoints,
garbage collection and a slow spell of the disk fall on both alike. The larger may take ten times as long,
plus a fifth for noise.
"""

import asyncio
import contextlib
import statistics
import subprocess
import sys
import time

from benchmarks.loads import rate
from benchmarks.sagas import act, stores
from stormsail import Engine, RefusedError, lock, receive, saga, step

LINEAR = 12
LOCK_COST = 0.25
LOCK_ROUNDS = 7
IMPORT_MS = 60

plain = step(act)
undoable = step(act, name="undoable")
hanging = None  # A list, while `maybe_hang` should hang.


@undoable.undo
async def take_back(result, number):
    pass


@step
async def echo(text: str) -> str:
    return text


@step
async def maybe_hang() -> None:
    if hanging is not None:
        hanging.append(None)
        await asyncio.Event().wait()


@saga
async def steps(count: int, key: str = "") -> None:
    if key:
        await lock(key, wait=3600)
    for number in range(count):
        await plain(number)


@saga
async def undone(count: int) -> None:
    for number in range(count):
        await undoable(number)
    raise RefusedError


@saga
async def parallel(count: int) -> None:
    await asyncio.gather(*map(plain, range(count)))


@saga
async def carry(text: str) -> int:
    for _ in range(4):
        text = await echo(text)
    return len(text)


@saga
async def holder() -> None:
    await lock("hot")
    await receive("go")


@saga
async def interrupted() -> None:
    await plain(1)
    await maybe_hang()
    await plain(2)


SAGAS = (steps, undone, parallel, carry, holder, interrupted)


async def finish(engine, call):
    with contextlib.suppress(RefusedError):
        await engine.run(call)


async def timed(awaitable):
    started = time.perf_counter()
    await awaitable
    return time.perf_counter() - started


def one_run(make_call):
    return lambda engine, size: timed(finish(engine, make_call(size)))


def many_runs(make_call):
    return lambda engine, size: timed(rate(lambda _: finish(engine, make_call()), size))


async def waiters(engine, size):
    first = await engine.start(holder())
    runs = await asyncio.gather(*(engine.start(steps(1, "hot")) for _ in range(size)))
    while await runs[-1].status() != "waiting":
        pass
    return await timed(asyncio.gather(first.send("go"), *(run.result() for run in runs)))


async def recovery(engine, size):
    global hanging
    await engine.close()
    hanging = []
    async with engine.copy(concurrency=size, drain=0) as doomed:
        runs = await asyncio.gather(*(doomed.start(interrupted()) for _ in range(size)))
        while len(hanging) < size:
            await asyncio.sleep(0.01)
    hanging = None

    async def recover():
        await engine.open()
        await engine.get(runs[-1].id).result()
        await engine.close()  # Which waits for the rest.

    seconds = await timed(recover())
    await engine.open()
    assert set(await asyncio.gather(*(engine.get(run.id).wait() for run in runs))) == {"completed"}
    return seconds


SHAPES = {
    "runs of 4 steps, undone": (500, many_runs(lambda: undone(4))),
    "runs of 4 parallel steps": (500, many_runs(lambda: parallel(4))),
    "steps in one run": (1000, one_run(steps)),
    "steps in one run, undone": (1000, one_run(undone)),
    "parallel steps in one run": (1000, one_run(parallel)),
    "bytes through 4 steps": (100_000, one_run(lambda size: carry("x" * size))),
    "waiters for one key": (100, waiters),
    "runs recovered": (1000, recovery),
}


async def lock_cost(engine):
    costs = []
    for _ in range(LOCK_ROUNDS):
        without = await rate(lambda _: engine.run(steps(4)), 2000)
        costs.append(1 - await rate(lambda number: engine.run(steps(4, f"key:{number}")), 2000) / without)
    return statistics.median(costs)


def report(work, figure, met):
    print(f"{work:<48}{figure:<46}{'met' if met else 'MISSED'}", flush=True)
    return met


async def measure(store, url):
    met = []
    async with Engine(url, sagas=SAGAS) as engine:
        cost = await lock_cost(engine)
        met.append(
            report(f"{store}, one uncontended lock", f"costs {cost:.0%} of throughput", cost <= LOCK_COST)
        )
        for work, (size, time_it) in SHAPES.items():
            times = [await time_it(engine, size * factor) for factor in [*[1] * 5, 10, *[1] * 5]]
            large = times.pop(5)
            small = statistics.mean(times)
            figure = f"{large * 1000:>7,.0f} ms, {large / small:.1f}x the time of a tenth"
            met.append(report(f"{store}, {size * 10:,} {work}", figure, large / small <= LINEAR))
    return all(met)


def import_ms():
    code = "import time; t = time.perf_counter(); import stormsail; print(time.perf_counter() - t)"
    return 1000 * statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9)
    )


def main():
    milliseconds = import_ms()
    met = [report("import stormsail", f"{milliseconds:>7.0f} ms", milliseconds < IMPORT_MS)]
    for store, fresh_database in stores():
        with fresh_database() as url:
            met.append(asyncio.run(measure(store, url)))
    return all(met)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
