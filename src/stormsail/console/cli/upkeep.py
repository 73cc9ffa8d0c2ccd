"""Commands that look after a store, and the one that serves the dashboard."""

import os
from typing import Annotated

import typer

from stormsail.console.cli import output
from stormsail.console.cli.options import DEFAULT_STORE, AsJson, Fleet, Operator, Store, desk_at, sender
from stormsail.console.wording import counted, parse_duration


def dashboard(
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8642,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name for it in URLs, besides localhost.")
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Offer no actions.")] = False,
    operator: Operator = None,
    store: Store = DEFAULT_STORE,
    fleet: Fleet = None,
) -> None:
    """Serve the dashboard, and print its private link."""
    from stormsail.console.dashboard.server import Server

    desk_at(store).workload()  # A wrong URL is better told here than on the first page.
    # Not an option, since anyone on the machine can read a command's arguments.
    token = os.environ.get("STORMSAIL_DASHBOARD_TOKEN")
    server = Server(store, fleet, host, port, allow_host or [], token, sender(operator), read_only)
    if not server.on_loopback:
        output.note("This is plain HTTP, and other machines can reach it. Put TLS in front of it.")
    output.note("The dashboard is at this link, until Ctrl-C. Whoever has its token can use it.")
    output.say(server.address if token else server.link)
    server.serve()


def migrate(store: Store = DEFAULT_STORE) -> None:
    """Create a store, or bring it up to this version."""
    desk = desk_at(store)
    desk.migrate()
    output.say(f"{desk.database} is up to date.")


def prune(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="How long ago they ended, such as 30d.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count them, and delete nothing.")] = False,
    as_json: AsJson = False,
    store: Store = DEFAULT_STORE,
) -> None:
    """Delete old runs that are completed or undone."""
    desk, age = desk_at(store), parse_duration(older_than, "--older-than")
    count = desk.count_finished(age)
    if not dry_run:
        with output.progress("Pruning", count) as advance:
            count = 0
            for deleted in desk.prune(age):
                count += deleted
                advance(deleted, "Pruning")
    if as_json:
        output.json({"runs": count, "deleted": not dry_run})
    else:
        verb = "Would delete" if dry_run else "Deleted"
        output.say(f"{verb} {counted(count, 'run')} that ended over {older_than} ago.")


COMMANDS = (dashboard, migrate, prune)
