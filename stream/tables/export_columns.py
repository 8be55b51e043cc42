"""The columns of an export of trials, whatever its format."""

from collections.abc import Sequence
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


def export_columns(catalog: Catalog, trials: Trials) -> list[ExportColumn]:
    """`trials` must have been through `with_known_delays`."""
    titles, always = own_titles(catalog), np.ones(len(trials), np.bool_)
    periods = group_rows(trials.period)
    period_names = list(map(period_text, trials.period[periods.first].tolist()))
    columns = [
        ExportColumn(titles["time"], "time", trials.time_ms, trials.time_ms > 0),
        ExportColumn(titles["period"], "name", periods.of_row, always, period_names),
        ExportColumn(titles["arm"], "name", trials.arm, trials.arm != Arm.NONE, list(map(arm_text, Arm))),
    ]
    readings = readings_by_column(catalog, trials)
    for place, (column, codes) in enumerate(zip(catalog.columns, catalog.padded(trials.codes).T, strict=True)):
        if column.kind == "number":
            columns.append(ExportColumn(column.name, "number", readings[place], readings[place] > 0))
        elif column.kind == "text":
            which, names = named_texts(column, readings[place])
            columns.append(ExportColumn(column.name, "text", which, readings[place] > 0, names))
        else:
            columns.append(ExportColumn(column.name, "name", codes.astype(np.int32) - 1, codes > 0, column.values))
    for role, counts, least in (
        ("impressions", trials.impressions, 0),
        ("converted", trials.conversions, 0),
        ("delay_ms", trials.delay_ms, 0),
        ("visitor", trials.visitor, 1),
        ("snapshot", trials.snapshot, 1),
    ):
        values = np.zeros(len(trials), np.int64) if counts is None else counts.astype(np.int64, copy=False)
        columns.append(ExportColumn(titles[role], "count", values, values >= least))
    chances = np.zeros(len(trials), np.float32) if trials.propensity is None else trials.propensity.astype(np.float32)
    columns.append(ExportColumn(titles["propensity"], "chance", chances, chances > 0))
    if catalog.goal.value:
        columns.append(ExportColumn(titles["value"], "amount", trials.values, always))
    for index, metric in enumerate(catalog.metrics):
        counts, observed = trials.metric_counts(index)
        columns.append(ExportColumn(metric_title(catalog, metric), "count", counts.astype(np.int64), observed))
    return columns
