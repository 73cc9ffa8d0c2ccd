"""Options that several commands take."""

from __future__ import annotations

import getpass
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from stormsail.console.desk import Desk

STORE_VARIABLE = "STORMSAIL_STORE"
DEFAULT_STORE = "sqlite:///stormsail.db"

store = click.option(
    "--store",
    default=DEFAULT_STORE,
    envvar=STORE_VARIABLE,
    show_envvar=True,
    show_default=True,
    metavar="URL",
    help="The store's URL.",
)
fleet = click.option(
    "--fleet",
    envvar="STORMSAIL_FLEET",
    show_envvar=True,
    metavar="URL",
    help="Where guards are shared, if not in the store.",
)
operator = click.option(
    "--as",
    "operator",
    envvar="STORMSAIL_OPERATOR",
    show_envvar=True,
    metavar="NAME",
    help="Who to record. By default, your login.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
limit = click.option(
    "--limit", default=50, type=click.IntRange(1, 1_000_000), metavar="N", help="List at most this many."
)
run = click.argument("run")


def text(flag: str, metavar: str, purpose: str) -> Callable[[Any], Any]:
    """Its value is "" only if it is left out, so that a shell's unset variable cannot widen a command."""

    def refuse_blank(context: click.Context, option: click.Parameter, value: str | None) -> str:
        if value is not None and not value.strip():
            raise click.BadParameter("it is empty; give it a value, or leave the option out")
        return value or ""

    return click.option(flag, metavar=metavar, help=purpose, callback=refuse_blank)


def desk_at(url: str) -> Desk:
    from stormsail.console.desk import Desk

    return Desk(url)


def sender(operator: str | None) -> str:
    from stormsail import validate

    try:
        return validate.name("--as", operator or getpass.getuser())
    except (KeyError, OSError):  # A container's user often has no name.
        return "an operator"
