"""The four ways in which a call ends. Breakers, retries, fallbacks and sagas all read this."""

from __future__ import annotations

import enum


class Outcome(enum.StrEnum):
    OK = "ok"
    REFUSED = "refused"
    NOT_SENT = "not_sent"
    UNKNOWN = "unknown"
