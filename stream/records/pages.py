"""A page of trials as it is stored: a column at a time, each in the narrowest type that holds it.

A column that is all zeros is left out. Columns are named, so more can be added.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from stream.arrays import Array, Flags, Ints, Packed
from stream.errors import FormatError
from stream.grouping import group_rows
from stream.hashing import hash_rows
from stream.records.envelope import read, seal
from stream.records.trials import Trials

_PAGE_BYTES = 900_000  # before narrowing, so a page always fits in a Kafka record
_ROW_BYTES = 40  # at the most, without its codes
_BLOCK_ORDERS = 64


class Page(NamedTuple):
    """An empty page marks the point at which an edit added names."""

    trials: Trials
    sizes: tuple[int, ...]  # of the catalog at the time
    table: str = ""  # names the table that these rows with counts came from; empty for single trials

    def parts(self) -> Iterator["Page"]:
        """Pages that each fit in one record."""
        trials = self.trials
        more = (trials.metric_delay_ms, trials.value, trials.metrics, trials.observed, trials.readings)
        step = _PAGE_BYTES // (_ROW_BYTES + 2 * len(self.sizes) + sum(c[:1].nbytes for c in more if c is not None))
        if len(self.trials) <= step:
            yield self
        else:
            yield from (self._replace(trials=self.trials[at : at + step]) for at in range(0, len(self.trials), step))

    def first(self, rows: int) -> "Page":
        return self._replace(trials=self.trials[:rows])

    def after(self, rows: int) -> "Page":
        return self._replace(trials=self.trials[rows:]) if rows else self

    def to_bytes(self) -> bytes:
        trials = self.trials
        first_ms = int(trials.time_ms[0]) if len(trials) else 0
        columns = {
            "time": np.diff(trials.time_ms, prepend=first_ms),
            "arm": trials.arm,
            "codes": trials.codes.T,
            "impressions": trials.impressions - 1 if self.table else None,
            "conversions": trials.conversions,
            "visitor": trials.visitor,
            "delay": None if trials.delay_ms is None else trials.delay_ms[trials.conversions > 0],
            "snapshot": trials.snapshot,
            "propensity": trials.propensity,
            "metrics": trials.metrics,
            "observed": trials.observed,
            "readings": None if trials.readings is None else trials.readings.T,
        }
        if trials.value is not None:  # most are zero, so only the others are stored, with their places
            columns |= {"has value": np.packbits(trials.value != 0), "value": trials.value[trials.value != 0]}
        if trials.metric_delay_ms is not None:
            columns["metric delay"] = trials.metric_delay_ms[_happened(trials.metrics, trials.metric_delay_ms.shape)]
        kept = {name: _narrowed(column) for name, column in columns.items() if column is not None and column.any()}
        return seal("trials", 1, _Page(len(trials), self.sizes, self.table, first_ms, kept))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Page":
        stored = read("trials", data, _Page)

        def given(name: str, dtype: type) -> Array | None:
            return stored.columns[name].unpack(dtype) if name in stored.columns else None

        def column(name: str, dtype: type, shape: tuple[int, ...] = (stored.rows,)) -> Array:
            return np.zeros(shape, dtype) if (found := given(name, dtype)) is None else found

        conversions, delay_ms = column("conversions", np.int64), np.zeros(stored.rows, np.int64)
        if "delay" in stored.columns:
            delay_ms[conversions > 0] = column("delay", np.int64)
        value, metrics, metric_delay_ms = None, given("metrics", np.uint32), None
        if "value" in stored.columns:
            value = np.zeros(stored.rows)
            value[np.unpackbits(column("has value", np.uint8), count=stored.rows) == 1] = column("value", np.float64)
        if metrics is not None and "metric delay" in stored.columns:
            metric_delay_ms = np.zeros((stored.rows, int(metrics.max()).bit_length()), np.int64)
            metric_delay_ms[_happened(metrics, metric_delay_ms.shape)] = column("metric delay", np.int64)
        trials = Trials(
            time_ms=stored.first_ms + column("time", np.int64).cumsum(),
            arm=column("arm", np.uint8),
            codes=np.ascontiguousarray(column("codes", np.uint16, (len(stored.sizes), stored.rows)).T),
            impressions=column("impressions", np.int64) + 1,
            conversions=conversions,
            visitor=None if stored.table else column("visitor", np.uint32),
            delay_ms=None if stored.table else delay_ms,
            snapshot=given("snapshot", np.uint32),
            propensity=given("propensity", np.float32),
            metric_delay_ms=metric_delay_ms,
            value=value,
            metrics=metrics,
            observed=given("observed", np.uint32),
            readings=None if (readings := given("readings", np.uint32)) is None else np.ascontiguousarray(readings.T),
        )
        return cls(trials, stored.sizes, stored.table)


def table_pages(table: Trials, sizes: tuple[int, ...], name: str) -> Iterator[Page]:
    """A table in the order in which it is learned: by period, and within one as if shuffled.

    So any run of rows is a fair sample of the layouts of its periods, and a large table can be learned in pieces.
    """
    keys = [table.arm, *table.row_columns()]
    if table.value is not None and table.value.any():
        table, block = _in_blocks(table, table.value != 0)
        keys = [table.arm, *table.row_columns(), block]
    return Page(table[np.lexsort((hash_rows(keys), table.time_ms))], sizes, name).parts()


def _in_blocks(table: Trials, has_value: Flags) -> tuple[Trials, Ints]:
    """Deals each cell's orders into numbered blocks, and gives each block an equal part of the cell's other rows.

    Orders are rows of their own. Without this, a page could hold thousands of them and none of the trials that did
    not convert.
    """
    cell = group_rows(table.time_ms, table.arm, *table.row_columns()).of_row
    blocks = (1 + np.bincount(cell, has_value).astype(np.int64) // _BLOCK_ORDERS)[cell]
    copies = np.where(has_value, 1, blocks)
    source = np.repeat(np.arange(len(table)), copies)
    copy = np.arange(len(source)) - (np.cumsum(copies) - copies)[source]
    block = np.where(has_value[source], (np.cumsum(has_value) % blocks)[source], copy)
    conversions, others = (
        (counts[source] + copy) // copies[source]
        for counts in (table.conversions, table.impressions - table.conversions)
    )
    dealt = msgspec.structs.replace(table[source], impressions=conversions + others, conversions=conversions)
    return dealt[dealt.impressions > 0], block[dealt.impressions > 0]


def read_tallies(data: bytes | None) -> Trials:
    """0.1.0 stored trials only as sums by hour."""
    packed, types = read("tallies", data, list[Packed]), (np.int64, np.int64, np.uint16, np.int64, np.int64)
    if len(packed) != len(types):
        raise FormatError("not readable tallies: a column is missing")
    return Trials(*(column.unpack(dtype) for column, dtype in zip(packed, types, strict=True)))


def tallies_prefix(name: str, era: str) -> str:
    """What the keys of an experiment's tallies start with."""
    return f"{name}/{era}/"


class _Page(msgspec.Struct, array_like=True):
    rows: int
    sizes: tuple[int, ...]
    table: str
    first_ms: int
    columns: dict[str, Packed]


def _happened(metrics: Array | None, shape: tuple[int, ...]) -> Flags:
    """For each row and metric."""
    return np.zeros(shape, np.bool_) if metrics is None else metrics[:, None] >> np.arange(shape[1]) & 1 == 1


def _narrowed(column: Array) -> Packed:
    if column.dtype.kind != "f":
        low, high = int(column.min()), int(column.max())
        column = column.astype(np.min_scalar_type(high if low >= 0 else min(low, -high - 1)), copy=False)
    return Packed.of(column)
