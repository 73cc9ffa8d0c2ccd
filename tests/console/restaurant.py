"""The restaurant example, with its guards shared through its store."""

import os
from contextlib import asynccontextmanager, closing

from examples.restaurant import api
from stormsail.fleet import share


def create_app():
    @asynccontextmanager
    async def lifespan(app):
        async with api.lifespan(app) as state:
            with closing(share(f"sqlite:///{os.environ['RESTAURANT_DB']}?shared=true")):
                yield state

    app = api.create_app()
    app.router.lifespan_context = lifespan
    return app
