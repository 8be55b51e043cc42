"""The join's memory: one packed row for each impression or conversion in play, found by key or by due time.

Rows lie in order of arrival. Each hash bucket is a chain through `link`, and each block of rows knows when its
first is due. A row that is finished with is only marked; space is reclaimed when the table fills.
"""

import numpy as np

from stream.arrays import Array, Codes, Flags, Hashes, Ints
from stream.jit import kernel

# A row's state. Impressions come first, then conversions.
GONE, OPEN, CONVERTED, COPY, SETTLED, WAITING, MATCHED, LATE = range(8)
# Its flags: the arm; whether another row has had its key; whether it is a conversion's second key.
ARM, SHARED, ECHO = 3, 4, 8

# The journal stores rows as they are, so a change here is a change of its format.
ROW = np.dtype(
    [
        ("key", "<u8"),
        ("stamp", "<i8"),  # time_ms << 16 | the experiment's number
        ("visitor", "<u4"),
        ("link", "<i4"),
        ("delay", "<u2"),  # the square root of delay / window, in 65535ths
        ("state", "u1"),
        ("flags", "u1"),
    ]
)
NUMBER = 0xFFFF
NEVER = 1 << 62
BLOCK = 512
_SPARE = 1 / 8  # more room means fewer rebuilds, and more bytes for each open impression
_LEAST_SPARE = 32_768


class Rows:
    """`hold[experiment, state]` says for how long after its time a row is kept; -NEVER drops it."""

    def __init__(self, hold: Ints) -> None:
        self.hold = hold
        self.size = 0
        self.rows = np.zeros(0, ROW)
        self.codes: Array = np.zeros((0, 0), np.uint8)
        self.rebuild()

    def append(self, rows: Array, codes: Codes | None) -> Hashes:
        """Returns the keys that are now held more than once. Row numbers from before the call are void."""
        if self.size + len(rows) > len(self.rows):
            self.rebuild(len(rows))
        first, self.size = self.size, self.size + len(rows)
        self.rows.view("V28")[first : self.size] = rows.view("V28")  # as bytes, not field by field
        if codes is not None and len(codes):
            self._widen(codes)
            self.codes[first : self.size, : codes.shape[1]] = codes
            self.codes[first : self.size, codes.shape[1] :] = 0
        shared = np.zeros(len(rows), np.bool_)
        _link(self.rows, first, self.size, self._heads, self._due, self.hold, shared)
        return rows["key"][shared]

    def with_keys(self, keys: Hashes) -> Ints:
        """The rows that have these distinct keys."""
        found = np.empty(3 * len(keys), np.int64)
        while (count := _gather(self.rows, self._heads, keys, found)) > len(found):
            found = np.empty(count, np.int64)
        return found[:count]

    def next_stop(self, watermark_ms: int, blocks: int) -> int:
        """A watermark on the way to this one at which about so many blocks are due."""
        due = self._due[self._due < watermark_ms]
        return watermark_ms if len(due) <= blocks else int(np.partition(due, blocks)[blocks]) + 1

    def expire(self, watermark_ms: int, census: Ints) -> Ints:
        """Drops what is due. Returns the trials among it, which keep their other fields until the next append."""
        blocks = np.flatnonzero(self._due < watermark_ms)
        trials = np.empty(len(blocks) * BLOCK, np.int64)
        return trials[: _expire(self.rows, self.size, blocks, self._due, self.hold, watermark_ms, census, trials)]

    def open_by_experiment(self, starts: Ints) -> Array:
        """The open trials, with each experiment's beginning at its entry in `starts`, whose last is the total."""
        found = np.empty(starts[-1], np.int32)
        _list_open(self.rows, self.size, starts.copy(), found)
        return found

    def rebuild(self, room: int = 0) -> None:
        self.size = _compact(self.rows, self.codes.view(np.uint8), self.size, self.hold)
        capacity = self.size + room + max(int(self.size * _SPARE), _LEAST_SPARE)
        # In place, so that the old and the new never both take up memory.
        self.rows.resize(capacity, refcheck=False)
        self.codes.resize((capacity, self.codes.shape[1]), refcheck=False)
        self._heads = self._due = np.zeros(0, np.int64)
        self._heads = np.full(capacity, -1, np.int32)
        self._due = np.full(capacity // BLOCK + 1, NEVER)
        _link(self.rows, 0, self.size, self._heads, self._due, self.hold, np.zeros(0, np.bool_))

    def _widen(self, codes: Codes) -> None:
        if self.codes.itemsize == 1 and codes.max(initial=0) > 255:
            self.codes = self.codes.astype(np.uint16)
        if (missing := codes.shape[1] - self.codes.shape[1]) > 0:
            self.codes = np.pad(self.codes, ((0, 0), (0, missing)))


def distinct(keys: Hashes) -> Hashes:
    """In order."""
    keys = np.sort(keys)
    return keys.compress(np.diff(keys, prepend=~keys[:1]) != 0)


@kernel
def _bucket(key: np.uint64, buckets: int) -> int:
    return np.int64(((key >> np.uint64(32)) * np.uint64(buckets)) >> np.uint64(32))  # type: ignore[return-value]


@kernel
def _link(rows: Array, first: int, end: int, heads: Array, due: Ints, hold: Ints, shared: Flags) -> None:
    # Two passes, so that the cache misses of different rows overlap.
    for at in range(first, end):
        row = rows[at]
        bucket = _bucket(row["key"], len(heads))
        row["link"] = heads[bucket]
        heads[bucket] = at
        until = (row["stamp"] >> 16) + hold[row["stamp"] & NUMBER, row["state"]]
        due[at // BLOCK] = min(due[at // BLOCK], until)
    for index in range(len(shared)):
        row = rows[first + index]
        other = row["link"]
        while other >= 0 and rows[other]["key"] != row["key"]:
            other = rows[other]["link"]
        shared[index] = other >= 0


@kernel
def _gather(rows: Array, heads: Array, keys: Hashes, found: Ints) -> int:
    count = 0
    for key in keys:
        before, at = -1, heads[_bucket(key, len(heads))]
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
    rows: Array, size: int, blocks: Ints, due: Ints, hold: Ints, watermark_ms: int, census: Ints, trials: Ints
) -> int:
    count = 0
    for block in blocks:
        earliest = NEVER
        for at in range(block * BLOCK, min(size, (block + 1) * BLOCK)):
            row = rows[at]
            state, number = row["state"], row["stamp"] & NUMBER
            if state == GONE:
                continue
            until = (row["stamp"] >> 16) + hold[number, state]
            if until >= watermark_ms:
                earliest = min(earliest, until)
                continue
            if OPEN <= state <= CONVERTED:
                census[number, state] -= 1
                trials[count] = at
                count += 1
            elif state == WAITING and not row["flags"] & ECHO:
                census[0, WAITING] -= 1
            row["state"] = GONE
        due[block] = earliest
    return count


@kernel
def _list_open(rows: Array, size: int, next_place: Ints, found: Array) -> None:
    for at in range(size):
        if OPEN <= rows[at]["state"] <= CONVERTED:
            number = rows[at]["stamp"] & NUMBER
            found[next_place[number]] = at
            next_place[number] += 1


@kernel
def _compact(rows: Array, codes: Array, size: int, hold: Ints) -> int:
    kept = 0
    for at in range(size):
        if hold[rows[at]["stamp"] & NUMBER, rows[at]["state"]] >= 0:
            rows[kept] = rows[at]
            for column in range(codes.shape[1]):
                codes[kept, column] = codes[at, column]
            kept += 1
    return kept
