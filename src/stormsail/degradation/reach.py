"""The code that a function can be seen to call, and the globals and closures that this code reads."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

_MAX_FUNCTIONS = 300


class Variable(NamedTuple):
    name: str
    home: dict[str, Any] | CellType

    def value(self) -> Any:
        """None until it is assigned."""
        if isinstance(self.home, dict):
            return self.home.get(self.name)
        try:
            return self.home.cell_contents
        except ValueError:
            return None


def walk(function: Callable[..., Any], owner: type | None) -> Iterator[tuple[FunctionType, list[Variable]]]:
    """The function and its helpers, nearest first. `owner` is the class of a method's `self`."""
    found = _functions_in(function, ())
    seen = set(found)
    for current in found:
        variables = _read_by(current)
        yield current, variables
        for value in (*map(Variable.value, variables), owner):
            for helper in _functions_in(value, current.__code__.co_names):
                if helper not in seen and len(seen) < _MAX_FUNCTIONS:
                    seen.add(helper)
                    found.append(helper)


def codes_of(function: FunctionType) -> list[CodeType]:
    """Its own, and that of the functions and comprehensions inside it."""
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return codes


def _functions_in(value: Any, attributes: tuple[str, ...]) -> list[FunctionType]:
    """The value, if it is a function. Of an application's class or object, the methods with these names."""
    if type(value) is FunctionType or type(value) is MethodType:
        function = inspect.unwrap(getattr(value, "__func__", value))
        return [function] if type(function) is FunctionType and not _is_trusted(function) else []
    kind = value if issubclass(type(value), type) else type(value)
    if _is_trusted(kind) or is_installed(kind):
        return []
    members = [inspect.getattr_static(kind, name, None) for name in attributes]
    methods = [member.fget if type(member) is property else member for member in members]
    return [each for method in methods for each in _functions_in(getattr(method, "__func__", method), ())]


def _is_trusted(value: Any) -> bool:
    package = str(value.__module__).partition(".")[0]
    return package == "stormsail" or package in sys.stdlib_module_names


def is_installed(value: Any) -> bool:
    """A library's client may keep a connection for each thread, which says nothing of the caller."""
    return "-packages" in (getattr(sys.modules.get(value.__module__), "__file__", None) or "")


def _read_by(function: FunctionType) -> list[Variable]:
    """What its code takes from its globals and its closure, and from modules among those."""
    import dis

    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    found = {}
    for code in codes_of(function):
        value: Any = None
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            home: dict[str, Any] | CellType
            if instruction.opname == "LOAD_GLOBAL":
                home = function.__globals__
            elif instruction.opname == "LOAD_DEREF" and name in cells:
                home = cells[name]
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and type(value) is ModuleType:
                home = vars(value)
            else:
                value = None
                continue
            variable = found[name, id(home)] = Variable(name, home)
            value = variable.value()
    return list(found.values())
