"""`serve(handler)` puts a function behind each framework, set up as the manual says, and gives its `get`."""

import asyncio
import types

import fastapi
import flask
import httpx
import pytest
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import JsonResponse
from django.test import override_settings
from django.urls import path
from werkzeug.middleware.proxy_fix import ProxyFix

from stormsail.integrations.web import ASGIMiddleware, WSGIMiddleware
from stormsail.integrations.web.django import health
from tests.connections.clients import django_settings
from tests.degradation.conftest import no_leftovers, switches_on  # noqa: F401


def wsgi_client(app):
    def get(url, method="GET"):
        with httpx.Client(transport=httpx.WSGITransport(app), base_url="http://testserver") as client:
            return client.request(method, url)

    return get


def asgi_client(app):
    async def get(url, method):
        async def recording(*args):
            try:
                await app(*args)
            except Exception as error:
                escaped.append(error)

        escaped = []
        transport = httpx.ASGITransport(recording)
        async with httpx.AsyncClient(transport=transport, base_url="http://testserver") as client:
            response = await client.request(method, url)
        assert not escaped or response.status_code == 500
        return response

    return lambda url, method="GET": asyncio.run(get(url, method))


def on_fastapi(handler, how):
    async def async_view():
        return handler()

    app = fastapi.FastAPI()
    app.get("/")(async_view if how == "async" else lambda: handler())
    if how == "wrapped":
        return asgi_client(ASGIMiddleware(app, health="/health"))
    if how == "mounted":
        inner, app = app, fastapi.FastAPI()
        app.mount("/", inner)
    if how == "behind-http-middleware":
        app.middleware("http")(lambda request, call_next: call_next(request))
    app.add_middleware(ASGIMiddleware, health="/health")
    return asgi_client(app)


def on_flask(handler, how):
    app = flask.Flask(__name__)
    app.get("/")(lambda: handler())
    if how == "behind-proxy-fix":
        app.wsgi_app = ProxyFix(app.wsgi_app)
        app.errorhandler(Exception)(lambda error: ("oops", 500))
    app.wsgi_app = WSGIMiddleware(app.wsgi_app, health="/health")
    return wsgi_client(app)


def on_django(handler, how):
    async def async_view(request):
        return JsonResponse(handler())

    view = async_view if how.endswith("-async") else lambda request: JsonResponse(handler())
    urls = types.ModuleType("urls")
    urls.urlpatterns = [path("", view), path("health", health)]
    configured = override_settings(
        ROOT_URLCONF=urls,
        ALLOWED_HOSTS=["testserver"],
        MIDDLEWARE=[
            "stormsail.integrations.web.django.Middleware",
            "django.middleware.locale.LocaleMiddleware",
        ],
    )
    with configured:
        get = asgi_client(ASGIHandler()) if how.startswith("asgi") else wsgi_client(WSGIHandler())
    return configured(get)


SETUPS = [
    *[(on_fastapi, how) for how in ("def", "async", "wrapped", "mounted", "behind-http-middleware")],
    *[(on_flask, how) for how in ("plain", "behind-proxy-fix")],
    *[(on_django, how) for how in ("wsgi", "wsgi-async", "asgi", "asgi-async")],
]


@pytest.fixture(params=SETUPS, ids=lambda setup: f"{setup[0].__name__}-{setup[1]}")
def serve(request):
    build, how = request.param
    with django_settings():
        yield lambda handler: build(handler, how)
