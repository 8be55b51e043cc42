"""Bounds each visitor's weight, so that a monitor or a bot cannot choose the winner. It never sees outcomes.

A fixed table of the day's most frequent visitors (Misra and Gries's summary, in buckets). A count is never above
the truth, so nobody is capped unfairly; anyone with over about 1/2,000 of the day's traffic is caught.
"""

import numpy as np

from stream.arrays import Array, Flags, Ints, Packed
from stream.jit import kernel
from stream.records.trials import Trials

DAILY_WEIGHT = 5
_DAY_MS = 86_400_000
_BUCKETS, _WAYS = 256, 8


class VisitorCap:
    def __init__(self) -> None:
        self._table = np.zeros((_BUCKETS, 2, _WAYS), np.uint32)  # visitors, then their counts
        self._day = np.zeros(1, np.int64)

    def admit(self, trials: Trials) -> Trials:
        """Counts the trials, and returns those within their visitor's weight."""
        if trials.visitor is None:
            return trials
        admitted = self.admitted(trials.visitor, trials.time_ms)
        return trials if admitted.all() else trials[admitted]

    def admitted(self, visitors: Array, time_ms: Ints) -> Flags:
        return _admit(visitors, time_ms, self._table, self._day)

    def state(self) -> dict[str, Packed]:
        return {"table": Packed.of(self._table), "day": Packed.of(self._day)}

    @classmethod
    def restored(cls, state: dict[str, Packed]) -> "VisitorCap":
        cap = cls()
        cap._table, cap._day = state["table"].unpack(np.uint32), state["day"].unpack(np.int64)
        return cap


@kernel
def _admit(visitors: Array, time_ms: Ints, table: Array, day: Ints) -> Flags:
    admitted = np.ones(len(visitors), np.bool_)
    for index, visitor in enumerate(visitors):
        if visitor == 0:
            continue
        if time_ms[index] // _DAY_MS > day[0]:
            day[0] = time_ms[index] // _DAY_MS
            table.fill(0)
        bucket = (visitor >> 1) % _BUCKETS
        own = free = -1
        for way in range(_WAYS):
            own = way if table[bucket, 0, way] == visitor else own
            free = way if table[bucket, 1, way] == 0 else free
        if own >= 0:
            table[bucket, 1, own] += 1
            admitted[index] = table[bucket, 1, own] <= DAILY_WEIGHT
        elif free >= 0:
            table[bucket, 0, free], table[bucket, 1, free] = visitor, 1
        else:
            for way in range(_WAYS):
                table[bucket, 1, way] -= 1
    return admitted
