"""The evidence for an experiment's health checks, in a bounded space.

Counts are kept by period. Periods start at a minute, and are merged into longer ones whenever there are too many.
"""

from dataclasses import replace

import numpy as np

from stream.arrays import Floats, Ints, Packed
from stream.health.imbalance import MAX_PERIODS
from stream.health.period_counts import COUNTS, PeriodCounts
from stream.jit import kernel
from stream.records.health import HealthState

_MOST_CELLS = 8_192  # periods times variants
STEPS_MS = [minutes * 60_000 for minutes in (1, 5, 15, 60, 180, 360, 720, *(1440 << n for n in range(24)))]


class HealthPeriods:
    def __init__(self, state: HealthState) -> None:
        self._state = state
        state.step_ms = state.step_ms or STEPS_MS[0]
        self.evidence = PeriodCounts.zeros(np.zeros(0, np.int64), 0, 0)
        if stored := state.evidence:
            counts = {name: stored[name].unpack(np.float64) for name in COUNTS if name in stored}
            self.evidence = replace(PeriodCounts.zeros(stored["start_ms"].unpack(np.int64), 0, 0), **counts)
        self._columns = 0

    def state(self) -> HealthState:
        """Counts that are all zero, as many are, are left out."""
        counts = {name: getattr(self.evidence, name) for name in COUNTS}
        stored = {name: Packed.of(own.astype(np.float32)) for name, own in counts.items() if own.any()}
        self._state.evidence = stored | {"start_ms": Packed.of(self.evidence.start_ms)}
        return self._state

    def widen(self, columns: int) -> None:
        """Makes room for so many of the catalog's columns, and for the state's variants."""
        self._columns = columns
        self.regroup(np.zeros(0, np.int64))

    def add(self, name: str, time_ms: Ints, weight: float = 1.0) -> None:
        if len(time_ms):
            period = self.of(time_ms)
            _count(period, float(weight), getattr(self.evidence, name))

    def of(self, time_ms: Ints) -> Ints:
        """Each one's row. It may replace the evidence, so look that up afterwards."""
        period, time_ms = np.empty(len(time_ms), np.int64), np.require(time_ms, np.int64, ["C", "W"])
        while not _find_periods(time_ms, self.evidence.start_ms, self._state.step_ms, period):
            self.regroup(time_ms[period < 0])
        return period

    def regroup(self, more_ms: Ints, least_ms: int = 0) -> None:
        state = self._state
        most = min(max(_MOST_CELLS // len(state.variants), 4), MAX_PERIODS)
        more_ms = more_ms // state.step_ms * state.step_ms
        times_ms = np.union1d(self.evidence.start_ms, more_ms[np.diff(more_ms, prepend=-1) != 0])
        longer = (step for step in STEPS_MS if step >= max(state.step_ms, least_ms))
        state.step_ms = next(step for step in longer if len(np.unique(times_ms // step)) <= most)
        self.evidence = self.evidence.regrouped(state.step_ms, times_ms, len(state.variants), self._columns)


@kernel
def _find_periods(time_ms: Ints, start_ms: Ints, step_ms: int, period: Ints) -> bool:
    """Gives -1 to a time that no period has, and returns whether there was none. Most share the one before's."""
    at, start, complete = -1, -step_ms, True
    for row in range(len(time_ms)):
        if not start <= time_ms[row] < start + step_ms:
            start = time_ms[row] // step_ms * step_ms
            at = int(np.searchsorted(start_ms, start))
            if at == len(start_ms) or start_ms[at] != start:
                at, complete = -1, False
        period[row] = at
    return complete


@kernel
def _count(period: Ints, weight: float, counts: Floats) -> None:
    for at in period:
        counts[at] += weight
