"""What a search replaces while it lasts, so that the tasks and threads that a step starts are steered too."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import socket
import sys
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stormsail.guards import Retry
from stormsail.testing.explorer import postgres
from stormsail.testing.explorer.drivers import CALLS, switching
from stormsail.testing.explorer.strands import LoopStrand, ThreadStrand, current_strand
from stormsail.threads import ThreadPool


def _pool_submit(submit: Any) -> Any:
    def steered(pool: ThreadPool, job: Callable[[], object]) -> Any:
        if (strand := current_strand()) is not None:
            job = functools.partial(ThreadStrand(strand, awaited=False).run, job)
        return submit(pool, job)

    return steered


def _executor_submit(submit: Any) -> Any:
    def steered(executor: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        strand = current_strand()
        # A pause on an executor's only thread would stop every other step that uses it.
        # Only a new connection looks its host up, so that must not count as a move.
        if strand is None or executor._max_workers == 1 or function is socket.getaddrinfo:
            return submit(executor, function, *args, **kwargs)
        child = ThreadStrand(strand, awaited=True)
        future = submit(executor, child.run, function, *args, **kwargs)
        future.add_done_callback(lambda _: child.stage.dismiss(child))  # It may be cancelled unstarted.
        return future

    return steered


def _anyio_run_sync(run_sync: Any) -> Any:
    async def steered(function: Any, *args: Any, **options: Any) -> Any:
        if (strand := current_strand()) is None:
            return await run_sync(function, *args, **options)
        child = ThreadStrand(strand, awaited=True)
        try:
            return await run_sync(child.run, function, *args, **options)
        finally:
            if child.state == "running":  # It has ended, or was cancelled unstarted.
                child.stage.dismiss(child)

    return steered


def _sleep(sleep: Any) -> Any:
    def steered(seconds: float) -> None:
        strand = current_strand()
        if strand is not None and strand.stage.application.owns(sys._getframe(1)):
            strand.sleep(seconds)
        else:
            sleep(seconds)

    return steered


def _without_jitter(backoff: Any) -> Any:
    return lambda retry, failures: backoff(
        Retry(retry.attempts, delay=retry.delay, max_delay=retry.max_delay, jitter=False), failures
    )


class Patches(contextlib.ExitStack):
    """Only the drivers that the application has loaded are patched."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._done: set[tuple[object, str]] = set()
        self._modules = 0
        self._replace(ThreadPool, "submit", _pool_submit)
        self._replace(ThreadPoolExecutor, "submit", _executor_submit)
        self._replace(time, "sleep", _sleep)
        self._replace(Retry, "backoff", _without_jitter)
        self._task_factory: Any = loop.get_task_factory()
        loop.set_task_factory(self._create_task)  # type: ignore[arg-type, unused-ignore]
        self.callback(loop.set_task_factory, self._task_factory)
        self.callback(postgres.close_probes)

    def catch_up(self) -> None:
        """Patch what has been imported since the last schedule."""
        if self._modules == len(sys.modules):
            return
        self._modules = len(sys.modules)
        for module, kind, method, around in CALLS:
            if module in sys.modules:
                self._replace(
                    getattr(sys.modules[module], kind), method, functools.partial(switching, around)
                )
        if "anyio.to_thread" in sys.modules:
            self._replace(sys.modules["anyio.to_thread"], "run_sync", _anyio_run_sync)

    def _replace(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        if (owner, name) not in self._done:
            self._done.add((owner, name))
            self.callback(setattr, owner, name, inspect.getattr_static(owner, name))
            setattr(owner, name, wrap(getattr(owner, name)))

    def _create_task(
        self, loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, Any], **options: Any
    ) -> asyncio.Task[Any]:
        parent = current_strand()
        if parent is None or not parent.on_loop:
            return self._plain_task(loop, work, **options)
        strand = LoopStrand(parent.stage, parent.owner, parent)
        strand.in_request = parent.in_request

        async def steered() -> Any:
            try:
                return await strand.drive(work)
            finally:
                strand.stage.dismiss(strand)

        def tidy(_: object) -> None:  # It may be cancelled unstarted.
            work.close()
            strand.stage.dismiss(strand)

        task = strand.task = self._plain_task(loop, steered(), **options)
        task.add_done_callback(tidy)
        parent.owner.adopt(strand, work)
        return task

    def _plain_task(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
        if self._task_factory is None:
            return asyncio.Task(work, loop=loop, **options)
        return self._task_factory(loop, work, **options)  # type: ignore[no-any-return]
