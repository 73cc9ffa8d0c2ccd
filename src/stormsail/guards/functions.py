"""The shells around `def` and `async def`. They only call and wait: the Gate and the Guard decide.

Each wrapper takes the breaker-only case itself, since one more Python call would add a quarter to its cost.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from inspect import isawaitable
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from stormsail import clock, context
from stormsail.errors import CircuitOpenError, UnavailableError
from stormsail.guards import deadlines
from stormsail.guards.circuit import probing
from stormsail.guards.errors import FailedResultError
from stormsail.guards.guard import Args, Guard, Kwargs
from stormsail.guards.timeouts import Job
from stormsail.guards.waiting import ON_LOOP, ON_THREAD, run_blocking

if TYPE_CHECKING:
    from stormsail.guards.dependency import Dependency

_saga_body = context.saga_body.get
_deadline = deadlines.current.get


def wrap(guard: Guard, dependency: Dependency) -> Callable[..., Any]:
    function, adds_nothing = guard.function, guard.adds_nothing

    def guarded(*args: Any, **kwargs: Any) -> Any:
        gate = dependency._gate
        if gate.breaker_only and adds_nothing and _saga_body() is None and _deadline() is None:
            phase = gate.circuit.phase
            if not phase.shut:
                try:
                    result = function(*args, **kwargs)
                except BaseException as error:
                    gate.fail(phase, 0.0, error)
                    raise
                if type(result) is CoroutineType:
                    raise guard.returned_coroutine(result)
                if phase.failures or phase.window is not None:
                    gate.circuit.succeed(phase, 0.0)
                return result
            wait = phase.rejects_until - clock.active.monotonic()
            if wait > 0:
                raise CircuitOpenError(gate.name, wait)
        return call(guard, dependency, args, kwargs)

    return guarded


def wrap_async(guard: Guard, dependency: Dependency) -> Callable[..., Any]:
    function, adds_nothing = guard.function, guard.adds_nothing

    async def guarded(*args: Any, **kwargs: Any) -> Any:
        gate = dependency._gate
        if gate.breaker_only and adds_nothing and _saga_body() is None and _deadline() is None:
            phase = gate.circuit.phase
            if not phase.shut:
                try:
                    result = await function(*args, **kwargs)
                except BaseException as error:
                    gate.fail(phase, 0.0, error)
                    raise
                if phase.failures or phase.window is not None:
                    gate.circuit.succeed(phase, 0.0)
                return result
            wait = phase.rejects_until - clock.active.monotonic()
            if wait > 0:
                raise CircuitOpenError(gate.name, wait)
        return await call_async(guard, dependency, args, kwargs)

    return guarded


def call(guard: Guard, dependency: Dependency, args: Args, kwargs: Kwargs) -> Any:
    if _saga_body() is not None:
        raise guard.called_in_saga_body()
    failures = 0
    failure: Any = None
    while True:
        gate = dependency._gate
        started = clock.active.monotonic()
        try:
            ticket = gate.admit(started, not failures)
            if ticket is None:
                ticket = run_blocking(gate.queue(ON_THREAD, not failures))
                started = clock.active.monotonic()
        except UnavailableError as rejection:
            failure = failure if failures else rejection  # Only a call that never ran gets a rejection.
            break
        if ticket.probe_of is not None:
            probing.set(ticket)
        timeout = gate.timeout if guard.inherits_timeout else guard.timeout
        job = None
        try:
            if timeout is None and gate.interceptor is None:
                result = guard.function(*args, **kwargs)
            else:
                work = partial(guard.function, *args, **kwargs)
                if gate.interceptor is not None:
                    work = partial(gate.interceptor.around, work)
                if timeout is None:
                    result = work()
                else:
                    job = Job(gate.release)
                    result = job.run(gate.pool, gate.name, timeout, copy_context(), work)
            if guard.fails_if is not None and type(result) is not CoroutineType and guard.fails_if(result):
                raise FailedResultError(gate.name, result)
        except BaseException as error:
            ending = gate.fail(ticket, started, error, release=not (job and job.straggling))
            if ending is None:
                raise
            failure = error
        else:
            if type(result) is CoroutineType:
                gate.abandon(ticket)
                raise guard.returned_coroutine(result)
            gate.succeed(ticket, started)
            if guard.keeper is not None:
                guard.remember(dependency, args, kwargs, result)
            failure = None
            return result
        failures += 1
        pause = gate.pause_before_retry(guard.retry_under(gate), guard.idempotent, failures, failure, ending)
        if pause is None:
            break
        clock.active.block(pause)
    try:
        return guard.give_up(dependency, args, kwargs, failure)
    finally:
        failure = None  # Its traceback holds this frame.


async def call_async(guard: Guard, dependency: Dependency, args: Args, kwargs: Kwargs) -> Any:
    if _saga_body() is not None:
        raise guard.called_in_saga_body()
    failures = 0
    failure: Any = None
    while True:
        gate = dependency._gate
        started = clock.active.monotonic()
        try:
            ticket = gate.admit(started, not failures)
            if ticket is None:
                ticket = await gate.queue(ON_LOOP, not failures)
                started = clock.active.monotonic()
        except UnavailableError as rejection:
            failure = failure if failures else rejection
            break
        if ticket.probe_of is not None:
            probing.set(ticket)
        timeout = gate.timeout if guard.inherits_timeout else guard.timeout
        work = guard.function
        if gate.interceptor is not None:
            work = partial(_intercepted, gate.interceptor.around_async, work)
        try:
            if timeout is None and _deadline() is None:
                result = await work(*args, **kwargs)
            else:
                with gate.watchdogs.watch(timeout, started):
                    result = await work(*args, **kwargs)
            if guard.fails_if is not None and guard.fails_if(result):
                raise FailedResultError(gate.name, result)
        except BaseException as error:
            ending = gate.fail(ticket, started, error)
            if ending is None:
                raise
            failure = error
        else:
            gate.succeed(ticket, started)
            if guard.keeper is not None:
                guard.remember(dependency, args, kwargs, result)
            failure = None
            return result
        failures += 1
        pause = gate.pause_before_retry(guard.retry_under(gate), guard.idempotent, failures, failure, ending)
        if pause is None:
            break
        await clock.active.sleep(pause)
    try:
        answer = guard.give_up(dependency, args, kwargs, failure)
    finally:
        failure = None
    return await answer if callable(guard.fallback) and isawaitable(answer) else answer


def _intercepted(
    around: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return around(partial(function, *args, **kwargs))
