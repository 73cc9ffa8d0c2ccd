"""A worker on a store with a million finished runs and 100,000 waiting: `python -m benchmarks.scale`.

The store also has a backlog of a saga that the worker does not know. All are copies, made in SQL, of runs
that an engine really wrote. Rounds on the full store alternate with rounds on an empty one.
"""

import asyncio
import contextlib
import multiprocessing
import resource
import sqlite3
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.loads import rate
from benchmarks.sagas import stores
from stormsail import Engine, saga, sleep, step

COPIES = {"finished": 1_000_000, "waiting": 100_000, "unknown": 100_000}
MONTH = 30 * 24 * 3600
ROUNDS = 7
IDLE_SECONDS = 5


@step
async def act(number: int) -> dict:
    return {"number": number, "ok": True}


@saga
async def four(number: int) -> dict:
    for _ in range(4):
        result = await act(number)
    return result


@saga
async def reminder() -> None:
    await act(0)
    await sleep(MONTH)


@saga
async def unknown() -> None:
    await act(0)


async def write_originals(url):
    async with Engine(url, sagas=[four, reminder]) as engine:
        await engine.run(four(0), id="finished")
        await engine.start(reminder(), id="waiting")
    async with Engine(url, sagas=[unknown], work=False) as engine:
        await engine.start(unknown(), id="unknown")


def copy_originals(url):
    if url.startswith("sqlite"):
        connection, prefix = sqlite3.connect(url.removeprefix("sqlite:///")), "stormsail_"
    else:
        import psycopg

        connection, prefix = psycopg.connect(url, autocommit=True), "stormsail."
    same = "saga, token, status, phase, version, problem, waits, answer, arguments"
    with contextlib.closing(connection):
        for original, count in COPIES.items():
            [(last,)] = connection.execute(f"SELECT max(number) FROM {prefix}runs")
            age = f"{2 * MONTH * 1000} - n"
            connection.execute(
                "WITH RECURSIVE copies (n) AS "
                f"(SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {count}) "
                f"INSERT INTO {prefix}runs (id, wake_at, created_at, updated_at, {same}) "
                f"SELECT token || '-' || (10000000 + n), wake_at - n, created_at - ({age}), "
                f"updated_at - ({age}), {same} "
                f"FROM copies, (SELECT * FROM {prefix}runs WHERE id = '{original}' LIMIT 1) AS original"
            )
            connection.execute(
                f"INSERT INTO {prefix}log SELECT copies.number, position, records "
                f"FROM {prefix}runs AS copies CROSS JOIN {prefix}log AS entries WHERE copies.number > {last} "
                f"AND entries.run = (SELECT number FROM {prefix}runs WHERE id = '{original}') ORDER BY 1, 2"
            )
        connection.commit()
        if not url.startswith("sqlite"):  # A store that grew over months would have had these long ago.
            connection.execute("VACUUM ANALYZE")
            connection.execute("CHECKPOINT")


async def throughput(url):
    async with Engine(url, sagas=[four, reminder]) as engine:
        await rate(lambda number: engine.run(four(number)), 300)
        return await rate(lambda number: engine.run(four(number)), 2500)


async def seconds_for_each_run(engine, goes_on):
    times = []
    while goes_on(times):
        started = time.perf_counter()
        await engine.run(four(0))
        times.append(time.perf_counter() - started)
        await asyncio.sleep(0.01)
    return times


async def measure(full, empty):
    rounds = [(await throughput(full), await throughput(empty)) for _ in range(ROUNDS)]
    async with Engine(full, sagas=[four, reminder]) as engine:
        await asyncio.sleep(2)
        used = time.process_time()
        await asyncio.sleep(IDLE_SECONDS)
        idle = (time.process_time() - used) / IDLE_SECONDS
        calm = await seconds_for_each_run(engine, lambda times: len(times) < 100)
        started = time.perf_counter()
        pruning = asyncio.create_task(engine.prune(MONTH))
        busy = await seconds_for_each_run(engine, lambda _: not pruning.done())
        assert await pruning == COPIES["finished"]
        pruned_in = time.perf_counter() - started
        assert await engine.get("unknown").status() == "pending"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return rounds, idle, peak, calm, busy, pruned_in


def measure_as_worker(full, empty):
    return asyncio.run(measure(full, empty))


def report(store, rounds, idle, peak, calm, busy, pruned_in):
    full, empty = (statistics.median(rates) for rates in zip(*rounds, strict=True))
    share = statistics.median(on_full / on_empty for on_full, on_empty in rounds)
    p99 = statistics.quantiles(busy, n=100)[-1]
    rows = [
        (
            f"throughput is {share:.0%} of an empty store's ({full:,.0f}/s, {empty:,.0f}/s)",
            "80%",
            share >= 0.8,
        ),
        (f"the worker's peak memory is {peak:.0f} MB", "200 MB", peak < 200),
        (f"idle, it uses {idle:.2%} of a core", "1%", idle < 0.01),
        (f"while pruning, p99 of a new run is {p99 * 1000:.0f} ms", "250 ms", p99 < 0.25),
    ]
    for finding, target, met in rows:
        print(f"{f'{store}: {finding}':<80}{target:>8}  {'met' if met else 'MISSED'}")
    print(
        f"{store}: pruning took {pruned_in:.0f} s; a new run's median went from "
        f"{statistics.median(calm) * 1000:.1f} ms to {statistics.median(busy) * 1000:.1f} ms, "
        f"and the slowest took {max(busy) * 1000:.0f} ms",
        flush=True,
    )
    return all(met for _, _, met in rows)


def main():
    print(f"{'A million finished runs, 100,000 waiting and 100,000 of an unknown saga':<80}{'Target':>8}")
    all_met = True
    for store, fresh_database in stores():
        with fresh_database() as full, fresh_database() as empty:
            asyncio.run(write_originals(full))
            copy_originals(full)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                all_met &= report(store, *process.submit(measure_as_worker, full, empty).result())
    return all_met


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
