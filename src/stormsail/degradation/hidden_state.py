"""Where a function may learn who is asking, besides its arguments and the context variables.

A global counts only if it is named for the caller. If all of them did, any counter or cache that the function
touches would keep its answers from ever matching.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Hashable, Iterator
from types import ModuleType
from typing import Any

from stormsail.degradation import reach

# current_tenant and USER_ID, but not users, user_service or orders_by_user.
_NAMES_THE_CALLER = re.compile(
    r"(?!(.*_)?(by|per|for|to)_)(\w*_)?(tenant|account|customer|org|organi[sz]ation|workspace|user)"
    r"(_?(id|key|name|slug))?",
    re.I,
).fullmatch


class HiddenState:
    """`unreadable` names a thread-local, Flask's request or Django's connection that the code uses."""

    def __init__(self, function: Callable[..., Any], owner: type | None) -> None:
        self.unreadable: str | None = None
        variables: dict[Hashable, reach.Variable] = {}
        words: set[object] = set()
        package = None
        for current, read in reach.walk(function, owner):
            for variable in read:
                # A proxy answers isinstance by finding its request.
                if _differs_by_caller(variable.name, type(variable.value())):
                    self.unreadable = self.unreadable or variable.name
            its_package = str(current.__module__).partition(".")[0]
            package = package or its_package
            if its_package == package or not reach.is_installed(current):
                variables |= {(each.name, id(each.home)): each for each in read}
                for code in reach.codes_of(current):
                    words.update(code.co_names, code.co_consts)
        self._fields = [word for word in words if isinstance(word, str) and _NAMES_THE_CALLER(word)]
        self._named = [pair for pair in variables.items() if _NAMES_THE_CALLER(pair[1].name)]
        self._holders = list(variables.items()) if self._fields else []

    def callers(self) -> Iterator[tuple[Hashable, str, object]]:
        """The place, name and present value of each global, or field of one, that is named for the caller."""
        for place, variable in self._named:
            if _is_data(value := variable.value()):
                yield place, variable.name, value
        for place, variable in self._holders:
            for field, value in _among(variable.value(), self._fields):
                if _is_data(value):
                    yield place, f"{variable.name}.{field}", value


def _among(holder: Any, fields: list[str]) -> list[tuple[str, object]]:
    """Keys or plain attributes. Never a property, which might call the service."""
    kind = type(holder)
    if issubclass(kind, dict):
        return [(field, holder[field]) for field in fields if field in holder]
    if kind.__module__ == "werkzeug.local":  # Flask's `g` counts already, and raises outside a request.
        return []
    own = getattr(holder, "__dict__", getattr(kind, "__slots__", ()))
    return [(field, getattr(holder, field, None)) for field in fields if field in own]


def _is_data(value: object) -> bool:
    """Not code, nor a model's column."""
    return not (callable(value) or type(value) is ModuleType or hasattr(type(value), "__get__"))


def _differs_by_caller(name: str, kind: type) -> bool:
    if kind.__module__ == "werkzeug.local":
        return name not in ("current_app", "g")  # Those two are in the key.
    if kind.__module__ == "django.utils.connection":  # Some multi-tenant backends keep the tenant on it.
        return name == "connection"
    return issubclass(kind, threading.local)
