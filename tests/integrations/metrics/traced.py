"""A process that traces one run, prints each span as JSON, and with "crash" dies in its second step."""

import asyncio
import os
import sys

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from opentelemetry.trace import get_tracer, set_tracer_provider

from stormsail import Dependency, Engine, RefusedError, saga, step
from stormsail.integrations import opentelemetry


@step
def reserve(card: str) -> str:
    with get_tracer("shop").start_as_current_span("the application's own"):
        return f"{card}-reserved"


@reserve.undo
async def release(result: str | None, card: str) -> None:
    pass


@step(via=Dependency("payments"))
async def charge(card: str) -> None:
    if "crash" in sys.argv:
        os._exit(9)
    raise RefusedError(f"{card} was declined")


@saga
async def order(card: str) -> None:
    await reserve(card)
    await charge(card)


async def main() -> None:
    opentelemetry.instrument()
    provider = TracerProvider()
    exporter = ConsoleSpanExporter(formatter=lambda span: span.to_json(indent=None) + "\n")
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    set_tracer_provider(provider)
    async with Engine(sys.argv[1], sagas=[order]) as engine:
        await asyncio.gather(engine.run(order("secret"), id="order-1"), return_exceptions=True)


if __name__ == "__main__":
    asyncio.run(main())
