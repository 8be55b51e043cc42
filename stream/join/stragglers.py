"""Conversions that came after the windows of their time had closed, as evidence that outcomes are being missed."""

import numpy as np

from stream.arrays import Array, Ints
from stream.join.rows import REFUND, SECOND_KEY, SETTLED, Rows, distinct, lane_of, time_of
from stream.join.settled import Settled
from stream.join.timing import EXPERIMENT, SKEW, WINDOW, Lanes
from stream.records.journal import WAS_CONVERTED


class Stragglers:
    def __init__(self, conversions: Array, table: Rows, settled: Settled, lanes: Lanes) -> None:
        """Takes their rows, before they are added to the table."""
        conversions, self._lanes = conversions[conversions["flags"] & REFUND == 0], lanes
        self._times: dict[int, Ints] = {}  # by the code of their metric, in order
        self._missed = np.zeros(0, np.int64)  # stamps, in order
        for code in np.unique(conversions["delay"]).tolist() if len(conversions) else ():
            own = conversions[conversions["delay"] == code]
            self._times[code] = np.sort(time_of(own["stamp"][own["flags"] & SECOND_KEY == 0]))
            self._missed = np.union1d(self._missed, _missed(own, table, settled, lanes))

    def __bool__(self) -> bool:
        return bool(self._times)

    def of_goal(self, number: int) -> tuple[Ints, Ints]:
        """The times of those of this experiment's goal, and of its unconverted trials that one would have converted."""
        times = self._times.get(int(self._lanes.heeds[self._lanes.of(number)[0], 0]), self._missed[:0])
        return times, time_of(self._missed[self._lanes.rules[lane_of(self._missed), EXPERIMENT] == number])


def _missed(conversions: Array, table: Rows, settled: Settled, lanes: Lanes) -> Ints:
    """For conversions of one metric. This is evidence and not accounting, so of each key's it tries only one."""
    conversions = conversions[np.argsort(conversions["key"])]
    held = table.rows[table.with_keys(distinct(conversions["key"]))]
    held = held[(held["state"] == SETTLED) & (held["flags"] & WAS_CONVERTED == 0)]
    keys, stamps = settled.find(conversions["key"])
    keys, stamps = np.r_[keys, held["key"]], np.r_[stamps, held["stamp"]]
    own, lane = conversions["stamp"][np.searchsorted(conversions["key"], keys)], lane_of(stamps)
    rules, delay_ms = lanes.rules[lane], time_of(own) - time_of(stamps)
    fits = (-rules[:, SKEW] <= delay_ms) & (delay_ms <= rules[:, WINDOW])
    fits &= (lane_of(own) == 0) | (lane_of(own) == rules[:, EXPERIMENT])
    fits &= lanes.heeds[lane, 0] == conversions["delay"][0]
    missed: Ints = stamps[fits & (lanes.remember[lane] >= 0)]  # or its experiment has been dropped
    return missed
