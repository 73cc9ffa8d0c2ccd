"""Ways to put load on an engine. Each takes a function of a number, and runs it for a range of numbers."""

import asyncio
import statistics
import time
from concurrent.futures import ThreadPoolExecutor


async def rate(run, count, at_a_time=64):
    """Runs a second."""
    numbers = iter(range(count))

    async def client():
        for number in numbers:
            await run(number)

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(at_a_time)))
    return count / (time.perf_counter() - started)


async def latency(run, count):
    """Median seconds, one at a time."""
    times = []
    for number in range(count):
        started = time.perf_counter()
        await run(number)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def rate_on_threads(run, count, threads):
    """Runs a second. As in `rate`, each client takes its next number itself."""
    numbers = iter(range(count))

    def client():
        for number in numbers:
            run(number)

    with ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        for finished in [pool.submit(client) for _ in range(threads)]:
            finished.result()
        return count / (time.perf_counter() - started)
