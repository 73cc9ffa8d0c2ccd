"""Options that several commands take."""

from __future__ import annotations

import getpass
from typing import TYPE_CHECKING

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


def desk_at(url: str) -> Desk:
    from stormsail.console.desk import Desk

    return Desk(url)


def sender(operator: str | None) -> str:
    from stormsail import validate

    try:
        return validate.name("--as", operator or getpass.getuser())
    except (KeyError, OSError):  # A container's user often has no name.
        return "an operator"
