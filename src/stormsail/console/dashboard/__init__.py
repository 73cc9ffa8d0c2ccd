"""The dashboard, as an ASGI app."""

from stormsail.errors import UsageError

try:
    from stormsail.console.dashboard.app import Dashboard
except ModuleNotFoundError as missing:
    raise UsageError(
        f"the dashboard needs {missing.name}; install Stormsail with its dashboard extra"
    ) from None

__all__ = ["Dashboard"]
