"""The `stormsail` command. Each command imports what it needs as it runs, so that all start quickly."""

from __future__ import annotations

import typer

from stormsail.console.cli import guards, launch, output, runs, upkeep
from stormsail.errors import RunNotFoundError, StoreError, StormsailError

_EPILOG = """Exit codes: 0 done; 1 a run did not complete, or the action does not apply; 2 bad input;
3 the store cannot be used; 4 no such run."""


def build() -> typer.Typer:
    app = typer.Typer(
        help="See and steer Stormsail's runs, locks, dependencies and features.",
        epilog=_EPILOG,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for command in (*runs.COMMANDS, *guards.COMMANDS, *launch.COMMANDS, *upkeep.COMMANDS):
        app.command()(command)
    return app


def _exit_code(error: StormsailError) -> int:
    if isinstance(error, RunNotFoundError):
        return 4
    if isinstance(error, StoreError):
        return 3
    return 2 if isinstance(error, ValueError | TypeError | LookupError) else 1


def main(arguments: list[str] | None = None) -> None:
    try:
        build()(arguments, prog_name="stormsail")
    except StormsailError as error:
        output.complain(error)
        raise SystemExit(_exit_code(error)) from None
