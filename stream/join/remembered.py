"""A hash table of what the join remembers about visitors for weeks, bounded in age and in size.

Age is counted in whole weeks, so that however often a fact is repeated, it changes the table at most once a week.
Every change is journalled. Changes first gather in the checkpoint, up to a small size: a journal record for each commit
would make millions of them, which a new leader would be slow to read.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from stream.arrays import Array, Flags, Ints
from stream.jit import inlined
from stream.join.rows import bucket_of
from stream.records.checkpoint import RememberedState

T = TypeVar("T", int, Ints)

WEEK_MS = 7 * 86_400_000
WEEKS = 8  # a row holds for the week of its time, and for this many more
MAX_ROWS = 3_000_000  # the latest so many are kept, and at times an eighth more
_UNJOURNALLED_BYTES = 2_048
_LEAST_SPARE = 4_096


@inlined
def week_of(time_ms: T) -> T:
    return time_ms // WEEK_MS


@inlined
def oldest_in_force_ms(time_ms: T) -> T:
    """The earliest time of a row that still holds at this time."""
    return (week_of(time_ms) - WEEKS) * WEEK_MS


@inlined
def push(heads: Array, following: Array, key: np.uint64, entry: int) -> None:
    """Puts an entry first on its key's chain. `heads` has each bucket's first, and `following` each entry's next."""
    bucket = bucket_of(key, len(heads))
    following[entry] = heads[bucket]
    heads[bucket] = entry


class Remembered(ABC):
    """Each row has a `time_ms`, and lies on `chains` hash chains. Subclasses say which, in `_index`."""

    def __init__(self, dtype: np.dtype, chains: int, state: RememberedState, note: Callable[[Array], None]) -> None:
        self.size = 0
        self._rows, self._chains, self._state, self._note = np.zeros(0, dtype), chains, state, note
        self._heads, self._next = np.full(1, -1, np.int32), np.zeros(0, np.int32)

    def expire(self, needed_from_ms: int) -> None:
        """Drops the rows that hold at no time from this one on."""
        state = self._state
        if (oldest_ms := oldest_in_force_ms(needed_from_ms)) > state.expired_ms:
            state.expired_ms = oldest_ms
            self._flush()
            if self.size:
                self._rebuild(0)

    def restore(self, rows: Array) -> None:
        """Takes the journal's rows, in their order. Call `restored` after the last."""
        rows = rows.compress(self._recent(rows["time_ms"]))
        if self.size + len(rows) > len(self._rows):
            self._rebuild(len(rows) + self.size // 2, forget=False)
        if len(rows):
            self._replay(rows)

    def restored(self) -> None:
        self.restore(np.frombuffer(self._state.unjournalled, self._rows.dtype))
        if self.size:
            self._rebuild(0, forget=False)

    def _recent(self, time_ms: Ints) -> Flags:
        return time_ms >= max(self._state.expired_ms, self._state.forgotten_ms)

    def _make_room(self, rows: int) -> None:
        """Row numbers from before the call are void."""
        if self.size + rows > len(self._rows):
            self._rebuild(rows)

    def _changed(self, places: Ints) -> None:
        self._state.unjournalled += self._rows.take(places).tobytes()
        if len(self._state.unjournalled) > _UNJOURNALLED_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._state.unjournalled:
            self._note(np.frombuffer(self._state.unjournalled, self._rows.dtype))
            self._state.unjournalled = b""

    def _rebuild(self, room: int, *, forget: bool = True) -> None:
        self._heads = self._next = np.zeros(0, np.int32)  # frees them first
        rows = self._rows[: self.size]
        keep = self._recent(rows["time_ms"]) & self._needed(rows)
        if forget and (excess := int(keep.sum()) - MAX_ROWS) > 0:
            self._state.forgotten_ms = int(np.partition(rows["time_ms"][keep], excess - 1)[excess - 1]) + 1
            keep &= self._recent(rows["time_ms"])
        self.size = int(keep.sum())
        if self.size < len(rows):
            as_bytes = rows.view(f"V{rows.itemsize}")  # NumPy copies structured arrays a field at a time
            as_bytes[: self.size] = as_bytes[keep]
        capacity = self.size + room + max(self.size // 8, _LEAST_SPARE)
        self._rows.resize(capacity, refcheck=False)
        self._heads = np.full(capacity * self._chains, -1, np.int32)
        self._next = np.empty(capacity * self._chains, np.int32)
        self._index()

    def _needed(self, rows: Array) -> Flags:
        """Which rows a rebuild keeps, if they are recent enough."""
        return np.ones(len(rows), np.bool_)

    @abstractmethod
    def _index(self) -> None:
        """Puts every row on its chains, which are empty."""

    @abstractmethod
    def _replay(self, rows: Array) -> None:
        """Makes the changes that the journal has. There is room for them."""
