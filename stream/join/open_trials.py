"""Reads the trials whose window is open, at a cost that depends on how many are asked for.

The table lies in order of arrival, so the trials of one span of time are in few of its blocks. Experiments share the
table. What is listed for one is listed for all, so that a large group does not go through it once for each.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from stream.arrays import Array, Flags, Ints
from stream.jit import kernel
from stream.join.departures import trials_at
from stream.join.rows import BLOCK, CONVERTED, NEVER, OPEN, Rows, distinct, lane_of, time_of
from stream.join.timing import Lanes
from stream.records.trials import Trials

MOST_SAMPLED = 2_000_000  # of one experiment's. More would stall the learner for seconds, and tell it little more
_MOST_LISTINGS = 6  # of a part of the table. A group that asks for more gets one of the whole
_CHUNK = 65_536  # trials read at once, so that temporary arrays stay small beside the table

ReadTrials: TypeAlias = Callable[[], Iterator[Trials]]


class _Listing(NamedTuple):
    """The rows of some blocks that are open trials, by lane and then in order."""

    blocks: Flags
    rows: Array
    starts: Ints  # of each lane, and then the total

    def of(self, lanes: list[int]) -> Array:
        parts = [self.rows[self.starts[lane] : self.starts[lane + 1]] for lane in lanes]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class OpenIndex:
    """Void after the next change to the join. `census` has each lane's unconverted and converted open trials."""

    def __init__(self, table: Rows, lanes: Lanes, census: Ints) -> None:
        self.table, self.lanes, self._census = table, lanes, census
        self._listings: list[_Listing] = []

    @cached_property
    def counts(self) -> Ints:
        counts: Ints = self._census[: max(self.lanes.in_use, default=0) + 1].sum(axis=1)
        return counts

    @cached_property
    def strides(self) -> Ints:
        """For each lane, one in how many trials the sample has."""
        numbers = self.lanes.numbers(len(self.counts))
        return np.maximum(-(-np.bincount(numbers, self.counts).astype(np.int64) // MOST_SAMPLED), 1)[numbers]

    @cached_property
    def sample(self) -> _Listing:
        return self._list(self.table.blocks_dated(0, NEVER), self.strides, -(-self.counts // self.strides))

    def dated(self, lanes: list[int], from_ms: int, to_ms: int, most: int = NEVER) -> tuple[int, Array]:
        """How many trials these lanes have in a span with both its ends, and their rows, thinned as for `since`."""
        blocks = self.table.blocks_dated(from_ms, to_ms)
        listing = next((each for each in self._listings if not (blocks & ~each.blocks).any()), None)
        if listing is None:
            if len(self._listings) == _MOST_LISTINGS:
                self._listings, blocks = [], np.ones_like(blocks)
            counts = _count_open(self.table.rows, self.table.size, blocks, len(self.counts))
            self._listings.append(listing := self._list(blocks, np.ones_like(counts), counts))
        return _dated(self.table.rows, listing.of(lanes), from_ms, to_ms, most)

    def _list(self, blocks: Flags, strides: Ints, counts: Ints) -> _Listing:
        starts = np.r_[0, np.cumsum(counts)]
        found = np.empty(starts[-1], np.int32)
        _list_open(self.table.rows, self.table.size, blocks, strides, starts[:-1].copy(), found)
        return _Listing(blocks, found, starts)


class OpenTrials:
    """One experiment's. Which trials a method gives never depends on their outcomes."""

    def __init__(self, index: OpenIndex, number: int) -> None:
        self._index, self._lanes = index, index.lanes.of(number)

    @property
    def stride(self) -> int:
        """How many trials each one of the sample stands for."""
        return int(self._index.strides[self._lanes[0]])

    def sample(self) -> Iterator[Trials]:
        """All of them, or an even sample if there are more than MOST_SAMPLED."""
        return self._read(self._index.sample.of(self._lanes))

    def since(self, from_ms: int, most: int = NEVER) -> tuple[int, Iterator[Trials]]:
        """How many are dated from this time on, and those; or one in every 2, 4, 8, ... if they are over `most`."""
        count, places = self._index.dated(self._lanes, from_ms, NEVER, most)
        return count, self._read(places)

    def both_ends(self, count: int) -> Iterator[Trials]:
        """So many of the oldest, and as many of the newest."""
        index, total = self._index, int(self._index.counts[self._lanes].sum())
        if total <= 2 * count:
            return self.since(0)[1]
        first_ms, last_ms = index.table.span_ms()
        first_ms = max(first_ms, index.lanes.earliest_open_ms(self._lanes))
        ends = []
        for edge_ms, direction in ((first_ms, 1), (last_ms, -1)):
            span_ms, places = 1 + (last_ms - first_ms) * count // total * 2 // 3, np.zeros(0, np.int32)
            while len(places) < count and span_ms <= last_ms - first_ms + 1:
                span_ms *= 2
                _, places = index.dated(self._lanes, *sorted((edge_ms, edge_ms + direction * span_ms)))
            ends.append(places[np.argsort(index.table.rows["stamp"][places], kind="stable")[::direction][:count]])
        return self._read(distinct(np.concatenate(ends)))

    def _read(self, places: Array) -> Iterator[Trials]:
        for start in range(0, len(places), _CHUNK):
            yield trials_at(self._index.table, places[start : start + _CHUNK], self._index.lanes, self._lanes[0])


@kernel
def _count_open(rows: Array, size: int, blocks: Flags, lanes: int) -> Ints:
    counts = np.zeros(lanes, np.int64)
    for block in range(len(blocks)):
        for at in range(block * BLOCK, min(size, (block + blocks[block]) * BLOCK)):
            lane = lane_of(rows[at]["stamp"])
            if OPEN <= rows[at]["state"] <= CONVERTED and lane < lanes:
                counts[lane] += 1
    return counts


@kernel
def _list_open(rows: Array, size: int, blocks: Flags, strides: Ints, next_place: Ints, found: Array) -> None:
    to_skip = np.zeros(len(strides), np.int64)
    for block in range(len(blocks)):
        for at in range(block * BLOCK, min(size, (block + blocks[block]) * BLOCK)):
            lane = lane_of(rows[at]["stamp"])
            if OPEN <= rows[at]["state"] <= CONVERTED and lane < len(strides):
                if not to_skip[lane]:
                    found[next_place[lane]] = at
                    next_place[lane] += 1
                    to_skip[lane] = strides[lane]
                to_skip[lane] -= 1


@kernel
def _dated(rows: Array, places: Array, from_ms: int, to_ms: int, most: int) -> tuple[int, Array]:
    count, stride = 0, 1
    for at in places:
        count += from_ms <= time_of(rows[at]["stamp"]) <= to_ms
    while count // stride > most:
        stride *= 2
    found, seen = np.empty((count + stride - 1) // stride, np.int32), 0
    for at in places:
        if from_ms <= time_of(rows[at]["stamp"]) <= to_ms:
            if not seen & (stride - 1):
                found[seen // stride] = at
            seen += 1
    return count, found
