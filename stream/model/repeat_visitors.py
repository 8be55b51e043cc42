"""How much less trials tell because the same visitors come back.

A visitor keeps their layout, and one whose browser always fails has an error on every visit. The variance of a count
of events is then that of independent trials, times the design effect:

    1 + 2 * (pairs of events from one visitor, beyond those that chance would give) / events

Pairs are counted with a fixed table of the visitors who have had an event. Of two who want one place in it, the one
with the lower hash keeps it, so the table is a fair sample of them.
"""

import numpy as np

from stream.arrays import Array, Flags, Floats, Ints, Packed
from stream.jit import kernel

_PLACES = 4_096
_FULL = 0.99  # the table is then emptied, or visitors who have left would hold it for ever
_KEPT = 0.5  # of the earlier counts, at each block


class RepeatVisitors:
    def __init__(self) -> None:
        self._table = np.zeros((2, _PLACES), np.uint32)  # visitors, then their events so far
        self._totals = np.zeros(2)  # pairs beyond chance, then events

    def design_effect(self, visitors: Array | None, events: Ints, counted: Flags) -> float:
        """Takes the next block of single trials. At least 1."""
        if visitors is None or not visitors.any():
            return 1.0
        if np.count_nonzero(self._table[0]) > _FULL * _PLACES:
            self._table.fill(0)
        self._totals *= _KEPT
        _count_pairs(visitors[counted], events[counted], self._table, self._totals)
        return max(1.0, float(1 + 2 * self._totals[0] / max(self._totals[1], 1)))

    def state(self) -> dict[str, Packed]:
        return {"visitors": Packed.of(self._table), "pairs": Packed.of(self._totals)}

    def restore(self, state: dict[str, Packed]) -> None:
        self._table, self._totals = state["visitors"].unpack(np.uint32), state["pairs"].unpack(np.float64)


@kernel
def _count_pairs(visitors: Array, events: Ints, table: Array, totals: Floats) -> None:
    rate = events.sum() / len(events)
    for row, visitor in enumerate(visitors):
        place = (visitor >> 1) % _PLACES
        if visitor == 0:
            totals[1] += events[row]
            continue
        if events[row] and (table[0, place] == 0 or visitor < table[0, place]):
            table[0, place], table[1, place] = visitor, 0
        if table[0, place] == visitor:
            totals[0] += table[1, place] * (events[row] - rate)
            totals[1] += events[row]
            table[1, place] += events[row]
