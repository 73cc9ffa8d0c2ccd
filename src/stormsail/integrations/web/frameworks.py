"""Flask and Django make a 500 of an exception before any outer middleware sees it."""

from __future__ import annotations

from typing import Any

from stormsail.errors import UsageError
from stormsail.integrations.web import replies

_MAX_WRAPPERS = 20


def reach_into(app: Any) -> None:
    """Find the framework behind any other middleware, and have it hand over Stormsail's errors."""
    for _ in range(_MAX_WRAPPERS):
        packages = {kind.__module__.partition(".")[0] for kind in type(app).__mro__}
        if "flask" in packages:
            return _register_with_flask(app)
        if "django" in packages:
            raise UsageError(
                "Django handles errors before this middleware could; add "
                "'stormsail.integrations.web.django.Middleware' to settings.MIDDLEWARE instead"
            )
        app = getattr(app, "__self__", None) or getattr(app, "app", None) or getattr(app, "wsgi_app", None)
    return None


def _register_with_flask(app: Any) -> None:
    def handle(error: Exception) -> Any:
        reply = replies.problem(error)
        if reply is None:
            raise error
        return app.response_class(reply.body, reply.status, reply.headers)

    applications_own = app.error_handler_spec[None][None]
    for kind in replies.HANDLED:
        if kind not in applications_own:
            app.register_error_handler(kind, handle)
