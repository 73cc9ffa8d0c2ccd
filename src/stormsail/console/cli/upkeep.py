"""Commands that look after a store, and the one that serves the dashboard."""

import os

import click

from stormsail.console.cli import options, output
from stormsail.console.cli.options import desk_at, sender
from stormsail.console.wording import counted, parse_duration


@click.command()
@click.option("--port", default=8642, type=click.IntRange(0, 65535), metavar="N", help="0 takes a free one.")
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Where to listen.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="A name for it in URLs, besides localhost.")
@click.option("--read-only", is_flag=True, help="Offer no actions.")
@options.operator
@options.store
@options.fleet
def dashboard(
    port: int,
    host: str,
    allow_host: tuple[str, ...],
    read_only: bool,
    operator: str | None,
    store: str,
    fleet: str | None,
) -> None:
    """Serve the dashboard, and print its private link."""
    from stormsail.console.dashboard.server import Server

    desk_at(store).workload()  # A wrong URL is better told here than on the first page.
    # Not an option, since anyone on the machine can read a command's arguments.
    token = os.environ.get("STORMSAIL_DASHBOARD_TOKEN")
    server = Server(store, fleet, host, port, allow_host, token, sender(operator), read_only)
    if not server.on_loopback:
        output.note("This is plain HTTP, and other machines can reach it. Put TLS in front of it.")
    output.note("The dashboard is at this link, until Ctrl-C. Whoever has its token can use it.")
    output.say(server.address if token else server.link)
    server.serve()


@click.command()
@options.store
def migrate(store: str) -> None:
    """Create a store, or bring it up to this version."""
    desk = desk_at(store)
    desk.migrate()
    output.say(f"{desk.database} is up to date.")


@click.command()
@click.option("--older-than", required=True, metavar="AGE", help="How long ago they ended, such as 30d.")
@click.option("--dry-run", is_flag=True, help="Count them, and delete nothing.")
@options.as_json
@options.store
def prune(older_than: str, dry_run: bool, as_json: bool, store: str) -> None:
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
