"""Who is asking, where the arguments do not say.

Nothing shows which context variables a call reads: the tenant may be picked up far below it, in a client's
auth hook. So all of them count, but for those that are known to belong to tracing or to a framework. What an
application keeps in Flask's `g` or in one of asgiref's locals counts in the same way.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterator
from contextvars import copy_context

from stormsail.degradation.fingerprint import Fingerprinter
from stormsail.degradation.hidden_state import HiddenState

# For each value that counts: where it is kept, its name, and its picture.
Caller = frozenset[tuple[Hashable, str, Hashable]]

_PLUMBING_NAMES = re.compile(
    r"^(stormsail\.|flask\.|numpy\.|decimal_context$|current_async_library)"
    r"|(request|req|correlation|trace|span)[-_. ]?id(?!(?-i:[a-z])|ENT)|traceparent",  # Not an "identity".
    re.I,
)
_PLUMBING_MODULES = re.compile(
    r"(_?asyncio|anyio|asgiref(?!\.local)|ddtrace|django\.core\.cache|django\.db|django_redis"
    r"|opentelemetry|sentry_sdk|stormsail)(\.|$)"
)


def current(prints: Fingerprinter, hidden: HiddenState) -> Caller:
    return frozenset(
        (place, name, prints.of(value))
        for place, name, value in (*_ambient(), *hidden.callers())
        if not (_is_plumbing_name(name) or _PLUMBING_MODULES.match(type(value).__module__))
    )


def _ambient() -> Iterator[tuple[Hashable, str, object]]:
    for variable, value in copy_context().items():
        if variable.name == "asgiref.local":  # Django's and its applications' own all have this name.
            yield from ((variable, name, item) for name, item in getattr(value, "data", value).items())
        elif variable.name == "flask.app_ctx":
            yield from ((value.app, f"g.{name}", item) for name, item in vars(value.g).items())
        else:
            yield variable, variable.name, value


@functools.lru_cache(1024)
def _is_plumbing_name(name: str) -> bool:
    return _PLUMBING_NAMES.search(name) is not None
