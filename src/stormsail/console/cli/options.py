"""Options that several commands take."""

from __future__ import annotations

import getpass
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from stormsail.console.desk import Desk

STORE_VARIABLE = "STORMSAIL_STORE"
DEFAULT_STORE = "sqlite:///stormsail.db"

Store = Annotated[str, typer.Option(envvar=STORE_VARIABLE, metavar="URL", help="The store's URL.")]
Fleet = Annotated[
    str | None,
    typer.Option(
        envvar="STORMSAIL_FLEET", metavar="URL", help="Where guards are shared, if not in the store."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]
Limit = Annotated[int, typer.Option(min=1, max=1_000_000, metavar="N", help="List at most this many.")]
Operator = Annotated[
    str | None,
    typer.Option(
        "--as", envvar="STORMSAIL_OPERATOR", metavar="NAME", help="Who to record. By default, your login."
    ),
]


def desk_at(url: str) -> Desk:
    from stormsail.console.desk import Desk

    return Desk(url)


def sender(operator: str | None) -> str:
    from stormsail import validate

    try:
        return validate.name("--as", operator or getpass.getuser())
    except (KeyError, OSError):  # A container's user often has no name.
        return "an operator"
