"""A WSGI application for gunicorn."""

import os

from stormsail import Dependency
from stormsail.integrations import prometheus

prometheus.instrument()
payments = Dependency("payments")
pay = payments.guard(os.getpid)
pay()  # With --preload this is before the fork, and must be counted once.


def app(environ, start_response):
    if environ["PATH_INFO"] == "/metrics":
        body, content_type = prometheus.exposition()
    else:
        body, content_type = str(pay()).encode(), "text/plain"
        if environ["PATH_INFO"] == "/trip":
            payments.force_open()
    start_response("200 OK", [("Content-Type", content_type)])
    return [body]
