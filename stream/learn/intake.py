"""Keeps the event reader in step with the experiments, and counts what it could not use."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from stream.arrays import Codes, Flags, Ints
from stream.events.arrays import Conversions, Impressions
from stream.events.dropped import shown_metric
from stream.events.reader import Reader
from stream.events.reading import Reading
from stream.events.schema import Schema
from stream.experiment.file import Experiment
from stream.experiment.revisions import Definition
from stream.records.checkpoint import GroupState

_OTHER_METRICS, _SHOWN_METRICS = 100, 20
_MINUTE_MS = 60_000


class Intake:
    def __init__(self, state: GroupState) -> None:
        self._state = state
        self._schemas: dict[int, Schema] = {}
        self._since_ms: dict[int, int] = {}
        self._reader: Reader | None = None
        self._foreign = Counter[int]()  # impressions of experiments that the group does not have, by the minute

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
        if reading.foreign_ms is not None:
            minutes, counts = np.unique(reading.foreign_ms // _MINUTE_MS, return_counts=True)
            self._foreign.update(dict(zip(minutes.tolist(), counts.tolist(), strict=True)))
        return batch, self._counted(reading)

    def take_foreign(self) -> tuple[Ints, Ints] | None:
        """The foreign impressions since the last call: the last millisecond of each minute, and how many it had."""
        counts, self._foreign = self._foreign, Counter()
        return ((np.array(list(counts)) + 1) * _MINUTE_MS - 1, np.array(list(counts.values()))) if counts else None

    def conversions(self, records: Sequence[bytes | None], append_ms: Ints | None) -> tuple[Conversions, Reading]:
        batch, reading = self._current().conversions(records, append_ms)
        return batch, self._counted(reading)

    def past_orders(self, records: Sequence[bytes]) -> Conversions:
        """These are in no count."""
        return self._current().conversions(records, None)[0]

    def count_rejected_by_ingest(self, count: int, foreign: int) -> None:
        """Apart from the learner's own reasons, since ingest has its own metric and alert for them."""
        self._state.foreign += foreign
        self._state.rejected["ingest"] = self._state.rejected.get("ingest", 0) + count

    def lack_context(self, codes: Codes, numbers: Ints) -> Flags:
        return self._current().contexts.lacking(codes, numbers)

    @property
    def is_slot(self) -> Flags:
        """By an experiment's number and a column of its codes."""
        return self._current().is_slot

    def spelling(self, number: int, key: str, reading: int) -> str | None:
        """Of a text that one of an experiment's keys has had lately."""
        return self._schemas[number].keys.caches[key].spelling(reading)

    def metrics_seen(self, experiment: Experiment) -> dict[str, int]:
        """Conversions by metric: this experiment's own, and the commonest of those that may have been meant for it.

        What another experiment of the group heeds is taken to be meant for that one, once this one's goal has come.
        """
        seen, heeded = self._state.metrics, self._current().heeded_metrics
        own = {metric: seen.get(metric, 0) for metric in (experiment.goal.metric, *experiment.other_metrics)}
        others = {metric: n for metric, n in seen.items() if not (own[experiment.goal.metric] and metric in heeded)}
        return own | dict(Counter(others).most_common(_SHOWN_METRICS))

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
        if reading.metrics:
            self._count_metrics(reading.metrics)
        return reading

    def _count_metrics(self, counts: Counter[str]) -> None:
        """Of those that nobody heeds it keeps the commonest, but always the last batch's, so a new mistake is seen."""
        seen, heeded = self._state.metrics, self._current().heeded_metrics
        others = Counter({metric: count for metric, count in counts.items() if metric not in heeded})
        if others:
            known = Counter({metric: count for metric, count in seen.items() if metric not in heeded})
            for metric, _ in known.most_common()[_OTHER_METRICS:]:
                del seen[metric]
        for metric in sorted(heeded & counts.keys()):
            seen[metric] = seen.get(metric, 0) + counts[metric]
        for metric, count in others.most_common(_SHOWN_METRICS):
            seen[shown_metric(metric)] = seen.get(shown_metric(metric), 0) + count
