"""Bounds the rows that no open trial needs, such as a flood of conversions that match nothing (rule 6 in join.py)."""

from collections.abc import Callable

import numpy as np

from stream.arrays import Array, Flags, Hashes, Ints
from stream.join.aliases import People
from stream.join.rows import COPY, OPEN, SETTLED, SHARED, Rows, among, lane_of, time_of
from stream.join.timing import WINDOW, Lanes
from stream.records.checkpoint import JoinState

MAX_SPARE_ROWS = 5_000_000  # about 200 MB


class SpareRows:
    def __init__(self, state: JoinState, table: Rows, lanes: Lanes, people_of: Callable[[Hashes], People]) -> None:
        self._state, self._table, self._lanes, self._people_of = state, table, lanes, people_of
        self._unchecked = 0  # conversions since the spare rows were last counted

    def count_is_due(self, new_conversions: int) -> bool:
        self._unchecked += new_conversions
        return self._unchecked >= MAX_SPARE_ROWS // 8

    def excess(self, open_trials: int) -> Ints:
        """The rows that the caller must now drop. The state notes how far they reach."""
        self._unchecked, state = 0, self._state
        spare = self._spare() if self._table.size - open_trials > MAX_SPARE_ROWS else np.zeros(0, np.int64)
        if len(spare) <= MAX_SPARE_ROWS:
            return spare[:0]
        state.floods += 1
        ends_ms, dropped = self._last_use_ms(self._table.rows[spare]), np.zeros(len(spare), np.bool_)
        # Far more than are ever read ahead of the watermark: these are dated in the future. Were they kept in place of
        # older ones, every impression would be late until their time came.
        kept_ahead = MAX_SPARE_ROWS // 4
        ahead = np.flatnonzero(ends_ms > state.watermark_ms)
        if state.watermark_ms and len(ahead) > kept_ahead:
            dropped[ahead[np.argpartition(ends_ms[ahead], kept_ahead)[kept_ahead:]]] = True
        kept_ms = ends_ms[~dropped]
        if (excess := len(kept_ms) - MAX_SPARE_ROWS * 3 // 4) > 0:
            state.forgotten_ms = max(state.forgotten_ms, int(np.partition(kept_ms, excess)[excess]) + 1)
            dropped |= ends_ms < state.forgotten_ms
        return spare[dropped]

    def forgettable(self, rows: Array) -> Flags:
        """Which of these rows are old enough to have been dropped, unless an open trial had their key."""
        if not self._state.forgotten_ms:
            return np.zeros(len(rows), np.bool_)
        return (rows["state"] >= SETTLED) & (self._last_use_ms(rows) < self._state.forgotten_ms)

    def _spare(self) -> Ints:
        rows = self._table.rows[: self._table.size]
        states = rows["state"]
        needed = self._people_of(rows["key"][(states >= OPEN) & (states <= COPY) & (rows["flags"] & SHARED != 0)])
        spare = np.flatnonzero(states >= SETTLED)
        return spare[~among(rows["key"][spare], needed.keys)]

    def _last_use_ms(self, rows: Array) -> Ints:
        """A conversion's time, or the end of a settled trial's window."""
        stamps = rows["stamp"]
        return time_of(stamps) + np.where(rows["state"] == SETTLED, self._lanes.rules[lane_of(stamps), WINDOW], 0)
