"""The four ways in which a call ends. Breakers, retries, fallbacks and sagas all read this."""

from __future__ import annotations

import enum
import math
import sys
from datetime import UTC
from typing import Any

from stormsail import clock
from stormsail.errors import NotSentError, RefusedError, RejectedError, UnavailableError


class Outcome(enum.StrEnum):
    OK = "ok"
    REFUSED = "refused"
    NOT_SENT = "not_sent"
    UNKNOWN = "unknown"


# Looked up among loaded modules, so that none is imported for this. requests, urllib and aiohttp are left
# out: they follow redirects by default, so their connect errors may come after the request took effect.
_NEVER_CONNECTED = {
    "builtins": ("ConnectionRefusedError",),
    "socket": ("gaierror",),
    "httpx": ("ConnectError", "ConnectTimeout", "PoolTimeout"),
    "httpx2": ("ConnectError", "ConnectTimeout", "PoolTimeout"),
}


def classify(error: BaseException, refusals: tuple[type[BaseException], ...] = ()) -> Outcome:
    """How a call that raised `error` ended."""
    if isinstance(error, RejectedError):
        return Outcome.UNKNOWN if getattr(error, "_escaped", False) else Outcome.NOT_SENT
    if isinstance(error, (RefusedError, *refusals)):
        return Outcome.REFUSED
    if isinstance(error, NotSentError):
        return Outcome.NOT_SENT
    if getattr(error, "__dict__", {}).get("_escaped"):
        return Outcome.UNKNOWN
    status = error_status(error)
    if _never_connected(error) or status == 429:
        return Outcome.UNKNOWN if _redirected(error) else Outcome.NOT_SENT
    return Outcome.UNKNOWN if status is None else classify_status(status)


def classify_status(status: int) -> Outcome:
    """How a call that was answered with this HTTP status ended."""
    if status < 400:
        return Outcome.OK
    if status == 429:
        return Outcome.NOT_SENT
    return Outcome.REFUSED if status < 500 and status != 408 else Outcome.UNKNOWN


def mark_escaped(error: Exception) -> None:
    """The error left a call that may have taken effect, so it no longer proves that nothing was sent."""
    vars(error)["_escaped"] = True


def retry_after(error: BaseException) -> float | None:
    """The seconds that an error asks its caller to wait, if it says."""
    if isinstance(error, UnavailableError):
        return error.retry_after
    for holder in (error, _attribute(error, "response")):
        try:
            headers = [(name, value) for name, value in _attribute(holder, "headers").items()]
        except Exception:  # It has none, or is a mock.
            continue
        for name, value in headers:
            if isinstance(name, str) and name.lower() == "retry-after":
                return parse_retry_after(str(value))
    return None


def parse_retry_after(header: str | None) -> float | None:
    """A Retry-After header, a number or an HTTP date, as seconds from now. None if it is neither."""
    if header is None:
        return None
    try:
        seconds = float(header)
    except ValueError:
        from email.utils import parsedate_to_datetime

        try:
            date = parsedate_to_datetime(header)
            return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - clock.active.wall())
        except (ValueError, OverflowError):
            return None
    return seconds if 0 <= seconds < math.inf else None


def _never_connected(error: BaseException) -> bool:
    for module_name, names in _NEVER_CONNECTED.items():
        module = sys.modules.get(module_name)
        if module and any(isinstance(error, getattr(module, name, ())) for name in names):
            return True
    return False


def _redirected(error: BaseException) -> bool:
    """Whether an earlier hop of the same request was answered, and so may have taken effect."""
    if any(_hops(_attribute(holder, "history")) for holder in (error, _attribute(error, "response"))):
        return True
    # httpx's connect errors do not say. Only the frame that followed the redirects knows.
    trace = error.__traceback__
    while trace is not None:
        frame = trace.tb_frame
        if frame.f_code.co_name == "_send_handling_redirects" and _hops(frame.f_locals.get("history")):
            return True
        trace = trace.tb_next
    return False


def _hops(history: object) -> int:
    return len(history) if isinstance(history, list | tuple) else 0


def error_status(error: BaseException) -> int | None:
    response = _attribute(error, "response")
    for holder, name in (
        (error, "status_code"),
        (error, "http_status"),
        (error, "status"),
        (response, "status_code"),
    ):
        status = _attribute(holder, name)
        if isinstance(status, int) and 400 <= status < 600:
            return status
    return None


def _attribute(holder: object, name: str) -> Any:
    try:
        return getattr(holder, name, None)
    except Exception:  # An SDK's property may raise when it has nothing to give.
        return None
