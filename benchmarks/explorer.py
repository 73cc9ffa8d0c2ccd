"""How many schedules `explore` tries in a second, for two four-step sagas on state in memory."""

from rich.console import Console
from rich.table import Table

from stormsail.sagas import saga, step
from stormsail.testing.explorer import Scenario, explore_blocking

TARGET = 500
ROUNDS = 15
INTERLEAVINGS = 70  # Of two sequences of four.

counts = {}


@step
async def count(name: str) -> None:
    counts[name] = counts.get(name, 0) + 1


@saga
async def four_steps() -> None:
    for name in "abcd":
        await count(name)


def scenario():
    counts.clear()
    return Scenario([four_steps(), four_steps()], observe=lambda: counts)


def main():
    # Each search is timed whole, with its set-up and its serial orders.
    reports = [explore_blocking(scenario) for _ in range(ROUNDS)]
    if any((report.schedules, report.complete) != (INTERLEAVINGS, True) for report in reports):
        raise RuntimeError(f"a search did not try each interleaving once: {reports}")
    rate = sorted(report.schedules / report.seconds for report in reports)[ROUNDS // 2]
    table = Table("Work", "Schedules a second", "Target", "Met", title="The explorer")
    table.add_row(
        "Two four-step sagas, in memory", f"{rate:,.0f}", f"{TARGET}", "yes" if rate >= TARGET else "no"
    )
    Console().print(table)
    return rate >= TARGET


if __name__ == "__main__":
    raise SystemExit(not main())
