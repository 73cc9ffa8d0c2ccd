"""Durable sagas.

A run's body is replayed from its log (`machine`). Each turn, `progress` decides what to record and what
to begin, with no I/O. `execution` commits that and only then begins it. A `worker` hosts the executions.
"""

from stormsail.sagas.body import lock, pivot, publish, receive, record, sleep, spawn
from stormsail.sagas.definitions import Call, Saga, saga, task
from stormsail.sagas.engine import Engine
from stormsail.sagas.history import HistoryEntry
from stormsail.sagas.run import Run
from stormsail.sagas.steps import Step, resources, step

__all__ = [
    "Call",
    "Engine",
    "HistoryEntry",
    "Run",
    "Saga",
    "Step",
    "lock",
    "pivot",
    "publish",
    "receive",
    "record",
    "resources",
    "saga",
    "sleep",
    "spawn",
    "step",
    "task",
]
