"""Trials: the one table type of the join, the models, the analysis and CSV files."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_128_hexdigest

from stream.arrays import Array, Codes, Ints, Singles
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.grouping import group_rows
from stream.hashing import hash_rows

PERIOD_MS = 3_600_000
UNDATED = "undated"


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

    @classmethod
    def empty(cls, columns: int) -> "Trials":
        none = np.zeros(0, np.int64)
        return cls(none, none, np.zeros((0, columns), np.uint16), none, none)

    @classmethod
    def concatenated(cls, parts: Sequence["Trials"]) -> "Trials":
        """The rows of all parts, in order. Codes from earlier revisions are padded to the widest."""
        width = max(part.codes.shape[1] for part in parts)
        columns: dict[str, Array] = {"codes": np.concatenate([padded(part.codes, width) for part in parts])}
        for name in cls.__struct_fields__:
            given = [getattr(part, name) for part in parts]
            dtype = next((column.dtype for column in given if column is not None), None)
            if name != "codes" and dtype is not None:
                columns[name] = np.concatenate(
                    [np.zeros(len(p), dtype) if c is None else c for p, c in zip(parts, given, strict=True)]
                )
        return cls(**columns)

    @classmethod
    def counted(cls, time_ms: Ints, codes: Codes, impressions: Array, conversions: Array) -> "Trials":
        """Rows that belong to no arm."""
        return cls(time_ms, np.full(len(codes), int(Arm.NONE)), codes, impressions, conversions)

    @classmethod
    def merged(cls, parts: Sequence["Trials"]) -> "Trials":
        """One row with a count for each period, arm, layout and context, in an order that depends on those alone."""
        rows = cls.concatenated([part._in_periods() for part in parts]).summed()
        return rows[np.argsort(hash_rows([rows.time_ms, rows.arm, *rows.codes.T]))]

    def by_period(self) -> "Trials":
        """As `merged`, but in order of first appearance."""
        return self._in_periods().summed()

    def _in_periods(self) -> "Trials":
        return Trials(self.period, self.arm, self.codes, self.impressions, self.conversions)

    def summed(self) -> "Trials":
        """One row with a count for each exact `time_ms`, arm, layout and context, in order of first appearance."""
        groups = group_rows(self.time_ms, self.arm, codes=self.codes)
        first, counts = groups.first, (groups.sums(self.impressions), groups.sums(self.conversions))
        return Trials(self.time_ms[first], self.arm[first].astype(np.int64), self.codes[first], *counts)

    @cached_property
    def period(self) -> Ints:
        """Each row's time, cut to the hour if it is a date."""
        return np.where(self.time_ms > 0, self.time_ms // PERIOD_MS * PERIOD_MS, self.time_ms)

    def with_codes(self, codes: Codes) -> "Trials":
        return msgspec.structs.replace(self, codes=codes)

    def without_arms(self) -> "Trials":
        """As imported: learned from, and left out of lift."""
        return Trials.merged([Trials.counted(self.time_ms, self.codes, self.impressions, self.conversions)])

    def __len__(self) -> int:
        return len(self.time_ms)

    def __getitem__(self, rows: Array | slice) -> "Trials":
        columns: list[Any] = [column if column is None else column[rows] for column in msgspec.structs.astuple(self)]
        return Trials(*columns)

    def digest(self, catalog: Catalog) -> str:
        """Names merged rows by their content, whatever columns have been added since they were coded."""
        used = np.flatnonzero(self.codes.any(axis=0))
        rows = hash_rows([self.time_ms, self.impressions, self.conversions, *self.codes.T[used]])
        return xxh3_128_hexdigest(
            repr([catalog.columns[index].name for index in used]).encode() + np.sort(rows).tobytes()
        )

    def shares_cells_with(self, other: "Trials") -> bool:
        """Whether both have the same layout and context in the same period."""
        apart = [part.without_arms() for part in (self, other)]
        return len(Trials.merged(apart)) < sum(map(len, apart))


def padded(codes: Codes, width: int) -> Codes:
    return codes if codes.shape[1] == width else np.pad(codes, ((0, 0), (0, width - codes.shape[1])))


def period_text(period: int) -> str:
    """How a period is written in tables and reports."""
    if period <= 0:
        return f"period {-period}" if period else UNDATED
    return datetime.fromtimestamp(period / 1000, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
