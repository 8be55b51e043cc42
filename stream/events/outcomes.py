"""A conversion's metric, value and id as arrays, and which experiments heed it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from stream.arrays import Array, Flags, Floats, Hashes, Ints
from stream.events.arrays import ANY_EXPERIMENT, metric_hashes
from stream.events.ids import NO_ID, hash_ids
from stream.events.wire import Conversion, as_value
from stream.experiment.file import Experiment
from stream.experiment.goal import NO_METRIC


class Outcomes(NamedTuple):
    """For each conversion of a batch. A column is None if no conversion has that field."""

    metric: Hashes | None
    value: Floats | None
    id: Hashes | None
    heeded: Flags  # some experiment that it could convert names its metric
    needs_value: Flags  # for one of those it is a goal with a value
    names: Counter[str]


class Heeding:
    def __init__(self, experiments: Mapping[int, Experiment]) -> None:
        # Keys are (an experiment's number, or ANY_EXPERIMENT; a metric).
        self._heeded = set() if experiments else {(ANY_EXPERIMENT, NO_METRIC)}
        self.valued: dict[tuple[int, str], Experiment] = {}
        for number, experiment in experiments.items():
            for named in (number, ANY_EXPERIMENT):
                self._heeded.update((named, metric) for metric in (experiment.goal.metric, *experiment.other_metrics))
                if experiment.goal.value:
                    self.valued[named, experiment.goal.metric] = experiment
        self.metrics = {metric for _, metric in self._heeded}
        by_visitor = (experiment for experiment in experiments.values() if experiment.attribution == "visitor")
        self._visitor_goals = metric_hashes(list({experiment.goal.metric for experiment in by_visitor}))

    def are_visitor_goals(self, metrics: Hashes | None) -> Flags:
        """Which of these metrics are the goal of an experiment that attributes by visitor."""
        return np.asarray(np.equal.outer(0 if metrics is None else metrics, self._visitor_goals).any(axis=-1))

    def read(self, events: Sequence[Conversion], numbers: Ints) -> Outcomes:
        metrics = [event.metric or NO_METRIC for event in events]
        pairs, names = list(zip(numbers.tolist(), metrics, strict=True)), Counter(metrics)
        heeded, needs_value = (
            np.array([pair in own for pair in pairs], np.bool_) for own in (self._heeded, self.valued)
        )
        hashes: Array | None = None
        if names.keys() - {NO_METRIC}:
            by_name = dict(zip(names, metric_hashes(list(names)).tolist(), strict=True))
            hashes = np.array([by_name[metric] for metric in metrics], np.uint64)
        values, ids = [event.value for event in events], [event.id for event in events]
        value = None if values.count(None) == len(values) else np.array(list(map(as_value, values)), np.float64)
        return Outcomes(
            hashes, value, None if ids.count(None) == len(ids) else _id_hashes(ids), heeded, needs_value, names
        )


def _id_hashes(ids: list[object]) -> Hashes:
    """0 for none. Any JSON is an id, since a producer may have had a field of its own by this name."""
    ids = [int(id) if type(id) is float and id.is_integer() else id for id in ids]
    hashes = hash_ids([id if id is None or type(id) in (str, int) else msgspec.json.encode(id).decode() for id in ids])
    hashes[hashes == NO_ID] = 0
    return hashes
