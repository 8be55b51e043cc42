"""Conversions that missed the least grace of any experiment, as evidence that trials are settling without theirs."""

import numpy as np

from stream.arrays import Array, Ints
from stream.join.rows import SECOND_KEY, SETTLED, WAITING, Rows, distinct, lane_of, time_of
from stream.join.settled import Settled
from stream.join.timing import EXPERIMENT, SKEW, WINDOW, Lanes
from stream.records.journal import WAS_CONVERTED


class Stragglers:
    def __init__(self, conversions: Array, table: Rows, settled: Settled, lanes: Lanes) -> None:
        """Takes their rows, before those are added to the table."""
        self._lanes, self._missed = lanes, np.zeros(0, np.int64)
        if len(conversions):
            conversions = conversions[np.argsort(conversions["key"])]
            held = table.rows[table.with_keys(distinct(conversions["key"]))]
            held = held[held["state"] < WAITING]
            unconverted = (held["state"] == SETTLED) & (held["flags"] & WAS_CONVERTED == 0)
            self._missed = np.unique(self._find_missed(conversions, held[unconverted], settled))
            # One whose key has an open or a converted trial is in time for it, or is a copy.
            unexplained = ~np.isin(conversions["key"], held["key"][~unconverted])
            conversions = conversions[unexplained & (conversions["flags"] & SECOND_KEY == 0)]
        self._conversions = conversions[np.argsort(conversions["stamp"])]

    def __bool__(self) -> bool:
        return bool(len(self._conversions) or len(self._missed))

    def of(self, number: int) -> tuple[Ints, Ints]:
        """The sorted times of those dated before an experiment's open trials, and of its trials that missed one."""
        stamps = self._conversions["stamp"]
        stamps = stamps[: np.searchsorted(time_of(stamps), self._lanes.open_from_ms(number))]
        own = (lane_of(stamps) == 0) | (lane_of(stamps) == number)
        missed = self._missed[self._lanes.rules[lane_of(self._missed), EXPERIMENT] == number]
        return time_of(stamps[own]), time_of(missed)

    def _find_missed(self, conversions: Array, unconverted: Array, settled: Settled) -> Ints:
        """The stamps of the trials that would have converted. Of each key's conversions it tries only one."""
        keys, stamps = settled.find(conversions["key"])
        keys, stamps = np.r_[keys, unconverted["key"]], np.r_[stamps, unconverted["stamp"]]
        own, lanes = conversions[np.searchsorted(conversions["key"], keys)], lane_of(stamps)
        rules, delay_ms = self._lanes.rules[lanes], time_of(own["stamp"]) - time_of(stamps)
        fits = (-rules[:, SKEW] <= delay_ms) & (delay_ms <= rules[:, WINDOW])
        fits &= (lane_of(own["stamp"]) == 0) | (lane_of(own["stamp"]) == rules[:, EXPERIMENT])
        missed: Ints = stamps[fits & (self._lanes.remember[lanes] >= 0)]  # or its experiment has been dropped
        return missed
