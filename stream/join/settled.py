"""Remembers settled trials for one more window, so that a straggling copy is not learned again.

Only events that missed their grace are looked up here, so it is built to be small and to cost nothing to fill.
"""

import numpy as np

from stream.arrays import Hashes, Ints
from stream.join.rows import distinct, lane_of, stamp_of, time_of

_RUNS = 32
_LEAST_RUN = 65_536


class _Run:
    """Its trials are of few lanes and a short time, so four bytes usually do for a stamp."""

    def __init__(self, keys: Hashes, stamps: Ints, hold: Ints, *, in_order: bool = False) -> None:
        self.keys, self._in_order = keys, in_order  # they are sorted by key at the first look-up
        sample = np.sort(until_ms(stamps[:: len(stamps) // 64 + 1], hold))
        self.half_gone_ms = int(sample[len(sample) // 2])  # beyond this watermark, it is worth clearing out
        lanes, self._first_ms = lane_of(stamps), time_of(int(stamps.min()))
        present = np.bincount(lanes) > 0
        self._lanes = np.flatnonzero(present)
        packed = (time_of(stamps) - self._first_ms) * len(self._lanes) + (present.cumsum() - 1).take(lanes)
        self._packed = packed.astype(np.min_scalar_type(packed.max()))

    def stamps(self, places: Ints | slice = slice(None)) -> Ints:
        since_ms, lanes = np.divmod(self._packed[places].astype(np.int64), len(self._lanes))
        stamps: Ints = stamp_of(since_ms + self._first_ms, self._lanes.take(lanes))
        return stamps

    def without_expired(self, watermark_ms: int, hold: Ints) -> "_Run | None":
        keep = until_ms(stamps := self.stamps(), hold) >= watermark_ms
        return _Run(self.keys[keep], stamps[keep], hold, in_order=self._in_order) if keep.any() else None

    def sort(self) -> None:
        if not self._in_order:
            order = np.argsort(self.keys)
            self.keys, self._packed, self._in_order = self.keys[order], self._packed[order], True


class Settled:
    """Trials are kept in runs. Small runs are merged, so there are few, and none is large beside the whole."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []

    def add(self, keys: Hashes, stamps: Ints, hold: Ints) -> None:
        """`hold[lane]` is how long after its time a trial is remembered."""
        if not len(keys):
            return
        runs = [*self._runs, _Run(keys, stamps, hold)]
        most = max(sum(len(run.keys) for run in runs) // _RUNS, _LEAST_RUN)
        self._runs = []
        for run in runs:
            while self._runs and len(self._runs[-1].keys) <= min(2 * len(run.keys), most - len(run.keys)):
                older = self._runs.pop()
                run = _Run(np.concatenate([older.keys, run.keys]), np.concatenate([older.stamps(), run.stamps()]), hold)
            self._runs.append(run)

    def expire(self, watermark_ms: int, hold: Ints) -> None:
        runs = (
            run.without_expired(watermark_ms, hold) if watermark_ms > run.half_gone_ms else run for run in self._runs
        )
        self._runs = list(filter(None, runs))

    def find(self, keys: Hashes) -> tuple[Hashes, Ints]:
        """The key and stamp of every remembered trial that has one of these keys."""
        keys = distinct(keys)
        found_keys, found_stamps = [keys[:0]], [np.zeros(0, np.int64)]
        for run in self._runs if len(keys) else ():
            run.sort()
            places = np.searchsorted(run.keys, keys)
            sought = keys
            while (hit := (places < len(run.keys)) & (run.keys.take(places, mode="clip") == sought)).any():
                sought, places = sought[hit], places[hit]
                found_keys.append(sought)
                found_stamps.append(run.stamps(places))
                places += 1
        return np.concatenate(found_keys), np.concatenate(found_stamps)


def until_ms(stamps: Ints, hold: Ints) -> Ints:
    until: Ints = time_of(stamps) + hold.take(lane_of(stamps))
    return until
