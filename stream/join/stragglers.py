"""Conversions that missed the least grace of any experiment, as evidence that trials are settling without theirs."""

import numpy as np

from stream.arrays import Array, Ints
from stream.join.rows import REFUND, SECOND_KEY, SETTLED, WAITING, Rows, distinct, lane_of, time_of
from stream.join.settled import Settled
from stream.join.timing import EXPERIMENT, SKEW, WINDOW, Lanes
from stream.records.journal import WAS_CONVERTED

_NONE = np.zeros(0, np.int64)


class Stragglers:
    def __init__(self, conversions: Array, table: Rows, settled: Settled, lanes: Lanes) -> None:
        """Takes their rows, before those are added to the table."""
        self._lanes = lanes
        self._by_metric: dict[int, tuple[Ints, Ints]] = {}  # sorted stamps: of conversions, and of the trials missed
        conversions = conversions[conversions["flags"] & REFUND == 0]
        for code in np.unique(conversions["delay"]).tolist() if len(conversions) else ():
            own = conversions[conversions["delay"] == code]
            own = own[np.argsort(own["key"])]
            held = table.rows[table.with_keys(distinct(own["key"]))]
            held = held[held["state"] < WAITING]
            unconverted = (held["state"] == SETTLED) & (held["flags"] & WAS_CONVERTED == 0)
            # One whose key has an open or a converted trial is in time for it, or is a copy.
            unexplained = ~np.isin(own["key"], held["key"][~unconverted]) & (own["flags"] & SECOND_KEY == 0)
            missed = self._find_missed(own, held[unconverted], settled)
            self._by_metric[code] = np.sort(own["stamp"][unexplained]), np.unique(missed)

    def __bool__(self) -> bool:
        return bool(self._by_metric)

    def of(self, number: int) -> tuple[Ints, Ints]:
        """The sorted times of an experiment's goal conversions from before its open trials, and of trials missed."""
        lanes = self._lanes
        stamps, missed = self._by_metric.get(int(lanes.heeds[lanes.of(number)[0], 0]), (_NONE, _NONE))
        stamps = stamps[: np.searchsorted(time_of(stamps), lanes.open_from_ms(number))]
        own = (lane_of(stamps) == 0) | (lane_of(stamps) == number)
        return time_of(stamps[own]), time_of(missed[lanes.rules[lane_of(missed), EXPERIMENT] == number])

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
