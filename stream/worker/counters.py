"""Counters that add up over a worker's processes.

Each process writes only its own ledger, and any can read them all: they lie in anonymous memory that is mapped before
the fork. A process that replaces a dead one goes on with its ledger, so no sum ever falls. prometheus-client's own
multiprocess mode needs files, and takes a lock for each of the dozen counters that one decision touches.
"""

import mmap
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

import msgspec

Series: TypeAlias = tuple[str, ...]  # a metric's name, then its label values

# Only the pages in use take memory.
_MOST_SERIES = 1 << 19
_NAME_BYTES = 1 << 26
_USED, _OVERFLOW, _FIRST = 0, 1, 2
_DECODER = msgspec.json.Decoder(Series)


class SharedCounters:
    def __init__(self) -> None:
        self.values = memoryview(mmap.mmap(-1, 8 * _MOST_SERIES)).cast("d")
        self._names = mmap.mmap(-1, _NAME_BYTES)  # a line of JSON for each series
        self._places: dict[Series, int] = {}
        self._lock = threading.Lock()

    def resume(self) -> None:
        """Call in the process that is to write."""
        self._places = {series: place for place, series in enumerate(self._series(), _FIRST)}

    def place(self, *series: str) -> int:
        """Where a series lies in `values`. Threads may add at once, to different places."""
        return self._places.get(series) or self._enter(series)

    def items(self) -> Iterable[tuple[Series, float]]:
        return zip(self._series(), self.values[_FIRST:], strict=False)

    def _series(self) -> list[Series]:
        return _DECODER.decode_lines(self._names[: int(self.values[_USED])])

    def _enter(self, series: Series) -> int:
        line = msgspec.json.encode(series) + b"\n"
        with self._lock:
            used, place = int(self.values[_USED]), _FIRST + len(self._places)
            if used + len(line) > _NAME_BYTES or place == _MOST_SERIES:
                return _OVERFLOW  # far more series than Prometheus would take; serving matters more
            self._names[used : used + len(line)] = line
            self.values[_USED] += len(line)  # last, so that a reader never sees half a name
            self._places[series] = place
            return place


def totals(counters: Iterable[SharedCounters]) -> dict[str, dict[Series, float]]:
    """For each metric's name, its sums by label values."""
    sums: dict[str, dict[Series, float]] = defaultdict(lambda: defaultdict(float))
    for ledger in counters:
        for series, value in ledger.items():
            sums[series[0]][series[1:]] += value
    return sums
