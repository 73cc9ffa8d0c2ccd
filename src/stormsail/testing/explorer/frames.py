"""Reads a step's stack, to tell what it waits for and whether it holds a thread's lock."""

from __future__ import annotations

import asyncio
import dis
import functools
import gc
import itertools
import sys
import threading
from collections.abc import Collection, Iterator
from types import CodeType, FrameType
from typing import Any, Literal

Wait = Literal["sleep", "peer", "io"]

_BETWEEN_TASKS = {"asyncio.locks", "asyncio.queues", "asyncio.tasks", "asyncio.taskgroups"}
_KNOWN_CLIENTS = {"aiohttp", "aiosqlite", "httpx", "httpx2", "psycopg", "psycopg_pool", "pymongo", "redis"}
_WRAPPERS = ("coroutine_wrapper", "async_generator_asend", "async_generator_athrow")
_LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())
_LOCK_SEARCH_DEPTH = 3


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


@functools.lru_cache(maxsize=1024)
def _first_line(code: CodeType) -> int | None:
    body = itertools.dropwhile(lambda op: op.opname != "RESUME", dis.get_instructions(code))
    first = next(itertools.islice(body, 1, None))
    return first.positions and first.positions.lineno


@functools.lru_cache(maxsize=1024)
def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    if package == "stormsail" or package in sys.stdlib_module_names:
        return True
    return "-packages" in (getattr(sys.modules.get(module), "__file__", None) or "")


class Application:
    """Tells the user's code from libraries. `packages` are the user's even if they are installed."""

    def __init__(self) -> None:
        self.packages: set[str] = set()

    def owns_module(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package in self.packages:
            return True
        return not _is_library(module)

    def owns(self, frame: FrameType) -> bool:
        return self.owns_module(module_of(frame))

    def wait_of(self, frames: list[FrameType]) -> Wait:
        """Whether a coroutine sleeps, waits for another task, or waits for the world outside."""
        caller = next(
            (frame for frame in reversed(frames) if not module_of(frame).startswith("asyncio.")), frames[0]
        )
        if any(frame.f_code is asyncio.sleep.__code__ for frame in frames[-2:]):
            return "sleep" if self.owns(caller) else "io"
        if self.owns(caller) or module_of(caller).startswith("stormsail."):
            return "peer" if caller is frames[-1] or module_of(frames[-1]) in _BETWEEN_TASKS else "io"
        # Libraries also use asyncio's events to wait for their sockets.
        return "peer" if caller.f_code.co_name == "acquire" else "io"

    def site_of(self, frames: list[FrameType]) -> tuple[int, int] | None:
        """The user's innermost `await`. None within a known client, whose calls are switched already."""
        for frame in reversed(frames):
            if module_of(frame).partition(".")[0] in _KNOWN_CLIENTS:
                return None
            if self.owns(frame):
                return id(frame.f_code), frame.f_lasti
        return None

    def has_just_begun(self, frames: list[FrameType]) -> bool:
        """Whether the user's code is on its first line, since the step or its request began."""
        own: list[FrameType] = []
        for frame in frames:
            if self.owns(frame):
                own.append(frame)
            elif module_of(frame) == f"{__package__}.drivers":
                own.clear()
        return len(own) == 1 and _first_line(own[0].f_code) == own[0].f_lineno

    def library_calls(self, frame: FrameType | None) -> Iterator[FrameType]:
        """From this frame out to the user's innermost."""
        while frame is not None and not self.owns(frame):
            yield frame
            frame = frame.f_back

    def holds_thread_lock(self, innermost: FrameType | None) -> bool:
        """Whether a lock within reach of the user's frames is held. Python cannot say by whom."""
        seen: set[int] = set()
        frame = innermost
        while frame is not None:
            if self.owns(frame):
                named = [frame.f_globals.get(name) for name in frame.f_code.co_names]
                if self._reaches_held_lock([*frame.f_locals.values(), *named], seen):
                    return True
            frame = frame.f_back
        return False

    def _reaches_held_lock(self, values: Collection[Any], seen: set[int]) -> bool:
        for _ in range(_LOCK_SEARCH_DEPTH):
            inside: list[Any] = []
            for value in values:
                kind = type(value)
                if (kind is _LOCK and value.locked()) or (kind is _RLOCK and value._is_owned()):
                    return True
                if id(value) not in seen:
                    seen.add(id(value))
                    inside += self._parts(value)
            values = inside
        return False

    def _parts(self, value: Any) -> Collection[Any]:
        kind = type(value)
        if issubclass(kind, dict):
            return list(value.values())
        if kind is type(sys):
            return list(vars(value).values()) if self.owns_module(value.__name__) else ()
        if kind is type(module_of):  # It may be a context manager that takes the lock.
            function = getattr(value, "__wrapped__", value)
            if type(function) is kind and self.owns_module(function.__module__):
                return [function.__globals__.get(name) for name in function.__code__.co_names]
        return list(getattr(value, "__dict__", {}).values()) if self.owns_module(kind.__module__) else ()


def is_connecting(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code.co_name == "connect" and module_of(frame).startswith(("django.", "sqlalchemy.")):
            return True
        frame = frame.f_back
    return False


def awaiting(coroutine: Any) -> Iterator[FrameType]:
    """A suspended coroutine's frames, outermost first."""
    while coroutine is not None:
        if type(coroutine).__name__ in _WRAPPERS:
            coroutine = gc.get_referents(coroutine)[0]
        for frame, inner in (
            ("cr_frame", "cr_await"),
            ("gi_frame", "gi_yieldfrom"),
            ("ag_frame", "ag_await"),
        ):
            if getattr(coroutine, frame, None) is not None:
                yield getattr(coroutine, frame)
                coroutine = getattr(coroutine, inner)
                break
        else:
            return
