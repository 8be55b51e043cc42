"""The join's memory: one packed row for each impression or conversion in play, found by key or by due time.

Rows lie in order of arrival. Each hash bucket is a chain through `link`, and each block of rows knows when its
first is due, and the dates of its impressions. A row that is finished with is only marked; space is reclaimed when
the table fills.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np

from stream.arrays import Array, Flags, Hashes, Ints
from stream.jit import inlined, kernel
from stream.records.journal import ROW

T = TypeVar("T", int, Ints)

# A row (records/journal.py has its layout) holds:
#   key      the hash of the id or the visitor
#   stamp    its time and its lane, packed by `stamp_of`. A lane is one experiment with one length of window.
#            A conversion's is the number of the experiment that it names, or 0 if it names none.
#   visitor  32 bits of the visitor's hash. A conversion has here what its copies share, or 0 if copies do no harm
#   link     the next row in its hash bucket
#   delay    the square root of delay / window in DELAY_STEPS, so that short delays are the most exact; or NO_DELAY.
#            A conversion has here the code of its metric, which is NO_DELAY if it names none.
#   state    one of these, with impressions before conversions:
GONE, OPEN, CONVERTED, COPY, SETTLED, WAITING, MATCHED, LATE, REPEATED = range(STATES := 9)
#            REPEATED is a conversion that is a copy, but is kept since that may change with the aliases
#   flags    the arm; whether another row has had its key; whether it is a conversion's second key, which is not
#            counted again; WAS_CONVERTED; and whether a conversion's value is below zero, or is not given
ARM, SHARED, SECOND_KEY, REFUND, NO_VALUE = 3, 4, 8, 32, 64
MIXED = 64  # a trial has no use for NO_VALUE, and has in its place whether a reload showed another layout
FORCED = 1  # an impression outside the experiment has no use for ARM, and has this in its place

DELAY_STEPS, NO_DELAY = 65_534, 65_535
MAX_LANE = 0xFFFF
OUTSIDE = 0x8000  # each lane has a twin, with this bit, for impressions that are outside the experiment
NEVER = 1 << 62
BLOCK = 512
_SPARE = 1 / 16  # more room means fewer rebuilds, and more bytes for each open impression
_SMALL = 524_288  # rows. Up to this size a quarter is spare, since that is little memory
_LEAST_SPARE = 32_768


@inlined
def stamp_of(time_ms: T, lane: Any) -> T:
    """Stamps sort by time."""
    stamp: T = time_ms << 16 | lane
    return stamp


@inlined
def time_of(stamp: T) -> T:
    return stamp >> 16


@inlined
def lane_of(stamp: T) -> T:
    return stamp & MAX_LANE


def is_outside(stamps: Ints) -> Flags:
    return (stamps & OUTSIDE).astype(np.bool_)


def new_rows(keys: Hashes, stamps: Ints, state: int) -> Array:
    rows = np.zeros(len(keys), ROW)
    rows["key"], rows["stamp"], rows["state"], rows["delay"] = keys, stamps, state, NO_DELAY
    return rows


class Sides(NamedTuple):
    """What lies beside each row. Each table is only as wide as some row has needed, and may have no columns."""

    codes: Array
    decisions: Array  # the snapshot's number, and the bits of the propensity
    values: Array  # a conversion's, or a trial's sum of them
    readings: Array

    @classmethod
    def none(cls, rows: int) -> "Sides":
        return cls(*(np.zeros((rows, 0), dtype) for dtype in (np.uint8, np.uint32, np.float64, np.uint32)))

    def at(self, rows: Array | slice) -> "Sides":
        return Sides(*(side[rows] if isinstance(rows, slice) else _rows_of(side, rows) for side in self))


def _rows_of(table: Array, places: Array) -> Array:
    """NumPy would go through the places even if the table has no columns."""
    return table.take(places, axis=0) if table.shape[1] else np.zeros((len(places), 0), table.dtype)


class Rows:
    """`hold[lane, state]` says for how long after its time a row is kept; -NEVER drops it."""

    def __init__(self, hold: Ints) -> None:
        self.hold = hold
        self.size = 0
        self.rows = np.zeros(0, ROW)
        self.sides = Sides.none(0)
        self.metric_delays: Array = np.zeros((0, 0), np.uint16)  # for each metric, a trial's delay + 1, or else 0
        self.rebuild()

    def append(self, rows: Array, sides: Sides | None = None) -> Hashes:
        """Returns the keys that are now held more than once. Row numbers from before the call are void."""
        if self.size + len(rows) > len(self.rows):
            self.rebuild(len(rows))
        first, self.size = self.size, self.size + len(rows)
        self.rows.view("V28")[first : self.size] = rows.view("V28")  # as bytes, not field by field
        if sides is not None and len(rows):
            if self.sides.codes.itemsize == 1 and sides.codes.max(initial=0) > 255:
                self.sides = self.sides._replace(codes=self.sides.codes.astype(np.uint16))
            self.sides = Sides(*(_filled(own, first, new) for own, new in zip(self.sides, sides, strict=True)))
            self.metric_delays[first : self.size] = 0
        shared = np.zeros(len(rows), np.bool_)
        _link(self.rows, first, self.size, self._heads, self._due, self._dates, self.hold, shared)
        return rows["key"][shared]

    def make_room_for_outcomes(self, metrics: int, valued: bool) -> None:
        self.metric_delays = _filled(self.metric_delays, 0, np.zeros((0, metrics)))
        self.sides = self.sides._replace(values=_filled(self.sides.values, 0, np.zeros((0, int(valued)))))

    def with_keys(self, keys: Hashes) -> Ints:
        """The rows that have these distinct keys."""
        found = np.empty(3 * len(keys), np.int64)
        while (count := _gather(self.rows, self._heads, keys, found)) > len(found):
            found = np.empty(count, np.int64)
        return found[:count]

    def chains(self, keys: Hashes) -> Ints:
        """For each key, the first row of its bucket or -1. The rest follow by `link`, among rows of other keys."""
        return _chains(self._heads, keys)

    def next_stop(self, watermark_ms: int, blocks: int) -> int:
        """A watermark on the way to this one at which about so many blocks are due."""
        due = self._due[self._due < watermark_ms]
        return watermark_ms if len(due) <= blocks else int(np.partition(due, blocks)[blocks]) + 1

    def expire(self, watermark_ms: int, census: Ints) -> tuple[Ints, Ints]:
        """Drops what is due, and returns the trials and the unmatched conversions among it.

        They keep their other fields until the next append.
        """
        blocks = np.flatnonzero(self._due < watermark_ms)
        found = np.empty(len(blocks) * BLOCK, np.int64)  # trials from the front, and the others from the back
        trials, unmatched = _expire(self.rows, self.size, blocks, self._due, self.hold, watermark_ms, census, found)
        return found[:trials], found[len(found) - unmatched :]

    def blocks_dated(self, from_ms: int, to_ms: int) -> Flags:
        """Which blocks may have an impression in this span, both ends included."""
        blocks: Flags = (self._dates[0] <= to_ms) & (self._dates[1] >= from_ms)
        return blocks

    def span_ms(self) -> tuple[int, int]:
        """No impression is dated outside this."""
        return int(self._dates[0].min()), int(self._dates[1].max())

    def rebuild(self, room: int = 0) -> None:
        sides = [*self.sides, self.metric_delays]
        for side in sides:
            if side.size:
                _compact_side(self.rows, side.view(np.uint8), self.size, self.hold)
        self.size = _compact(self.rows, self.size, self.hold)
        capacity = self.size + room + max(int(self.size * _SPARE), min(self.size, _SMALL) // 4, _LEAST_SPARE)
        # In place, so that the old and the new never both take up memory.
        self.rows.resize(capacity, refcheck=False)
        for side in sides:
            side.resize((capacity, side.shape[1]), refcheck=False)
        self._heads = self._due = np.zeros(0, np.int64)  # frees the old ones first
        self._heads = np.full(capacity, -1, np.int32)
        self._due = np.full(capacity // BLOCK + 1, NEVER)
        self._dates = np.array([self._due, -self._due])  # each block's earliest impression, and its latest
        _link(self.rows, 0, self.size, self._heads, self._due, self._dates, self.hold, np.zeros(0, np.bool_))


def _filled(table: Array, first: int, values: Array) -> Array:
    """The table with these values from row `first` on, widened if they need it."""
    if (missing := values.shape[1] - table.shape[1]) > 0:
        table = np.pad(table, ((0, 0), (0, missing)))
    table[first : first + len(values), : values.shape[1]] = values
    table[first : first + len(values), values.shape[1] :] = 0
    return table


def distinct(keys: Hashes) -> Hashes:
    """In order."""
    if not len(keys):
        return keys
    keys = np.sort(keys)
    return keys.compress(np.diff(keys, prepend=~keys[:1]) != 0)


def among(keys: Hashes, sorted_keys: Hashes) -> Flags:
    if not len(sorted_keys):
        return np.zeros(len(keys), np.bool_)
    found: Flags = sorted_keys.take(np.searchsorted(sorted_keys, keys), mode="clip") == keys
    return found


@kernel
def bucket_of(key: np.uint64, buckets: int) -> int:
    return np.int64(((key >> np.uint64(32)) * np.uint64(buckets)) >> np.uint64(32))  # type: ignore[return-value]


@kernel
def _link(rows: Array, first: int, end: int, heads: Array, due: Ints, dates: Ints, hold: Ints, shared: Flags) -> None:
    # Two passes, so that the cache misses of different rows overlap.
    for at in range(first, end):
        row = rows[at]
        bucket = bucket_of(row["key"], len(heads))
        row["link"] = heads[bucket]
        heads[bucket] = at
        until = time_of(row["stamp"]) + hold[lane_of(row["stamp"]), row["state"]]
        due[at // BLOCK] = min(due[at // BLOCK], until)
        if row["state"] < SETTLED:
            dates[0, at // BLOCK] = min(dates[0, at // BLOCK], time_of(row["stamp"]))
            dates[1, at // BLOCK] = max(dates[1, at // BLOCK], time_of(row["stamp"]))
    for index in range(len(shared)):
        row = rows[first + index]
        other = row["link"]
        while other >= 0 and rows[other]["key"] != row["key"]:
            other = rows[other]["link"]
        shared[index] = other >= 0


@kernel
def _chains(heads: Array, keys: Hashes) -> Ints:
    return np.array([np.int64(heads[bucket_of(key, len(heads))]) for key in keys])


@kernel
def _gather(rows: Array, heads: Array, keys: Hashes, found: Ints) -> int:
    count = 0
    for key in keys:
        before, at = -1, heads[bucket_of(key, len(heads))]
        while at >= 0:
            row = rows[at]
            if row["state"] == GONE and before >= 0:
                rows[before]["link"] = row["link"]  # or one busy key's dropped copies would be walked for ever
            else:
                before = at
                if row["state"] != GONE and row["key"] == key:
                    if count < len(found):
                        found[count] = at
                    count += 1
            at = row["link"]
    return count


@kernel
def _expire(
    rows: Array, size: int, blocks: Ints, due: Ints, hold: Ints, watermark_ms: int, census: Ints, found: Ints
) -> tuple[int, int]:
    count = unmatched = 0
    for block in blocks:
        earliest = NEVER
        for at in range(block * BLOCK, min(size, (block + 1) * BLOCK)):
            row = rows[at]
            state, lane = row["state"], lane_of(row["stamp"])
            if state == GONE:
                continue
            until = time_of(row["stamp"]) + hold[lane, state]
            if until >= watermark_ms:
                earliest = min(earliest, until)
                continue
            if OPEN <= state <= CONVERTED:
                census[lane, state] -= 1
                found[count] = at
                count += 1
            elif state == WAITING and not row["flags"] & SECOND_KEY:
                census[0, WAITING] -= 1
                unmatched += 1
                found[-unmatched] = at
            row["state"] = GONE
        due[block] = earliest
    return count, unmatched


@kernel
def _compact(rows: Array, size: int, hold: Ints) -> int:
    kept = 0
    for at in range(size):
        if hold[lane_of(rows[at]["stamp"]), rows[at]["state"]] >= 0:
            rows[kept] = rows[at]
            kept += 1
    return kept


@kernel
def _compact_side(rows: Array, side: Array, size: int, hold: Ints) -> None:
    """Moves the bytes beside the rows as `_compact` is about to move the rows."""
    kept = 0
    for at in range(size):
        if hold[lane_of(rows[at]["stamp"]), rows[at]["state"]] >= 0:
            for column in range(side.shape[1]):
                side[kept, column] = side[at, column]
            kept += 1
