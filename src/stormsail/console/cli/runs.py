"""Commands that read and steer runs and locks."""

import shlex
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from stormsail import clock
from stormsail.console.cli import options, output
from stormsail.console.cli.options import desk_at, sender
from stormsail.console.cli.output import State
from stormsail.console.errors import InputError
from stormsail.console.wording import duration, parse_duration, relative

if TYPE_CHECKING:
    from stormsail.console.timeline import RunDetail
    from stormsail.console.views import RunView
    from stormsail.store.inspection import Claim, LockLine
    from stormsail.store.listing import RunFilter

_saga = options.text("--saga", "NAME", "Only runs of this saga or task.")
_search = options.text("--search", "TEXT", "Part of the id, or of why it is stuck.")
_since = options.text("--since", "AGE", "Only runs started within 15m, 12h, 7d...")


def _filter(statuses: Iterable[str], saga: str, search: str, since: str) -> "RunFilter":
    from stormsail.console.desk import run_filter

    return run_filter(statuses, saga, search, parse_duration(since, "--since") if since else None)


@click.command()
@click.option("--status", multiple=True, metavar="A,B", help="Only these statuses, such as stuck,undoing.")
@_saga
@_search
@_since
@options.limit
@click.option("--after", default="", metavar="PLACE", help="Go on from an earlier list's end.")
@click.option("--thorough", is_flag=True, help="Search inside every id, however long that takes.")
@options.as_json
@options.store
def runs(
    status: tuple[str, ...],
    saga: str,
    search: str,
    since: str,
    limit: int,
    after: str,
    thorough: bool,
    as_json: bool,
    store: str,
) -> None:
    """List runs: the stuck ones, then the newest."""
    page = desk_at(store).runs(_filter(status, saga, search, since), limit, after, thorough=thorough)
    if as_json:
        output.json(page)
        return
    if page.runs:
        _print_runs(page.runs)
    if page.next and len(page.runs) < limit:
        output.note(
            "The search paused: older runs may have the text inside their ids. "
            f"To go on add --after {page.next}, or --thorough to search them all"
        )
    elif page.next:
        output.note(f"There are more; add --after {page.next}")
    elif not page.runs:
        output.note("No runs match.")


def _print_runs(listed: "list[RunView]") -> None:
    now = clock.active.wall()
    output.table(
        ["RUN", "SAGA", "STATUS", "STARTED", "WHY"],
        ([r.id, r.saga, State(r.status), relative(r.started.timestamp(), now), r.reason] for r in listed),
    )


@click.command()
@options.run
@options.as_json
@options.store
def show(run: str, as_json: bool, store: str) -> None:
    """Show a run's timeline, locks and what it waits for."""
    detail = desk_at(store).run(run)
    if as_json:
        output.json(detail)
        return
    _print_summary(detail)
    output.say()
    output.table(
        ["TIME (UTC)", "AFTER", "WHAT", "EVENT", "ATTEMPTS", "DETAIL"],
        (
            [
                f"{entry.at:%Y-%m-%d %H:%M:%S}",
                duration((entry.at - detail.run.started).total_seconds()),
                f"{entry.kind} {entry.name}",
                State(entry.event),
                entry.attempts or "",
                entry.detail,
            ]
            for entry in detail.history
        ),
        whole=True,
    )
    if detail.locks:
        output.say()
        _print_locks(detail.locks)


def _print_summary(detail: "RunDetail") -> None:
    run = detail.run
    output.say(f"Run {run.id} of {run.saga} is", State(run.status))
    quoted = "-- " * run.id.startswith("-") + shlex.quote(run.id)  # Or it would be read as an option.
    facts = [
        ("Problem", run.reason if run.status == "stuck" else None),
        *(("Now", wait) for wait in detail.waits or [run.reason] * (run.status == "pending")),
        ("Result", detail.result),
        ("Error", detail.error),
        ("Deadline", detail.deadline and f"{detail.deadline:%Y-%m-%d %H:%M:%S} UTC"),
        ("Try again", run.status == "stuck" and f"stormsail retry {quoted}"),
        ("Done by hand", run.failed_step and f"stormsail settle {quoted}"),
    ]
    for label, fact in facts:
        if fact:
            output.say(f"  {label + ':':<13}", fact)


@click.command()
@click.option("--search", default="", metavar="TEXT", help="Part of the key.")
@options.limit
@options.as_json
@options.store
def locks(search: str, limit: int, as_json: bool, store: str) -> None:
    """List locks, with their holders and waiters."""
    found = desk_at(store).locks(search, limit + 1)
    if as_json:
        output.json({"locks": found[:limit], "more": len(found) > limit})
    elif found:
        _print_locks(found[:limit])
        if len(found) > limit:
            output.note("There are more; raise --limit, or use --search")
    else:
        output.note("No locks match." if search else "No locks are held.")


def _print_locks(lines: "list[LockLine]") -> None:
    def names(claims: "list[Claim]", total: int) -> str:
        shown = [f"{c.run} ({c.status}{', shared' * c.shared})" for c in claims[:3]]
        return ", ".join(shown + [f"{total - 3:,} more"] * (total > 3))

    output.table(
        ["LOCK", "HELD BY", "WAITING, IN ORDER"],
        ([k.key, names(k.holders, k.holder_count), names(k.waiters, k.waiter_count)] for k in lines),
    )


@click.command()
@options.run
@options.operator
@options.store
def cancel(run: str, operator: str | None, store: str) -> None:
    """Stop a run before its pivot, and undo its steps."""
    output.say(desk_at(store).cancel(run, sender(operator)))


@click.command()
@options.run
@click.argument("name")
@click.argument("value", default="null")
@click.option("--id", help="A signal with this id is sent only once.")
@options.operator
@options.store
def signal(run: str, name: str, value: str, id: str | None, operator: str | None, store: str) -> None:
    """Send a signal to a run. Its VALUE is JSON."""
    output.say(desk_at(store).signal(run, name, value, id, sender(operator)))


@click.command()
@click.argument("run", metavar="[RUN]", required=False)
@click.option("--all", "every", is_flag=True, help="Every stuck run that matches.")
@_saga
@_search
@_since
@options.operator
@options.store
def retry(
    run: str | None, every: bool, saga: str, search: str, since: str, operator: str | None, store: str
) -> None:
    """Let a stuck run, or all that match, try again."""
    if run is not None and not (every or saga or search or since):
        output.say(desk_at(store).retry(run, sender(operator)))
    elif run is None and every:
        output.say(desk_at(store).retry_all(_filter([], saga, search, since), sender(operator)))
    else:
        raise InputError("give either one run's id, or --all with any of --saga, --search and --since")


@click.command()
@options.run
@click.option("--result", default="null", metavar="JSON", help="What the step would have returned.")
@options.operator
@options.store
def settle(run: str, result: str, operator: str | None, store: str) -> None:
    """Take a stuck run's failed step as done by hand."""
    output.say(desk_at(store).settle(run, result, None, sender(operator)))


COMMANDS = (runs, show, locks, cancel, signal, retry, settle)
