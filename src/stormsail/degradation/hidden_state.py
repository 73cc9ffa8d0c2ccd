"""Finds code that may learn who is asking from a place that no key can see."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_MAX_FUNCTIONS = 300


def used_by(function: Callable[..., Any], owner: type | None = None) -> str | None:
    """The name of a thread-local, Flask's request or Django's connection that it or its helpers use.

    `owner` is the class of a method's `self`. The nearest helpers are read first.
    """
    found = _functions_in(function, ())
    seen = set(found)
    for current in found:
        named = _named_by(current)
        for name, value in named.items():
            if _differs_by_caller(name, type(value)):  # A proxy answers isinstance by finding its request.
                return name
        for value in (*named.values(), owner):
            for helper in _functions_in(value, current.__code__.co_names):
                if helper not in seen and len(seen) < _MAX_FUNCTIONS:
                    seen.add(helper)
                    found.append(helper)
    return None


def _differs_by_caller(name: str, kind: type) -> bool:
    if kind.__module__ == "werkzeug.local":
        return name not in ("current_app", "g")  # Those two are in the key.
    if kind.__module__ == "django.utils.connection":  # Some multi-tenant backends keep the tenant on it.
        return name == "connection"
    return issubclass(kind, threading.local)


def _functions_in(value: Any, attributes: tuple[str, ...]) -> list[FunctionType]:
    """The value, if it is a function. Of an application's class or object, the methods with these names."""
    if type(value) is FunctionType or type(value) is MethodType:
        function = inspect.unwrap(getattr(value, "__func__", value))
        return [function] if type(function) is FunctionType and not _is_trusted(function) else []
    kind = value if issubclass(type(value), type) else type(value)
    if _is_trusted(kind) or _is_installed(kind):
        return []
    members = [inspect.getattr_static(kind, name, None) for name in attributes]
    methods = [member.fget if type(member) is property else member for member in members]
    return [each for method in methods for each in _functions_in(getattr(method, "__func__", method), ())]


def _is_trusted(value: Any) -> bool:
    package = str(value.__module__).partition(".")[0]
    return package == "stormsail" or package in sys.stdlib_module_names


def _is_installed(kind: type) -> bool:
    """A library's client may keep a connection for each thread, which says nothing of the caller."""
    return "-packages" in (getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


def _named_by(function: FunctionType) -> dict[str, Any]:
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
