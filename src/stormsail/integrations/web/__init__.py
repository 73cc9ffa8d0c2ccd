"""Middleware that reports what degraded and answers 503 or 409 for Stormsail's errors.

Django's is in `stormsail.integrations.web.django`, so that importing this package loads no framework.
"""

from stormsail.integrations.web.asgi import ASGIMiddleware
from stormsail.integrations.web.replies import HEADER
from stormsail.integrations.web.wsgi import WSGIMiddleware

__all__ = ["HEADER", "ASGIMiddleware", "WSGIMiddleware"]
