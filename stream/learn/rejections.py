"""Works out which experiments a batch's dead letters were meant for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import msgspec

from stream.events import wire
from stream.events.notes import Rejection
from stream.experiment.file import Experiment
from stream.experiment.goal import NO_METRIC

Kind: TypeAlias = Literal["impressions", "conversions"]

_MOST_READ = 32  # of a batch, so that a flood of bad records is not read twice


class _Address(msgspec.Struct):
    experiment: Any = None
    metric: Any = None
    alias: Any = None


_ADDRESS = msgspec.json.Decoder(_Address)


def whose_rejected(
    kind: Kind, records: Sequence[bytes | None], experiments: Mapping[str, Experiment]
) -> dict[str, float]:
    """About how many were for each experiment."""
    counts: dict[str, float] = {}
    for (named, metric), count in _addresses(records).items():
        for name, experiment in experiments.items():
            if _is_for(experiment, kind, named, metric):
                counts[name] = counts.get(name, 0.0) + count
    return counts


def rejection_times(kind: Kind, rejections: Sequence[Rejection], experiment: Experiment) -> list[int]:
    """Of those of ingest's dead letters that were for this experiment."""
    return [
        each.time_ms
        for each in rejections
        if each.kind == kind and _is_for(experiment, kind, each.experiment, each.metric or NO_METRIC)
    ]


def _is_for(experiment: Experiment, kind: Kind, named: str | None, metric: str) -> bool:
    """A conversion counts for the experiments whose goal it could have converted."""
    if kind == "impressions":
        return named == experiment.name
    return named in (experiment.name, None) and metric == experiment.goal.metric


def _addresses(records: Sequence[bytes | None]) -> dict[tuple[str | None, str], float]:
    """By experiment and metric. A record that is not even a JSON object is nobody's."""
    read, found = records[:: -(-len(records) // _MOST_READ)], Counter[tuple[str | None, str]]()
    for record in read:
        try:
            address = wire.parse(wire.unframed(record), _ADDRESS)
        except wire.BadEvent:
            continue
        if address.alias is None:
            found[str(address.experiment) if address.experiment else None, str(address.metric or NO_METRIC)] += 1
    return {address: count * len(records) / len(read) for address, count in found.items()}
