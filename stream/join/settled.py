"""Remembers settled trials for one more window, so that a straggling copy is not learned again.

Only events that missed their grace are looked up here, so it is built to be small and to cost nothing to fill.
"""

from dataclasses import dataclass

import numpy as np

from stream.arrays import Hashes, Ints
from stream.join.rows import distinct, lane_of, time_of

_RUNS = 16
_LEAST_RUN = 65_536


@dataclass
class _Run:
    keys: Hashes
    stamps: Ints
    half_gone_ms: int  # once the watermark passes this, half of the run has expired and is worth clearing out
    in_order: bool = False  # sorted by key, which is done at the first look-up


class Settled:
    """Trials are kept in runs. Small runs are merged, so there are few, and none is large beside the whole."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []

    def add(self, keys: Hashes, stamps: Ints, hold: Ints) -> None:
        """`hold[lane]` is how long after its time a trial is remembered."""
        if not len(keys):
            return
        runs = [*self._runs, _run(keys, stamps, hold)]
        most = max(sum(len(run.keys) for run in runs) // _RUNS, _LEAST_RUN)
        self._runs = []
        for run in runs:
            while self._runs and len(self._runs[-1].keys) <= min(2 * len(run.keys), most - len(run.keys)):
                older = self._runs.pop()
                run = _run(np.concatenate([older.keys, run.keys]), np.concatenate([older.stamps, run.stamps]), hold)
            self._runs.append(run)

    def expire(self, watermark_ms: int, hold: Ints) -> None:
        for index, run in enumerate(self._runs):
            if watermark_ms > run.half_gone_ms:
                keep = until_ms(run.stamps, hold) >= watermark_ms
                self._runs[index] = _run(run.keys[keep], run.stamps[keep], hold)
                self._runs[index].in_order = run.in_order
        self._runs = [run for run in self._runs if len(run.keys)]

    def find(self, keys: Hashes) -> tuple[Hashes, Ints]:
        """The key and stamp of every remembered trial that has one of these keys."""
        keys = distinct(keys)
        found_keys, found_stamps = [keys[:0]], [np.zeros(0, np.int64)]
        for run in self._runs if len(keys) else ():
            if not run.in_order:
                order = np.argsort(run.keys)
                run.keys, run.stamps, run.in_order = run.keys[order], run.stamps[order], True
            places = np.searchsorted(run.keys, keys)
            sought = keys
            while (hit := (places < len(run.keys)) & (run.keys.take(places, mode="clip") == sought)).any():
                sought, places = sought[hit], places[hit]
                found_keys.append(sought)
                found_stamps.append(run.stamps[places])
                places += 1
        return np.concatenate(found_keys), np.concatenate(found_stamps)


def until_ms(stamps: Ints, hold: Ints) -> Ints:
    until: Ints = time_of(stamps) + hold.take(lane_of(stamps))
    return until


def _run(keys: Hashes, stamps: Ints, hold: Ints) -> _Run:
    sample = np.sort(until_ms(stamps[:: len(stamps) // 64 + 1], hold))
    return _Run(keys, stamps, int(sample[len(sample) // 2]) if len(sample) else 0)
