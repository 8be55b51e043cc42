"""Keeps the event reader in step with the experiments, and counts what it could not use."""

from collections import Counter
from collections.abc import Sequence

from stream.arrays import Codes, Flags, Ints
from stream.events.arrays import Conversions, Impressions
from stream.events.dropped import shown
from stream.events.reader import Reader, Reading
from stream.events.schema import Schema
from stream.experiment.file import Experiment
from stream.experiment.goal import NO_METRIC
from stream.experiment.revisions import Definition
from stream.records.checkpoint import GroupState

_OTHER_METRICS, _SHOWN_METRICS = 100, 20
_MORE = "(others)"


class Intake:
    def __init__(self, state: GroupState) -> None:
        self._state = state
        self._schemas: dict[int, Schema] = {}
        self._since_ms: dict[int, int] = {}
        self._reader: Reader | None = None

    def define(self, number: int, definition: Definition, since_ms: int) -> None:
        known = self._schemas.get(number)
        if known is None or known.experiment is not definition.experiment:
            self._schemas[number], self._since_ms[number] = Schema(definition.experiment, definition.catalog), since_ms
            self._reader = None

    def drop(self, number: int) -> None:
        del self._schemas[number], self._since_ms[number]
        self._reader = None

    def impressions(self, records: Sequence[bytes | None], append_ms: Ints | None) -> tuple[Impressions, Reading]:
        batch, reading = self._current().impressions(records, append_ms)
        return batch, self._counted(reading)

    def conversions(self, records: Sequence[bytes | None], append_ms: Ints | None) -> tuple[Conversions, Reading]:
        batch, reading = self._current().conversions(records, append_ms)
        return batch, self._counted(reading)

    def lack_context(self, codes: Codes, numbers: Ints) -> Flags:
        return self._current().lack_context(codes, numbers)

    def metrics_seen(self, experiment: Experiment) -> dict[str, int]:
        """Conversions by metric: this experiment's own, and the commonest others."""
        seen = self._state.metrics
        own = {metric: seen.get(metric, 0) for metric in (experiment.goal.metric, *experiment.other_metrics)}
        return own | dict(Counter(seen).most_common(_SHOWN_METRICS))

    def _current(self) -> Reader:
        """Made again only when it is needed, however many commands have come."""
        if self._reader is None:
            self._reader = Reader(self._schemas, self._since_ms, self._state.exact_ids_until_ms)
        return self._reader

    def _counted(self, reading: Reading) -> Reading:
        rejected = self._state.rejected
        for error in reading.rejected.values():
            rejected[error.reason] = rejected.get(error.reason, 0) + 1
        self._state.foreign += reading.foreign
        self._state.unheeded += reading.unheeded
        seen = self._state.metrics
        for metric, count in reading.metrics.most_common():
            if metric not in seen and metric != NO_METRIC and metric not in self._state.join.metric_codes:
                metric = shown(metric) if len(seen) < len(self._state.join.metric_codes) + _OTHER_METRICS else _MORE
            seen[metric] = seen.get(metric, 0) + count
        return reading
