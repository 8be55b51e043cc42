"""Trials: the one table type of the join, the models, the analysis and CSV files."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_128_hexdigest

from stream.arrays import Array, Codes, Flags, Floats, Ints, Readings, Singles
from stream.experiment.actions import Import
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.durations import HOUR_MS
from stream.experiment.spans import format_second
from stream.grouping import group_rows
from stream.hashing import hash_rows

PERIOD_MS = HOUR_MS
UNDATED = "undated"
_OF_SINGLE_TRIALS = ("visitor", "delay_ms", "snapshot", "propensity", "metric_delay_ms")


class Trials(msgspec.Struct, frozen=True, eq=False, dict=True):
    """Columns of equal length. A row is one settled impression, or a count of trials that are alike.

    A single trial's time is its impression's. A row with a count has the time at which its period starts: periods
    of a table that are not dates are numbered -1, -2, ... and a table without periods is all period 0.
    """

    time_ms: Ints
    arm: Array
    codes: Codes  # the layout and the context, as `Catalog` numbers them
    impressions: Array  # for open trials, a fraction: how much each has told us so far
    conversions: Array

    # Only single trials have these. None is the same as a column of zeros.
    visitor: Array | None = None  # 32 bits of the visitor's hash; 0 for no visitor
    delay_ms: Ints | None = None  # until the first conversion; 0 if there was none
    snapshot: Array | None = None  # the sequence number of the snapshot that chose the layout; 0 if not given
    propensity: Singles | None = None  # the chance that the layout would be chosen; 0 if not given
    metric_delay_ms: Ints | None = None  # as `delay_ms`, with a column for each of the catalog's metrics

    # Any row may have these, and None is again a column of zeros.
    value: Floats | None = None  # the sum of the goal's values, refunds included, so it may be below zero
    # Bit k stands for the catalog's k-th signal or guardrail. All the trials of a row have the same bits.
    metrics: Array | None = None  # which of them happened
    observed: Array | None = None  # which of them are known; of the others, nothing is
    readings: Readings | None = None  # a column for each of the catalog's binned keys; see experiment/readings.py
    decision_age: Array | None = None  # only in a report's tallies; see analysis/decision_ages.py

    @classmethod
    def empty(cls, columns: int) -> "Trials":
        none = np.zeros(0, np.int64)
        return cls(none, none, np.zeros((0, columns), np.uint16), none, none)

    @classmethod
    def concatenated(cls, parts: Sequence["Trials"]) -> "Trials":
        """The rows of all parts, in order. Codes from earlier revisions are padded to the widest."""
        columns: dict[str, Array] = {}
        for name in cls.__struct_fields__:
            given = [getattr(part, name) for part in parts]
            if present := [column for column in given if column is not None]:
                shape, dtype = max(column.shape[1:] for column in present), present[0].dtype
                filled = [
                    np.zeros((len(p), *shape), dtype) if c is None else c for p, c in zip(parts, given, strict=True)
                ]
                columns[name] = np.concatenate([padded(column, *shape) for column in filled] if shape else filled)
        return cls(**columns)

    @classmethod
    def counted(cls, time_ms: Ints, codes: Codes, impressions: Array, conversions: Array) -> "Trials":
        """Rows that belong to no arm."""
        return cls(time_ms, np.full(len(codes), int(Arm.NONE)), codes, impressions, conversions)

    @classmethod
    def merged(cls, parts: Sequence["Trials"]) -> "Trials":
        """As `compacted` with times cut to their period, in an order that depends on the content alone.

        The rows of one period, arm, layout and context are next to each other.
        """
        rows = cls.concatenated([part._in_periods() for part in parts]).compacted()
        cell = hash_rows([rows.time_ms, rows.arm, *rows.row_columns()])
        more = [column for column in (*rows._metric_bits(), *rows._ages()) if column.any()]
        if rows.value is not None and rows.value.any():
            more += [rows.impressions, rows.conversions, (rows.value + 0.0).view(np.uint64)]
        return rows[np.lexsort((hash_rows(more), cell)) if more else np.argsort(cell)]

    def by_period(self) -> "Trials":
        """As `merged`, but in order of first appearance."""
        return self._in_periods().compacted()

    def _in_periods(self) -> "Trials":
        return msgspec.structs.replace(self, time_ms=self.period, **dict.fromkeys(_OF_SINGLE_TRIALS))

    def row_columns(self) -> list[Array]:
        """Those that tell one layout and context from another. Readings that are all 0 are the same as none."""
        return [*self.codes.T, *(column for column in self._readings() if column.any())]

    def _readings(self) -> list[Array]:
        return [] if self.readings is None else list(self.readings.T)

    def _ages(self) -> list[Array]:
        return [] if self.decision_age is None else [self.decision_age]

    def _metric_bits(self) -> list[Array]:
        return [column for column in (self.metrics, self.observed) if column is not None]

    def summed(self) -> "Trials":
        """One row with a count for each exact time, arm, layout, context and set of metrics, as they first appear."""
        return self._summed_by()

    def compacted(self) -> "Trials":
        """As `summed`, but each row with a value stays a row of its own: caps and variances need the amounts."""
        if self.value is None:
            return self._summed_by()
        return self._summed_by(np.where(self.value != 0, np.arange(len(self)), -1))

    def _summed_by(self, *more: Array) -> "Trials":
        more = *self._metric_bits(), *self._readings(), *self._ages(), *more
        groups = group_rows(self.time_ms, self.arm, *more, codes=self.codes)
        first, counts = groups.first, (groups.sums(self.impressions), groups.sums(self.conversions))
        return Trials(
            *(self.time_ms[first], self.arm[first].astype(np.int64), self.codes[first], *counts),
            value=None if self.value is None else groups.sums(self.value),
            metrics=None if self.metrics is None else self.metrics[first],
            observed=None if self.observed is None else self.observed[first],
            readings=None if self.readings is None else self.readings[first],
            decision_age=None if self.decision_age is None else self.decision_age[first],
        )

    def metric_counts(self, index: int) -> tuple[Ints, Flags]:
        """How many of each row's trials had one of the catalog's metrics, and whether that is known."""
        nothing = np.zeros(len(self), np.uint32)
        happened, observed = (
            (nothing if bits is None else bits) >> index & 1 == 1 for bits in (self.metrics, self.observed)
        )
        return self.impressions * happened, observed

    def of_metric(self, index: int) -> "Trials":
        """The rows that observed one of the catalog's metrics, with that metric in the goal's place."""
        counts, observed = self.metric_counts(index)
        delays = self.metric_delay_ms
        delay_ms = delays[:, index] if delays is not None and index < delays.shape[1] else None
        columns = self.time_ms, self.arm, self.codes, self.impressions, counts, self.visitor, delay_ms
        trials = Trials(*columns, readings=self.readings)
        return trials if observed.all() else trials[observed]

    @cached_property
    def period(self) -> Ints:
        """Each row's time, cut to the hour if it is a date."""
        return np.where(self.time_ms > 0, self.time_ms // PERIOD_MS * PERIOD_MS, self.time_ms)

    @property
    def values(self) -> Floats:
        """`value`, with zeros in the place of None."""
        return np.zeros(len(self)) if self.value is None else self.value

    @property
    def has_goal_event(self) -> Flags:
        """Which rows converted or have a value. An order that only lost money is no conversion, but counts here."""
        return self.conversions > 0 if self.value is None else (self.conversions > 0) | (self.value != 0)

    @property
    def conversion_ms(self) -> Ints:
        """When each trial converted. A row with no delay has its own time."""
        return self.time_ms if self.delay_ms is None else self.time_ms + self.delay_ms

    def with_codes(self, codes: Codes) -> "Trials":
        return msgspec.structs.replace(self, codes=codes)

    def binned(self, catalog: Catalog) -> "Trials":
        """As models and the analysis take them: with this catalog's codes and bins, and with no readings."""
        return msgspec.structs.replace(self, codes=catalog.binned(self.codes, self.readings), readings=None)

    def without_arms(self) -> "Trials":
        """As imported: learned from, and left out of lift."""
        return Trials.merged([msgspec.structs.replace(self, arm=np.full(len(self), int(Arm.NONE)))])

    def __len__(self) -> int:
        return len(self.time_ms)

    def __getitem__(self, rows: Array | slice) -> "Trials":
        own = msgspec.structs.astuple(self)[: len(Trials.__struct_fields__)]
        columns: list[Any] = [column if column is None else column[rows] for column in own]
        return Trials(*columns)

    def digest(self, catalog: Catalog) -> str:
        """Names merged rows by their content, whatever columns have been added since they were coded."""
        used = np.flatnonzero(self.codes.any(axis=0))
        more = [column for column in (*self._metric_bits(), *self._readings()) if column.any()]
        if self.value is not None and self.value.any():  # in single precision, since the order of a sum changes its end
            more.append((self.value.astype(np.float32) + np.float32(0)).view(np.uint32))
        rows = hash_rows([self.time_ms, self.impressions, self.conversions, *self.codes.T[used], *more])
        return xxh3_128_hexdigest(
            repr([catalog.columns[index].name for index in used]).encode() + np.sort(rows).tobytes()
        )

    def as_import(self, catalog: Catalog) -> Import:
        """Named by its sums of the goal alone, so that a table is known again after a signal or guardrail is added."""
        of_goal = msgspec.structs.replace(self, metrics=None, observed=None).summed()
        return Import(of_goal.digest(catalog), catalog, (int(self.impressions.sum()), int(self.conversions.sum())))

    def shares_cells_with(self, other: "Trials") -> bool:
        """Whether both have the same layout and context in the same period."""
        cells = ((Trials.counted(p.time_ms, p.codes, p.impressions, p.conversions), p.readings) for p in (self, other))
        apart = [Trials.merged([msgspec.structs.replace(rows, readings=readings)]) for rows, readings in cells]
        return len(Trials.merged(apart)) < sum(map(len, apart))


class Table(Trials, frozen=True, eq=False, dict=True):
    """The trials of a file, which is the only place where their texts are spelled."""

    texts: tuple[Column, ...] = ()  # each text key, with its common values


def with_texts_of(trials: Trials, catalog: Catalog) -> Catalog:
    """The catalog to import them with, from which the learner takes the spellings of common texts."""
    return catalog.with_bins(trials.texts if isinstance(trials, Table) else ())


def padded(codes: Codes, width: int) -> Codes:
    return codes if codes.shape[1] == width else np.pad(codes, ((0, 0), (0, width - codes.shape[1])))


def period_text(period: int) -> str:
    """How a period is written in tables and reports."""
    if period <= 0:
        return f"period {-period}" if period else UNDATED
    return format_second(period)
