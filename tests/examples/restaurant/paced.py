"""The restaurant's API on a clock that its test moves, so that no stall uses up a timeout or a cool-down."""

import asyncio
import time

from starlette.responses import Response

from examples.restaurant import api, deployment
from stormsail.testing import FakeClock

# Time moves quickly while a test waits, so a provider that is to answer needs no limit that is near.
PATIENT = "1000h"


def create_app():
    async def advance(request):
        clock.advance(request.path_params["seconds"])
        return Response()

    clock = FakeClock().__enter__()
    app = api.create_app()
    app.add_route("/advance/{seconds:float}", advance)
    return app


def deployed(folder, **environment):
    return deployment.deployed(
        folder, f"{__name__}:create_app", STORMSAIL_PAYMENTS__TIMEOUT=PATIENT, **environment
    )


async def advance(restaurant, seconds):
    (await restaurant.get(f"/advance/{seconds}")).raise_for_status()


async def eventually(restaurant, condition):
    """Moves the clock until the condition holds, and no further."""
    give_up_at = time.monotonic() + 60
    while not await condition():
        if time.monotonic() > give_up_at:
            return False
        await advance(restaurant, 0.5)
        await asyncio.sleep(0.01)
    return True
