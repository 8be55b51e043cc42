"""Optimise a page's layout while it serves traffic."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stream.client import Client
    from stream.control.admin import Admin
    from stream.decide.decision import Decision
    from stream.decide.policy import Policy
    from stream.errors import Conflict, InputError, Unavailable, UnknownExperiment
    from stream.experiment.file import Experiment
    from stream.learn.learner import Learner
    from stream.records.snapshot import Snapshot
    from stream.tables.table import read_table

__all__ = [
    "Admin",
    "Client",
    "Conflict",
    "Decision",
    "Experiment",
    "InputError",
    "Learner",
    "Policy",
    "Snapshot",
    "Unavailable",
    "UnknownExperiment",
    "read_table",
]

# Loaded on first use, so that `mvt-stream --help` pays for neither numba nor Kafka.
_HOMES = {
    "Admin": "control.admin",
    "Client": "client",
    "Conflict": "errors",
    "Decision": "decide.decision",
    "Experiment": "experiment.file",
    "InputError": "errors",
    "Learner": "learn.learner",
    "Policy": "decide.policy",
    "Snapshot": "records.snapshot",
    "Unavailable": "errors",
    "UnknownExperiment": "errors",
    "read_table": "tables.table",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'stream' has no attribute {name!r}")
    return getattr(import_module(f"stream.{_HOMES[name]}"), name)
