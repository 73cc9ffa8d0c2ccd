"""Commands that read and steer the fleet's dependencies and features."""

from typing import TYPE_CHECKING

import click

from stormsail import clock
from stormsail.console.cli import options, output
from stormsail.console.cli.options import desk_at, sender
from stormsail.console.cli.output import State
from stormsail.console.wording import counted, duration, relative

if TYPE_CHECKING:
    from stormsail.console.fleet_desk import FleetDesk

_name = click.argument("name", metavar="DEPENDENCY")

_NOBODY = "No live worker reports any. Workers join with stormsail.fleet.share(url); see also --fleet."


def _fleet_at(fleet: str | None, store: str) -> "FleetDesk":
    from stormsail.console.fleet_desk import FleetDesk

    return FleetDesk(fleet or store)


@click.command()
@options.as_json
@options.store
@options.fleet
def status(as_json: bool, store: str, fleet: str | None) -> None:
    """Say what is down, what it affects, and what is stuck."""
    desk, load = _fleet_at(fleet, store), desk_at(store).workload()
    known = desk.dependencies()
    down = [view.name for view in known if view.state != "closed"]
    off = [view.name for view in desk.features() if not view.available]
    if as_json:
        output.json({"dependencies": len(known), "down": down, "degraded": off, "runs": load})
        return
    output.say(
        "Down:    ", ", ".join(down) or (f"none of {len(known)}" if known else "unknown; no worker reports")
    )
    output.say("Degraded:", ", ".join(off) or ("no feature" if known else "unknown"))
    output.say("Stuck:   ", counted(load.unfinished["stuck"], "run"))
    output.say(
        "Others:  ", ", ".join(f"{n:,} {name}" for name, n in load.unfinished.items() if name != "stuck")
    )
    late = f"; {counted(load.backlog, 'run')} due, for up to {duration(load.backlog_seconds)}"
    output.say("Workers: ", f"{load.workers}{late if load.backlog else ''}")


@click.command()
@options.as_json
@options.store
@options.fleet
def dependencies(as_json: bool, store: str, fleet: str | None) -> None:
    """List the fleet's dependencies, and their last minute."""
    from stormsail.console.fleet_desk import explain, last_minute

    views = _fleet_at(fleet, store).dependencies()
    if as_json:
        output.json({"dependencies": views})
    elif not views:
        output.note(_NOBODY)
    else:
        output.table(
            ["DEPENDENCY", "STATE", "WORKERS", "CALLS/S", "FAILED", "REJECTED", "P99", "IN FLIGHT", "WHY"],
            (
                [
                    view.name,
                    State(view.state),
                    view.workers,
                    f"{lately.rate:.1f}",
                    f"{lately.failed_share:.1%}",
                    lately.rejected,
                    "-" if lately.p99 is None else duration(lately.p99),
                    "-" if view.slots is None else view.slots_in_use,
                    explain(view),
                ]
                for view, lately in zip(views, map(last_minute, views), strict=True)
            ),
        )


@click.command()
@_name
@options.operator
@options.store
@options.fleet
def force_open(name: str, operator: str | None, store: str, fleet: str | None) -> None:
    """Hold a breaker open in every worker."""
    output.say(_fleet_at(fleet, store).force_open(name, sender(operator)))


@click.command()
@_name
@options.operator
@options.store
@options.fleet
def release(name: str, operator: str | None, store: str, fleet: str | None) -> None:
    """Close a breaker, whatever opened it."""
    output.say(_fleet_at(fleet, store).release(name, sender(operator)))


@click.command()
@_name
@options.as_json
@options.store
@options.fleet
def advise(name: str, as_json: bool, store: str, fleet: str | None) -> None:
    """Work out a bulkhead size and a timeout."""
    from stormsail.console.advice import advise

    advice = advise(_fleet_at(fleet, store).dependency(name))
    if as_json:
        output.json(advice)
        return
    output.say(f"{name} has lately had {advice.basis}.")
    for setting, now, working in (
        (
            f"Bulkhead({advice.bulkhead}) {advice.bulkhead_scope}",
            advice.bulkhead_now,
            advice.bulkhead_working,
        ),
        (f"timeout={advice.timeout:g}", advice.timeout_now, advice.timeout_working),
    ):
        output.say()
        output.say(setting, "(now none)" if now is None else f"(now {now:g})")
        for line in working:
            output.say(" ", line)


@click.command()
@options.as_json
@options.store
@options.fleet
def features(as_json: bool, store: str, fleet: str | None) -> None:
    """List features, and why any is off."""
    views = _fleet_at(fleet, store).features()
    if as_json:
        output.json({"features": views})
    elif not views:
        output.note(_NOBODY)
    else:
        output.table(
            ["FEATURE", "STATE", "NEEDS", "WHY"],
            (
                [v.name, State("on" if v.available else "off"), ", ".join(v.needs), v.reason or ""]
                for v in views
            ),
        )


@click.command()
@click.argument("feature")
@click.argument("position", metavar="on|off")
@options.operator
@options.store
@options.fleet
def switch(feature: str, position: str, operator: str | None, store: str, fleet: str | None) -> None:
    """Switch a feature off, or back on, in every worker."""
    output.say(_fleet_at(fleet, store).switch(feature, position.lower(), sender(operator)))


@click.command()
@options.as_json
@options.store
@options.fleet
def actions(as_json: bool, store: str, fleet: str | None) -> None:
    """List who did what to breakers and features."""
    views, now = _fleet_at(fleet, store).actions(), clock.active.wall()
    if as_json:
        output.json({"actions": views})
    else:
        output.table(["WHEN", "WHO", "WHAT"], ([relative(v.at, now), v.sender, v.what] for v in views))


COMMANDS = (status, dependencies, force_open, release, advise, features, switch, actions)
