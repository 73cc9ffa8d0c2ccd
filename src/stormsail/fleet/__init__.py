"""Breakers, limits and switches that many processes share."""

from typing import TYPE_CHECKING, Any

from stormsail.fleet.operator import Operator, UnknownNameError

if TYPE_CHECKING:
    from stormsail.fleet.sharing import Fleet, share

__all__ = ["Fleet", "Operator", "UnknownNameError", "share"]


def __getattr__(name: str) -> Any:
    # An operator's command starts sooner without a worker's parts.
    if name not in ("Fleet", "share"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from stormsail.fleet import sharing

    return getattr(sharing, name)
