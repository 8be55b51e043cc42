"""Counters that add up over a worker's processes.

Each process writes only its own counters, and any can read them all: they lie in anonymous memory that is mapped before
the fork. A process that replaces a dead one goes on with the same counters, so no sum ever falls.

prometheus-client's multiprocess mode does the same job, but takes a lock for each of the dozen counters that a decision
touches. Counting a decision and its reply took 13 to 26 µs with it and 2 to 3 µs here
(`python -m tests.bench.serve counters`). It also needs a writable folder that is emptied at each start.
"""

import mmap
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

import msgspec

Series: TypeAlias = tuple[str, ...]  # a metric's name, then its label values

# Only the pages in use take memory.
_MAX_SERIES = 1 << 19
_MAX_NAME_BYTES = 1 << 26
# The first two values are not counters: how many bytes of names are written, and where series past the limit are added.
_NAME_BYTES_USED, _OVERFLOW, _FIRST_SERIES = 0, 1, 2
_DECODER = msgspec.json.Decoder(Series)


class SharedCounters:
    """One process's counters. To count, add to `values[index(*series)]`."""

    def __init__(self) -> None:
        self.values = memoryview(mmap.mmap(-1, 8 * _MAX_SERIES)).cast("d")
        self._names = mmap.mmap(-1, _MAX_NAME_BYTES)  # a line of JSON for each series, in the order of `values`
        self._indexes: dict[Series, int] = {}
        self._lock = threading.Lock()

    def resume(self) -> None:
        """Call in the process that is to write, so that it learns of the series that its predecessor added."""
        self._indexes = {series: index for index, series in enumerate(self._series(), _FIRST_SERIES)}

    def index(self, *series: str) -> int:
        """Where a series lies in `values`; never 0. Threads may add at once, to different series."""
        return self._indexes.get(series) or self._add_series(series)

    def items(self) -> Iterable[tuple[Series, float]]:
        return zip(self._series(), self.values[_FIRST_SERIES:], strict=False)

    def _series(self) -> list[Series]:
        return _DECODER.decode_lines(self._names[: int(self.values[_NAME_BYTES_USED])])

    def _add_series(self, series: Series) -> int:
        line = msgspec.json.encode(series) + b"\n"
        with self._lock:
            used, index = int(self.values[_NAME_BYTES_USED]), _FIRST_SERIES + len(self._indexes)
            if used + len(line) > _MAX_NAME_BYTES or index == _MAX_SERIES:
                return _OVERFLOW  # far more series than Prometheus would take; serving matters more
            self._names[used : used + len(line)] = line
            self.values[_NAME_BYTES_USED] += len(line)  # last, so that a reader never sees half a name
            self._indexes[series] = index
            return index


def totals(processes: Iterable[SharedCounters]) -> dict[str, dict[Series, float]]:
    """For each metric's name, its sums by label values."""
    sums: dict[str, dict[Series, float]] = defaultdict(lambda: defaultdict(float))
    for counters in processes:
        for series, value in counters.items():
            sums[series[0]][series[1:]] += value
    return sums
