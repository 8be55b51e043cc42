"""Turns a table's columns of signals and guardrails into the bits of `Trials`.

All the trials of a row of `Trials` have the same bits, so a table's row with "100 impressions, 3 errors" is split in
two. Such counts do not say which of the impressions converted. That is enough for a guardrail, which needs only the
metric's rate, but not for a signal, which is then left out.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from stream.arrays import Ints
from stream.errors import InputError
from stream.experiment.catalog import Catalog
from stream.records.trials import Trials
from stream.tables.fields import UNKNOWN
from stream.tables.header import Header, metric_title


class MetricColumns:
    """Give it each chunk of a table with `add`, and then the whole table with `finish`."""

    def __init__(self, catalog: Catalog, header: Header) -> None:
        self._catalog, self._header = catalog, header
        goal = catalog.goal.metric
        self._goal = catalog.metrics.index(goal) if goal in catalog.metrics else None
        self._first_empty: dict[int, int] = {}  # a row's number, by metric
        self._has_zero, self._has_count, self._only_counts = set[int](), set[int](), set[int]()

    def add(self, trials: Trials, counts: Mapping[int, Ints], numbers: Sequence[int]) -> Trials:
        """`counts` has a column for each metric that the table has. `numbers` are the rows' numbers, for errors."""
        if self._goal is not None:
            counts = {self._goal: trials.conversions, **counts}
        if not counts:
            return trials
        for index, column in counts.items():
            if (over := column > trials.impressions).any():
                raise InputError(
                    f"row {numbers[int(over.argmax())]}, column {self._title(index)}: is above the row's "
                    "impressions; count the impressions that had at least one"
                )
            if (empty := column == UNKNOWN).any():
                self._first_empty.setdefault(index, numbers[int(empty.argmax())])
            for seen, rows in (
                (self._has_zero, column == 0),
                (self._has_count, column > 0),
                (self._only_counts, (column > 0) & (column < trials.impressions)),
            ):
                if rows.any():
                    seen.add(index)
        observed = sum((column != UNKNOWN).astype(np.uint32) << np.uint32(index) for index, column in counts.items())
        trials = replace(trials, observed=observed)
        return _split(trials, {index: column for index, column in counts.items() if self._guards(index)}, counts)

    def finish(self, trials: Trials) -> Trials:
        for index in sorted(self._first_empty.keys() & self._has_count - self._has_zero):
            raise InputError(
                f"row {self._first_empty[index]}, column {self._title(index)}: is empty, which means 'not measured', "
                "and no row has 0; write 0 where it did not happen"
            )
        if trials.metrics is None or trials.observed is None:
            return trials
        kept = ~np.uint32(sum(1 << index for index in self._left_out()))
        return replace(trials, metrics=trials.metrics & kept, observed=trials.observed & kept)

    def remarks(self) -> Iterator[str]:
        catalog = self._catalog
        for index, name in enumerate(catalog.metrics):
            title = self._title(index)
            if index in self._left_out():
                yield f"column {title} is left out: a signal needs one impression a row, to show who went on to convert"
            elif index in self._first_empty:
                yield f"row {self._first_empty[index]}, column {title}: is empty; such rows say nothing about it"
            elif index not in (self._goal, *self._header.metrics) and name in (
                *catalog.goal.signals,
                *catalog.guardrails,
            ):
                yield f"no column {title}, so the table says nothing about it"

    def _left_out(self) -> set[int]:
        return {index for index in self._only_counts if not self._guards(index)}

    def _guards(self, index: int) -> bool:
        return self._catalog.metrics[index] in self._catalog.guardrails

    def _title(self, index: int) -> str:
        return repr(metric_title(self._catalog, self._catalog.metrics[index]))


def _split(trials: Trials, cutting: Mapping[int, Ints], counts: Mapping[int, Ints]) -> Trials:
    """Cuts each row where one of the `cutting` counts ends, and sets the bits of all `counts`.

    A row's impressions are put in a line, of which the first k had a metric whose count is k. The conversions come
    last, so that they and their value usually stay in one row.
    """
    impressions, conversions = trials.impressions, trials.conversions
    ends = np.sort(np.column_stack([*(column.clip(0) for column in cutting.values()), impressions]), axis=1)
    sizes = np.diff(ends, prepend=0)
    row, piece = np.nonzero(sizes)
    end, size = ends[row, piece], sizes[row, piece]
    converted = np.clip(end - (impressions - conversions)[row], 0, size)
    metrics = sum((column[row] >= end).astype(np.uint32) << np.uint32(index) for index, column in counts.items())
    pieces = replace(trials[row], impressions=size, conversions=converted, metrics=metrics)
    if pieces.value is None:
        return pieces
    share = np.where(conversions[row] > 0, converted / conversions[row].clip(1), end == impressions[row])
    return replace(pieces, value=pieces.value * share + 0.0)
