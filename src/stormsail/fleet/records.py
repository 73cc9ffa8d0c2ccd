"""What is kept on each shelf, and how a record is changed. Times are the server's, in milliseconds."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import ClassVar, Generic, Literal, NamedTuple, TypeVar

import msgspec

from stormsail.fleet.backend import FOREVER, Backend, Write

# The one shelf that workers poll. Its NEWS changes with each verdict or switch, and its EPOCH with a flush.
PULSE = "pulse"
NEWS = "news"
EPOCH = "epoch"

MAX_NAMES = 200  # Of dependencies, in one worker's report and in one sample.
MAX_ACTIONS = 100
SAMPLE_MS = 10_000
HISTORY_MS = 900_000


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    shelf: ClassVar[str]
    is_news: ClassVar[bool] = False

    def life(self, now: int) -> int:
        return FOREVER


class Verdict(Record, frozen=True):
    """The fleet's breaker for one dependency. An open one is half-open after `until`."""

    shelf = "verdicts"
    is_news = True

    state: Literal["closed", "open", "forced"]
    cause: str
    at: int
    until: int = 0
    failed_probes: int = 0
    sender: str | None = None  # The operator, if one decided.
    # Once an operator has acted there is always a record, or a worker that missed the release would take
    # its absence for a loss, and force the breaker again.
    kept: bool = False

    def life(self, now: int) -> int:
        return FOREVER if self.kept else max(0, self.until - now) + HISTORY_MS


class Switch(Record, frozen=True):
    shelf = "switches"
    is_news = True

    on: bool
    at: int
    sender: str


class Action(msgspec.Struct, frozen=True):
    at: int
    sender: str
    what: str


class Actions(Record, frozen=True):
    shelf = "actions"

    newest_first: list[Action]


class DependencyReport(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    group: str
    state: str = "closed"
    available: bool = True
    cause: str | None = None
    slots: int | None = None
    slots_shared: bool = True
    slots_in_use: int = 0
    timeout: float | None = None
    rate_limit: tuple[int, float] | None = None


class FeatureReport(msgspec.Struct, frozen=True):
    name: str
    needs: tuple[str, ...]
    essential: bool


class Report(Record, frozen=True):
    """What one live worker has."""

    shelf = "workers"

    dependencies: list[DependencyReport]
    features: list[FeatureReport]


class Counts(msgspec.Struct, omit_defaults=True):
    ok: int = 0
    refused: int = 0
    failed: int = 0
    rejected: int = 0
    seconds: float = 0.0
    latencies: dict[int, int] = {}  # Calls in each band.
    busiest: int = 0  # The most calls of one worker.


class Period(Record, frozen=True):
    """The whole fleet's calls in the SAMPLE_MS from the time in its key."""

    shelf = "samples"

    counts: dict[str, Counts]

    def life(self, now: int) -> int:
        return HISTORY_MS


R = TypeVar("R", bound=Record)


class Shelf(NamedTuple, Generic[R]):
    now: int
    records: dict[str, R]


def read(backend: Backend, kind: type[R], key: str | None = None) -> Shelf[R]:
    now, texts = backend.read(kind.shelf, key)
    return Shelf(now, {key: record for key, text in texts.items() if (record := _decode(kind, text))})


def change(
    backend: Backend, kind: type[R], key: str, decide: Callable[[R | None, int], R | None]
) -> tuple[int, R | None]:
    """Store what `decide` makes of the record and the time, unless None. Gives both as they now are."""
    while True:  # Each lost race is another writer's success.
        now, texts = backend.read(kind.shelf, key)
        text = texts.get(key, "")
        old = _decode(kind, text)
        new = decide(old, now)
        if new is None:
            return now, old
        write = Write(kind.shelf, key, encode(new), new.life(now), text)
        if backend.write(write, *([news()] if kind.is_news else [])):
            return now, new


def news() -> Write:
    return Write(PULSE, NEWS, token(), FOREVER)


def token() -> str:
    return os.urandom(8).hex()


def encode(record: Record) -> str:
    return msgspec.json.encode(record).decode()


def after(old: Verdict | Switch | None, now: int) -> int:
    """The time of a record that follows this one: later, even if the server's clock was set back."""
    return now if old is None else max(now, old.at + 1)


def note_action(backend: Backend, sender: str, what: str) -> None:
    def added(old: Actions | None, now: int) -> Actions:
        return Actions([Action(now, sender, what), *(old.newest_first if old else [])][:MAX_ACTIONS])

    change(backend, Actions, "", added)


def _decode(kind: type[R], text: str) -> R | None:
    try:
        record: R = _decoder(kind).decode(text)
    except msgspec.DecodeError:  # One unreadable record must not stop all sharing.
        return None
    return record


_decoder = functools.cache(msgspec.json.Decoder)
