"""One attempt at a step or an undo, and what can be said of it afterwards."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from stormsail import outcome
from stormsail.context import StepContext, step_attempt
from stormsail.errors import (
    NotSentError,
    OutcomeUnknownError,
    RefusedError,
    RejectedError,
    UnstorableError,
    UsageError,
)
from stormsail.sagas import hooks
from stormsail.sagas.commands import Action, StepCall
from stormsail.store.changes import NewRun
from stormsail.store.records import RunRow
from stormsail.store.store import resolve
from stormsail.values import Stored

if TYPE_CHECKING:
    from stormsail.sagas.worker import Worker


class Attempt:
    """Calls `done` on the event loop when it has ended, unless the loop itself is being shut down."""

    def __init__(
        self,
        command: Action,
        number: int,
        run: NewRun | RunRow,
        worker: Worker,
        done: Callable[[Attempt], None],
    ) -> None:
        self.value: Stored | None = None
        self.copy: Any = None
        self.error: Exception | None = None
        self.hopeless = False  # Another attempt would end the same way.
        self.id = command.id
        self.run = run
        self.command = command
        self.undoing = not isinstance(command, StepCall)
        self._call = call = command if isinstance(command, StepCall) else command.target
        action = call.step.undo_action if self.undoing else call.step.action
        assert action is not None
        assert call.started is not None
        self._action = action
        self.context = StepContext(
            call.name, run.id, call.started.at, (run.token, call.id), worker.resources, number, self.undoing
        )
        self._worker = worker
        self._done = done
        self._interrupted = False
        self._entered = False
        # A clean context, since after a crash there would be no caller's to inherit.
        self.task = asyncio.Task(self._run(), loop=worker.loop, context=contextvars.Context())

    def interrupt(self) -> None:
        """Cancel a coroutine. A function on a thread cannot be stopped, and becomes a straggler."""
        if not self._interrupted:
            self._interrupted = True
            if self._entered:
                self.task.cancel()

    async def _run(self) -> None:
        self._entered = True
        step_attempt.set(self.context)
        try:
            if self._interrupted:
                raise asyncio.CancelledError
            self._keep(await (self._intercepted() if hooks.interceptors else self._invoke()))
        except Exception as error:
            self.error = error
            self.hopeless = self.hopeless or isinstance(error, UsageError)
        except (asyncio.CancelledError, SystemExit, BaseExceptionGroup) as error:
            if self.task.cancelling() and not self._interrupted:
                raise  # The process is ending. That is a crash, not the step's failure.
            self.error = OutcomeUnknownError(
                f"{self.command.kind} {self._call.name!r} was cut short by {type(error).__name__}"
            )
        self._done(self)

    def _intercepted(self) -> Any:
        proceed: Callable[[], Any] = self._invoke
        for interceptor in reversed(hooks.interceptors):
            proceed = functools.partial(interceptor, self, proceed)
        return proceed()

    def _invoke(self) -> Any:
        call = self._call
        args, kwargs = call.step.signature.spread(call.take_values())
        if self.undoing:
            args = (call.load(call.result), *args)
        if self._action.is_async:
            return self._action.once(*(call.instance + args), **kwargs)
        return self._on_thread(functools.partial(self._action.once, *call.instance, *args, **kwargs))

    async def _on_thread(self, function: Callable[[], Any]) -> Any:
        worker = self._worker
        heard: asyncio.Future[tuple[Any, BaseException | None]] = asyncio.Future(loop=worker.loop)
        context = contextvars.copy_context()
        unbegun = threading.Lock()  # Whoever takes it first decides whether the function runs.
        straggler: Future[None] | None = None
        ended = False

        def work() -> None:
            if unbegun.acquire(False):
                try:
                    worker.from_thread(hear, context.run(function), None)
                except BaseException as error:
                    worker.from_thread(hear, None, error)

        def hear(value: Any, error: BaseException | None) -> None:
            nonlocal ended
            ended = True
            resolve(heard, (value, error))
            if straggler is not None:
                straggler.set_result(None)

        worker.pool.submit(work)
        try:
            value, error = await heard
        except asyncio.CancelledError:
            if not unbegun.acquire(False) and not ended:
                straggler = Future()
                self.context.stragglers.append(straggler)
            raise
        if error is not None:
            raise error
        if inspect.iscoroutine(value):  # An `async def` behind a plain decorator has not run yet.
            value = await value
        return value

    def _keep(self, result: Any) -> None:
        if not self.undoing:
            codec, what = self._call.step.signature.result
            try:
                self.value, self.copy = codec.store(result, what)
            except UnstorableError:
                self.hopeless = True
                raise

    @property
    def rejected(self) -> bool:
        return isinstance(self.error, RejectedError)

    @property
    def refused(self) -> bool:
        assert self.error is not None
        via = self._action.via
        return (via.outcome_of if via else outcome.classify)(self.error) is outcome.Outcome.REFUSED

    @property
    def harmless(self) -> bool:
        """Whether it surely had no effect. A guess from an HTTP status is not enough."""
        via = self._action.via
        if self.context.in_doubt:
            return False
        if self.rejected:
            return via is not None and not self.context.began
        if isinstance(self.error, (RefusedError, *(via.refusals if via else ()))):
            # A service refuses one copy of one request. Only the undo bars a later copy.
            return not self.context.key_sent
        return isinstance(self.error, NotSentError)
