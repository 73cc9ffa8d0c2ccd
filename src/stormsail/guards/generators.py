"""The shells around both kinds of generator.

An attempt lasts until the generator ends or is closed. Only the way to its first item is retried or given a
fallback, and the timeout applies to each item, not to the time that the reader spends between them.
"""

from __future__ import annotations

import sys
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from functools import partial
from inspect import isawaitable
from typing import TYPE_CHECKING, Any

from stormsail import clock, events
from stormsail.guards import deadlines, enclosing
from stormsail.guards.circuit import probing
from stormsail.guards.exchange import Attempt, Exchange
from stormsail.guards.gate import Gate
from stormsail.guards.guard import Args, Guard, Kwargs, Pick
from stormsail.guards.retry import Retry
from stormsail.guards.timeouts import Job
from stormsail.guards.waiting import ON_THREAD, Waits

if TYPE_CHECKING:
    from stormsail.guards.dependency import Dependency

# What one resumption gave: whether the generator has ended, and its item or return value.
Step = tuple[bool, Any]


class _Stream(Exchange[Step]):
    def __init__(self, guard: Guard, dependency: Dependency, args: Args, kwargs: Kwargs) -> None:
        self.idempotent = guard.idempotent
        self.guard = guard
        self.dependency = dependency
        self.args = args
        self.kwargs = kwargs
        self.fell_back = False
        self.generator: Any = None

    def retry_under(self, gate: Gate) -> Retry | None:
        return self.guard.retry_under(gate)

    def _send(self, attempt: Attempt, waits: Waits) -> Any:
        attempt.keep_open()
        self.attempt = attempt
        self.generator = generator = self.guard.function(*self.args, **self.kwargs)
        self.mark = enclosing.Mark(attempt.gate, self.guard.timeout_under(attempt.gate))
        self.variables = copy_context()
        self.variables.run(enclosing.current.set, self.mark)
        interceptor = attempt.gate.interceptor
        if waits is ON_THREAD:
            first = partial(_resume, generator.send, None)
            pace = attempt.gate.take_another_turn if attempt.gate.paces_pool else None
            return self.advance(partial(interceptor.around, first) if interceptor else first, pace)
        start = partial(_resume_async, _start_unseen, generator)
        return self.advance_async(partial(interceptor.around_async, start) if interceptor else start)

    async def _give_up(self, error: Exception) -> Step:
        self.fell_back = True
        return True, self.guard.give_up(self.dependency, self.args, self.kwargs, error)

    def advance(self, work: Callable[[], Step], pace: Callable[[], None] | None = None) -> Step:
        attempt, gate = self.attempt, self.attempt.gate
        timeout = self.guard.timeout_under(gate)
        if timeout is None:
            with self._probing(), self._enclosing():
                return work()
        # One context for all items, as the generator would have had on the reader's thread.
        if attempt.ticket.probe_of is not None:
            self.variables.run(probing.set, attempt.ticket)
        job = Job(partial(_close_late, self.generator, gate))
        try:
            with self._enclosing():
                step: Step = job.run(gate.pool, gate.name, timeout, self.variables, work, pace)
            return step
        finally:
            attempt.keeps_slot = job.straggling

    async def advance_async(self, work: Callable[[], Any]) -> Step:
        gate = self.attempt.gate
        timeout = self.guard.timeout_under(gate)
        timed = timeout is not None or deadlines.current.get() is not None
        with (
            self._probing(),
            self._enclosing(),
            gate.watchdogs.watch(timeout, clock.active.monotonic()) if timed else nullcontext(),
        ):
            step: Step = await work()
            return step

    def close(self) -> Step:
        if self.guard.timeout_under(self.attempt.gate) is None:
            self.generator.close()
        else:
            self.variables.run(self.generator.close)
        return True, None

    @contextmanager
    def _enclosing(self) -> Iterator[None]:
        self.mark.enter()
        try:
            yield
        finally:
            self.mark.leave()

    def _probing(self) -> AbstractContextManager[None]:
        return nullcontext() if self.attempt.ticket.probe_of is None else _as_probe(self.attempt)


def wrap(guard: Guard, pick: Pick) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        stream = _Stream(guard, pick(args, kwargs), args, kwargs)
        ended, value = stream.run(stream.dependency)
        if stream.fell_back:
            return (yield from value)
        generator, attempt = stream.generator, stream.attempt
        thrown = None
        try:
            while not ended:
                try:
                    resume = partial(_resume, generator.send, (yield value))
                except GeneratorExit:
                    stream.close()
                    attempt.succeed()  # It answered, and its reader has had enough.
                    raise
                except BaseException as error:
                    thrown = error
                    resume = partial(_resume, generator.throw, error)
                ended, value = stream.advance(resume)
        except BaseException as error:
            _report(attempt, error, thrown)
            if not attempt.keeps_slot:
                stream.close()
            raise
        attempt.succeed()
        return value

    return guarded


def wrap_async(guard: Guard, pick: Pick) -> Callable[..., Any]:
    async def guarded(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        stream = _Stream(guard, pick(args, kwargs), args, kwargs)
        ended, value = await stream.run_async(stream.dependency)
        if stream.fell_back:
            items = await value if isawaitable(value) else value
            if isinstance(items, AsyncIterable):
                async for item in items:
                    yield item
            else:
                for item in items:
                    yield item
            return
        generator, attempt = stream.generator, stream.attempt
        thrown = None
        try:
            while not ended:
                try:
                    resume = partial(_resume_async, generator.asend, (yield value))
                except GeneratorExit:
                    await generator.aclose()
                    attempt.succeed()
                    raise
                except BaseException as error:
                    thrown = error
                    resume = partial(_resume_async, generator.athrow, error)
                ended, value = await stream.advance_async(resume)
        except BaseException as error:
            _report(attempt, error, thrown)
            raise
        attempt.succeed()

    return guarded


def _resume(method: Callable[[Any], Any], argument: Any) -> Step:
    try:
        return False, method(argument)
    except StopIteration as stop:
        return True, stop.value


async def _resume_async(method: Callable[[Any], Any], argument: Any) -> Step:
    try:
        return False, await method(argument)
    except StopAsyncIteration:
        return True, None


def _start_unseen(generator: AsyncGenerator[Any, Any]) -> Any:
    """Its shell closes it. A loop that knew of both would close them at once, and one would fail."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _report(attempt: Attempt, error: BaseException, thrown: BaseException | None) -> None:
    if error is thrown and isinstance(error, Exception):
        attempt.abandon()  # The reader's own error, as under @contextmanager.
    else:
        attempt.fail(error)


def _close_late(generator: Generator[Any, Any, Any], gate: Gate) -> None:
    try:
        generator.close()
    except Exception:
        events.log_ignored(generator)
    finally:
        gate.release()


@contextmanager
def _as_probe(attempt: Attempt) -> Iterator[None]:
    token = probing.set(attempt.ticket)
    try:
        yield
    finally:
        probing.reset(token)
