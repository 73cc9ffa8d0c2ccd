"""Who is asking, where the arguments do not say.

Nothing shows which context variables a call reads: the tenant may be picked up far below it, in a client's
auth hook. So all of them count, but for those that are known to belong to tracing or to a framework.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import threading
from collections.abc import Callable, Hashable
from contextvars import ContextVar, copy_context
from types import CodeType, ModuleType
from typing import Any

from stormsail.degradation.fingerprint import Fingerprinter

Caller = frozenset[tuple[ContextVar[Any], Hashable]]

_PLUMBING_NAMES = re.compile(
    r"^(stormsail\.|flask\.|numpy\.|decimal_context$|current_async_library)"
    r"|(request|req|correlation|trace|span)[-_. ]?id|traceparent",
    re.I,
)
_PLUMBING_MODULES = re.compile(
    r"(_?asyncio|anyio|asgiref(?!\.local)|ddtrace|django\.core\.cache|django\.db|django_redis"
    r"|opentelemetry|sentry_sdk|stormsail)(\.|$)"
)


def from_context(prints: Fingerprinter) -> Caller:
    found = []
    for variable, value in copy_context().items():
        if _is_plumbing_name(variable.name) or _is_plumbing(value):
            continue
        if variable.name == "asgiref.local":
            value = _in_django_local(value)
            if not value:
                continue
        found.append((variable, prints.of(value)))
    return frozenset(found)


def _in_django_local(storage: Any) -> dict[str, Any]:
    """Django's and its applications' own context variables all have one name, and hold a dict."""
    items = getattr(storage, "data", storage).items()
    return {name: value for name, value in items if not _is_plumbing(value)}


@functools.lru_cache(1024)
def _is_plumbing_name(name: str) -> bool:
    return _PLUMBING_NAMES.search(name) is not None


def _is_plumbing(value: object) -> bool:
    return _PLUMBING_MODULES.match(type(value).__module__) is not None


def hidden_state(function: Callable[..., Any]) -> str | None:
    """The name of a thread-local, or of Flask's `g` or `request`, that the function or its helpers use."""
    pending, seen = [inspect.unwrap(function)], set()
    while pending:
        current = pending.pop()
        if not inspect.isfunction(current) or current in seen:
            continue
        seen.add(current)
        for name, value in _named_by(current).items():
            kind = type(value)  # A proxy answers isinstance by looking for its request.
            if issubclass(kind, threading.local) or (
                kind.__module__ == "werkzeug.local" and name != "current_app"
            ):
                return name
            if kind is type(current) and _package(value) == _package(current):
                pending.append(inspect.unwrap(value))
    return None


def _named_by(function: Any) -> dict[str, Any]:
    """What the function's code takes from its globals and its closure, and from modules among those."""
    import dis

    visible = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            visible[name] = cell.cell_contents
    found, codes = {}, [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        value = None
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                value = found[name] = visible.get(name)
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and type(value) is ModuleType:
                value = found[name] = vars(value).get(name)
            else:
                value = None
    return found


def _package(function: Any) -> str:
    return str(function.__module__).partition(".")[0]
