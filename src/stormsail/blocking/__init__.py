"""The engine and the saga functions without `await`, for Django, Flask and scripts."""

from stormsail.blocking.body import gather, lock, pivot, publish, receive, record, run, sleep, spawn
from stormsail.blocking.engine import Engine, Run
from stormsail.context import current_step
from stormsail.sagas import saga, step, task

__all__ = [
    "Engine",
    "Run",
    "current_step",
    "gather",
    "lock",
    "pivot",
    "publish",
    "receive",
    "record",
    "run",
    "saga",
    "sleep",
    "spawn",
    "step",
    "task",
]
