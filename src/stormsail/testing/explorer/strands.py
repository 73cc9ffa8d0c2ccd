"""The tasks and threads that run steps, and how each is stopped where another could come between.

A coroutine runs inside a greenlet, so that it can also be stopped at a blocking call, as it would be by a
worker in another process.
"""

from __future__ import annotations

import asyncio
import functools
import sys
import threading
from collections.abc import Callable, Coroutine, Generator
from types import coroutine
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from greenlet import getcurrent, greenlet

from stormsail.testing.explorer import frames

if TYPE_CHECKING:
    from stormsail.testing.explorer.stage import Stage

State = Literal["running", "paused", "blocked", "on_thread"]


class Crash(BaseException):
    """Ends a step on a thread, as its process would have."""


class _Current(threading.local):
    strand: Strand | None = None


_current = _Current()


def current_strand() -> Strand | None:
    """The strand that is running on this thread, unless it is inside a driver or no longer steered."""
    strand = _current.strand
    return None if strand is None or strand.in_driver or strand.released else strand


class Strand:
    """`owner` is the attempt that it works for. `path` tells it from that attempt's other strands."""

    on_loop = False

    def __init__(self, stage: Stage, owner: Any, parent: Strand | None) -> None:
        self.stage = stage
        self.owner = owner
        self.parent = parent
        self.path: tuple[int, ...] = () if parent is None else (*parent.path, parent.offspring)
        self.offspring: int = 0
        self.state: State = "running"
        self.label = ""  # What it does next, while it is paused.
        self.condition: Callable[[], bool] | None = None
        self.fresh = False  # It has made no call since it was chosen, so its first needs no pause.
        self.in_driver = False
        self.in_request = False
        self.in_block = False  # Of Stormsail's own isolation.
        self.handed_off = False  # It has just given work to a thread.
        self.released = False
        self.transactions: dict[Any, Callable[[], bool]] = {}  # Each says whether it is open.
        self.waits_for_lock: Callable[[], bool] | None = None  # Asks its database.
        self.was_blocked = False
        self.has_written = False  # To PostgreSQL, by a statement of the application's.
        self._doomed = False
        if parent is not None:
            parent.offspring += 1
        stage.strands.append(self)

    def pause(self, label: str) -> None:
        """Stop until the schedule picks this strand."""
        self.label = label
        self._stop("paused")
        self.fresh = True

    def wait_until(self, condition: Callable[[], bool]) -> None:
        self.condition = condition
        try:
            self._stop("blocked")
        finally:
            self.condition = None

    def offer_switch(self, label: str) -> None:
        """Pause, unless that would leave others waiting where the scheduler cannot see them."""
        parent = self.parent
        if not (
            any(is_open() for is_open in self.transactions.values())
            or (parent is not None and any(is_open() for is_open in list(parent.transactions.values())))
            or self.stage.application.holds_thread_lock(sys._getframe(1))
        ):
            self.pause(label)

    def before_call(self, label: str) -> None:
        if frames.is_connecting(sys._getframe(1)):
            return  # An ORM is setting up a new connection, which it does only now and then.
        if self.fresh:
            self.stage.on_call(label)
        else:
            self.offer_switch(label)
        self.fresh = False

    def sleep(self, seconds: float, *, comes_first: bool = False) -> None:
        """It takes no time, unless a timeout falls within it."""
        if not (comes_first and self.fresh):
            self.offer_switch("")
        timeout = self.stage.clock.next_timer()
        if timeout is not None and 0 < timeout <= seconds:
            self.stage.clock.block(seconds)

    def doom(self) -> None:
        self._doomed = True

    def resume(self) -> None:
        raise NotImplementedError

    def _stop(self, state: State) -> None:
        raise NotImplementedError

    def _enter(self) -> None:
        self.state = "running"
        self._outer = _current.strand, sys.getprofile()
        _current.strand = self
        if not self.in_driver:
            sys.setprofile(self.stage.profile)

    def _leave(self) -> None:
        _current.strand, profiler = self._outer
        if hasattr(profiler, "enable"):  # cProfile's cannot be given back to setprofile.
            profiler.enable()  # type: ignore[union-attr]
        else:
            sys.setprofile(profiler)


class ThreadStrand(Strand):
    def __init__(self, parent: Strand, *, awaited: bool) -> None:
        """`awaited`: the parent waits for it in a way that the scheduler cannot see."""
        self._gate = threading.Lock()
        self._gate.acquire()
        super().__init__(parent.stage, parent.owner, parent)
        self.fresh, parent.fresh = parent.fresh, False
        self.awaited = awaited
        parent.handed_off = True

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._enter()
        try:
            if not self.fresh:
                self._await_first_turn()
            return function(*args, **kwargs)
        finally:
            self._leave()
            self.stage.dismiss(self)

    def _await_first_turn(self) -> None:
        try:
            self.offer_switch("")
        except Crash:
            if self.awaited:
                raise
            self.released = False  # A job of Stormsail's pool must run, since it settles its own future.

    def _stop(self, state: State) -> None:
        if self.released:
            return
        self.state = state
        self.stage.wake()
        if not self._doomed:
            self._gate.acquire()
        if self._doomed:
            self.state = "running"
            self.released = True  # Its clean-up is not steered.
            raise Crash

    def resume(self) -> None:
        self.state = "running"
        if self._gate.locked():
            self._gate.release()

    def doom(self) -> None:
        super().doom()
        self.resume()


class _Returned(NamedTuple):
    value: Any


def _serve(job: Callable[[], Any]) -> None:
    """A greenlet is used again, since making one costs more than most steps. One that raises is dropped."""
    while True:
        job = getcurrent().parent.switch(_Returned(job()))  # type: ignore[union-attr]


class LoopStrand(Strand):
    on_loop = True
    _inside: greenlet
    task: asyncio.Task[Any] | None = None
    _last_await: tuple[int, int] | None = None

    async def first_turn(self) -> None:
        """`pause`, before `drive` has begun."""
        self.task = asyncio.current_task()
        self._turn: asyncio.Future[None] = self.stage.loop.create_future()
        self.state = "paused"
        self.stage.wake()
        await self._turn
        self.fresh = True

    @coroutine
    def drive(self, work: Coroutine[Any, Any, Any]) -> Generator[Any, None, Any]:
        """Await `work` under the scheduler."""
        spare = self.stage.spare_greenlets
        inner = spare.pop() if spare else greenlet(_serve)
        self._outside = getcurrent()
        inner.gr_context = self._outside.gr_context
        yielded = inner.switch(functools.partial(self._pump, work))
        while type(yielded) is not _Returned:
            try:
                yield yielded
            except BaseException as error:
                yielded = self._inside.throw(type(error), error, error.__traceback__)
            else:
                yielded = self._inside.switch()
        spare.append(inner)
        return yielded.value

    def _pump(self, work: Coroutine[Any, Any, Any]) -> Any:
        error: BaseException | None = None
        self._enter()
        try:
            while True:
                try:
                    yielded = work.send(None) if error is None else work.throw(error)
                except StopIteration as stop:
                    return stop.value
                try:
                    error = None
                    self._suspend(work, yielded)
                except BaseException as thrown:
                    error = thrown
        finally:
            self._leave()

    def _suspend(self, work: Coroutine[Any, Any, Any], future: Any) -> None:
        handed_off, self.handed_off = self.handed_off, False
        if self.in_driver or self.released:
            self._yield(future, "running")
            return
        stack = list(frames.awaiting(work))
        wait = self.stage.application.wait_of(stack)
        if wait == "sleep":
            seconds = 0 if future is None else stack[-1].f_locals["delay"]
            self.sleep(
                seconds, comes_first=self.parent is None and self.stage.application.has_just_begun(stack)
            )
            if future is not None and not future.done():
                future.set_result(stack[-1].f_locals["result"])
        elif future is None:
            self._yield(None, "running")
        elif handed_off:
            self._yield(future, "on_thread")
        elif self.stage.has_offspring(self):
            self._yield(future, "blocked")
        else:
            # One `await` of the user's may suspend any number of times, and counts once.
            site, before = self.stage.application.site_of(stack), self._last_await
            self._last_await = site
            self._yield(future, "blocked" if wait == "peer" else "running")
            if wait == "peer" or not (self.in_request or site in (None, before)):
                self.offer_switch("")

    def _yield(self, future: Any, state: State) -> None:
        self._leave()
        self.state = state
        if state != "running":
            self.stage.wake()
        try:
            self._inside = getcurrent()  # It may be a library's own, such as SQLAlchemy's.
            self._outside.switch(future)
        finally:
            self._enter()

    def wait_for(self, future: asyncio.Future[Any], state: State) -> Any:
        """`await`, from a blocking call."""
        future._asyncio_future_blocking = True
        self._yield(future, state)
        return future.result()

    def _stop(self, state: State) -> None:
        if not self.released:
            self._turn = self.stage.loop.create_future()
            self.wait_for(self._turn, state)

    def resume(self) -> None:
        self.state = "running"
        if not self._turn.done():
            self._turn.set_result(None)

    def doom(self) -> None:
        self.released = True
        if self.task is not None and not self.task.cancelling():
            self.task.cancel()
