"""Exceptions as data: their class, their message, and the attributes that can be stored."""

from __future__ import annotations

import contextlib
import sys
import traceback
from typing import Any, cast

import msgspec

from stormsail.errors import UnstorableError
from stormsail.values import classes
from stormsail.values.codec import Stored, codec_for

MAX_MESSAGE_LENGTH = 10_000

_OS_ATTRIBUTES = ("errno", "strerror", "filename")  # Kept in C, outside __dict__.


class Failure(msgspec.Struct, omit_defaults=True):
    classes: list[str]  # Its own first, then its bases, so that a near one can stand in.
    message: str
    args: Stored | None = None
    attributes: dict[str, Stored] = {}
    members: list[Failure] = []  # Of an exception group.
    where: str | None = None
    status: int | None = None  # Of its HTTP response, which cannot be stored whole.
    faults: tuple[str, list[tuple[str, str, tuple[str | int, ...]]]] | None = None  # Of a pydantic error.

    @property
    def name(self) -> str:
        return self.classes[0].rpartition(":")[2].rpartition(".")[2]

    def __str__(self) -> str:
        return f"{self.name}: {self.message}" if self.message else self.name


class _Response:
    """What is left of an HTTP error's `response`."""

    def __init__(self, status_code: int) -> None:
        self.status_code = status_code

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"a stored error keeps only its response's status_code; read response.{name} inside the step"
        )


def _status(error: BaseException) -> int | None:
    with contextlib.suppress(Exception):
        return int(vars(error)["response"].status_code)
    return None


def _faults(error: Any) -> Any:
    """pydantic keeps them outside Python's reach, and builds no error without them."""
    pydantic = sys.modules.get("pydantic_core")
    if pydantic is not None and issubclass(type(error), pydantic.ValidationError):
        return error.title, [(fault["type"], fault["msg"], fault["loc"]) for fault in error.errors()]
    return None


def _message(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception as problem:
        text = f"(its message cannot be stored: __str__ raised {type(problem).__name__})"
    return text[:MAX_MESSAGE_LENGTH].encode(errors="backslashreplace").decode()


def _stored_or_none(value: Any) -> Stored | None:
    try:
        return codec_for(Any).store(value, "an attribute")[0]
    except UnstorableError:
        return None


def store_failure(error: BaseException) -> Failure:
    """Never raises: what cannot be stored is left out."""
    kinds = [kind for kind in type(error).__mro__ if issubclass(kind, Exception)] or [Exception]
    slots = [name for kind in kinds for name in vars(kind).get("__slots__", ())]
    names = [*vars(error), *slots, *(_OS_ATTRIBUTES if isinstance(error, OSError) else ())]
    attributes = {
        name: stored
        for name in names
        if (getattr(error, name, None) is not None or name in vars(error))
        and (stored := _stored_or_none(getattr(error, name))) is not None
    }
    frames = list(traceback.walk_tb(error.__traceback__))
    return Failure(
        getattr(error, classes.STANDS_FOR, None) or [classes.reference(kind) for kind in kinds],
        _message(error),
        None if isinstance(error, ExceptionGroup) else _stored_or_none(error.args),
        attributes,
        [store_failure(member) for member in error.exceptions] if isinstance(error, ExceptionGroup) else [],
        f"{frames[-1][0].f_code.co_filename}:{frames[-1][1]}" if frames else None,
        None if "response" in attributes else _status(error),
        _faults(error),
    )


def rebuild(failure: Failure) -> Exception:
    """Built without calling __init__, whose arguments nobody recorded."""
    for reference in failure.classes:
        kind = classes.find(reference, Exception)
        if kind is None:
            continue
        with contextlib.suppress(Exception):  # A class that will not be built yields to its base.
            if reference == failure.classes[0]:
                error = _instance(kind, failure)
                if _message(error) == failure.message:
                    return error
            return _instance(_stand_in(kind, failure), failure)
    return Exception(str(failure))


def _stand_in(base: type, failure: Failure) -> type:
    """A subclass with the stored name and message, for a class that is gone or would word it otherwise."""
    namespace = {
        classes.STANDS_FOR: failure.classes,
        "__module__": failure.classes[0].partition(":")[0],
        "__str__": lambda self: failure.message,
    }
    return type(failure.name, (base,), namespace)


def _instance(kind: Any, failure: Failure) -> Exception:
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    if failure.members:
        summary = failure.message.rpartition(" (")[0]
        members = [rebuild(member) for member in failure.members]
        return cast(Exception, BaseExceptionGroup.__new__(kind, summary, members))
    if failure.faults is not None and hasattr(kind, "from_exception_data"):
        title, faults = failure.faults
        custom = sys.modules["pydantic_core"].PydanticCustomError
        details = [{"type": custom(code, text), "loc": place, "input": None} for code, text, place in faults]
        return cast(Exception, kind.from_exception_data(title, details))
    error: Exception = builtin.__new__(kind)
    if failure.status is not None:
        vars(error)["response"] = _Response(failure.status)
    object.__setattr__(error, "args", (failure.message,))
    load = codec_for(Any).load
    with contextlib.suppress(UnstorableError):
        if failure.args is not None:
            object.__setattr__(error, "args", load(failure.args))
    for name, stored in failure.attributes.items():
        with contextlib.suppress(UnstorableError, AttributeError):
            object.__setattr__(error, name, load(stored))
    return error
