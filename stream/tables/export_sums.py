"""`export`: trials summed by hour, as CSV."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TextIO

import numpy as np

from stream.arrays import Array, Readings
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.records.trials import Trials, period_text
from stream.tables.amounts import amount_text
from stream.tables.context_cells import named_texts, number_cells, readings_by_column, text_cell
from stream.tables.fields import arm_text, as_text
from stream.tables.header import metric_title, own_titles

_CHUNK_ROWS = 5_000


def write_table(file: TextIO, catalog: Catalog, tallies: Trials | Iterable[Trials]) -> None:
    """Writes CSV that `read_table` turns back into these tallies, and in which a spreadsheet runs nothing."""
    titles = own_titles(catalog)
    names = [as_text(column.name) for column in catalog.columns]
    writer = csv.writer(file, lineterminator="\n")
    outcomes = [titles["impressions"], titles["conversions"], *[titles["value"]] * catalog.goal.value]
    metrics = [as_text(metric_title(catalog, metric)) for metric in catalog.metrics]
    parts = iter([tallies] if isinstance(tallies, Trials) else tallies)
    first = list(islice(parts, 1))  # before the header, so that trials which cannot be read leave no empty table
    writer.writerow([titles["period"], titles["arm"], *names, *outcomes, *metrics])
    for each in chain(first, parts):
        writer.writerows(_rows(catalog, each))


def _rows(catalog: Catalog, tallies: Trials) -> Iterator[tuple[object, ...]]:
    periods = {period: period_text(period) for period in np.unique(tallies.period).tolist()}
    arms = {arm: arm_text(arm) for arm in Arm}
    texts = [np.array(["", *map(as_text, column.values)], object) for column in catalog.columns]
    order = np.lexsort((*tallies.row_columns()[::-1], tallies.arm, np.abs(tallies.period)))
    for start in range(0, len(order), _CHUNK_ROWS):
        part = tallies[order[start : start + _CHUNK_ROWS]]
        cells: list[Iterable[object]] = [
            text[codes] for text, codes in zip(texts, catalog.padded(part.codes).T, strict=True)
        ]
        for place, readings in readings_by_column(catalog, part).items():
            cells[place] = _cells(catalog.columns[place], readings)
        when, arm = map(periods.get, part.period.tolist()), map(arms.get, part.arm.tolist())
        cells += [part.impressions.tolist(), part.conversions.tolist()]
        if catalog.goal.value:
            cells.append(map(amount_text, part.values.tolist()))
        for index in range(len(catalog.metrics)):
            counts, observed = part.metric_counts(index)
            cells.append(np.where(observed, counts.astype(object), ""))
        yield from zip(when, arm, *cells, strict=True)


def _cells(column: Column, readings: Readings) -> Array:
    if column.kind == "number":
        return number_cells(readings).astype(str)
    index, names = named_texts(column, readings)
    return np.array(list(map(text_cell, names)), object)[index]
