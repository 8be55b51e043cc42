"""The columns of an export, whatever its format."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from stream.arrays import Array, Flags
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.grouping import group_rows
from stream.records.trials import Trials, period_text
from stream.tables.context_cells import named_texts, readings_by_column
from stream.tables.fields import arm_text
from stream.tables.header import metric_title, own_titles

_NO_DELAY = -1


class ExportColumn(NamedTuple):
    title: str
    kind: Literal["time", "name", "text", "number", "count", "chance", "amount"]
    values: Array  # epoch milliseconds, indexes into `names`, readings, whole numbers, probabilities or amounts
    given: Flags  # the other cells are empty
    names: Sequence[str] = ()


def with_known_delays(trials: Trials) -> Trials:
    """Marks the rows that have no delay, since a delay of 0 is also a real one."""
    if trials.delay_ms is None:
        return replace(trials, delay_ms=np.full(len(trials), _NO_DELAY))
    known = (trials.impressions == 1) & (trials.conversions == 1)
    return replace(trials, delay_ms=np.where(known, trials.delay_ms.astype(np.int64), _NO_DELAY))


def trial_columns(catalog: Catalog, trials: Trials) -> list[ExportColumn]:
    """`trials` must have been through `with_known_delays`."""
    titles = own_titles(catalog)
    chances = np.zeros(len(trials), np.float32) if trials.propensity is None else trials.propensity.astype(np.float32)

    def count(role: str, counts: Array | None, least: int) -> ExportColumn:
        values = np.zeros(len(trials), np.int64) if counts is None else counts.astype(np.int64, copy=False)
        return ExportColumn(titles[role], "count", values, values >= least)

    return [
        ExportColumn(titles["time"], "time", trials.time_ms, trials.time_ms > 0),
        *_cell_columns(catalog, trials, "converted"),
        count("delay_ms", trials.delay_ms, 0),
        count("visitor", trials.visitor, 1),
        count("snapshot", trials.snapshot, 1),
        ExportColumn(titles["propensity"], "chance", chances, chances > 0),
        *_outcome_columns(catalog, trials),
    ]


def sum_columns(catalog: Catalog, sums: Trials) -> list[ExportColumn]:
    return [*_cell_columns(catalog, sums, "conversions"), *_outcome_columns(catalog, sums)]


def _cell_columns(catalog: Catalog, trials: Trials, conversions_role: str) -> Iterator[ExportColumn]:
    """The period, arm, layout and context, and then the two counts."""
    titles, always = own_titles(catalog), np.ones(len(trials), np.bool_)
    periods = group_rows(trials.period)
    period_names = list(map(period_text, trials.period[periods.first].tolist()))
    yield ExportColumn(titles["period"], "name", periods.of_row, always, period_names)
    yield ExportColumn(titles["arm"], "name", trials.arm, trials.arm != Arm.NONE, list(map(arm_text, Arm)))
    readings = readings_by_column(catalog, trials)
    for place, (column, codes) in enumerate(zip(catalog.columns, catalog.padded(trials.codes).T, strict=True)):
        if column.kind == "number":
            yield ExportColumn(column.name, "number", readings[place], readings[place] > 0)
        elif column.kind == "text":
            which, names = named_texts(column, readings[place])
            yield ExportColumn(column.name, "text", which, readings[place] > 0, names)
        else:
            yield ExportColumn(column.name, "name", codes.astype(np.int32) - 1, codes > 0, column.values)
    for role, counts in (("impressions", trials.impressions), (conversions_role, trials.conversions)):
        yield ExportColumn(titles[role], "count", counts.astype(np.int64, copy=False), always)


def _outcome_columns(catalog: Catalog, trials: Trials) -> Iterator[ExportColumn]:
    """The value, if the goal has one, and the signals and guardrails."""
    if catalog.goal.value:
        yield ExportColumn(own_titles(catalog)["value"], "amount", trials.values, np.ones(len(trials), np.bool_))
    for index, metric in enumerate(catalog.metrics):
        counts, observed = trials.metric_counts(index)
        yield ExportColumn(metric_title(catalog, metric), "count", counts.astype(np.int64), observed)
