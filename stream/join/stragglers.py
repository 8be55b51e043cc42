"""Conversions that missed the least grace of any experiment, as evidence that trials are settling without theirs."""

import numpy as np

from stream.arrays import Array, Hashes, Ints
from stream.join.aliases import People
from stream.join.rows import REFUND, SECOND_KEY, SETTLED, WAITING, Rows, is_outside, lane_of, time_of
from stream.join.settled import Settled
from stream.join.timing import EXPERIMENT, SKEW, WINDOW, Lanes
from stream.records.journal import WAS_CONVERTED

_NONE = np.zeros(0, np.int64)


class Stragglers:
    def __init__(self, conversions: Array, people: People, table: Rows, settled: Settled, lanes: Lanes) -> None:
        """Takes their rows, before those are added to the table, and the people that their keys belong to."""
        self._lanes = lanes
        self._by_metric: dict[int, tuple[Ints, Ints]] = {}  # sorted stamps: of conversions, and of the trials missed
        conversions = conversions[conversions["flags"] & REFUND == 0]
        if not len(conversions):
            return
        held = table.rows[table.with_keys(people.keys)]
        held = held[held["state"] < WAITING]
        unconverted = (held["state"] == SETTLED) & (held["flags"] & WAS_CONVERTED == 0)
        keys, stamps = settled.find(people.keys)
        keys, stamps = people.of(np.r_[keys, held["key"][unconverted]])[0], np.r_[stamps, held["stamp"][unconverted]]
        conversions["key"] = people.of(conversions["key"])[0]  # from here on, a person has one key
        # One whose person has an open or a converted trial is in time for it, or is a copy.
        explaining = people.of(held["key"][~unconverted])[0]
        # Nor does one from outside the experiment say that a trial went without.
        outside = is_outside(stamps)
        explaining, keys, stamps = np.r_[explaining, keys[outside]], keys[~outside], stamps[~outside]
        for code in np.unique(conversions["delay"]).tolist():
            own = conversions[conversions["delay"] == code]
            own = own[np.argsort(own["key"])]
            unexplained = ~np.isin(own["key"], explaining) & (own["flags"] & SECOND_KEY == 0)
            self._by_metric[code] = np.sort(own["stamp"][unexplained]), np.unique(self._find_missed(own, keys, stamps))

    def __bool__(self) -> bool:
        return bool(self._by_metric)

    def of(self, number: int) -> tuple[Ints, Ints]:
        """The sorted times of an experiment's goal conversions from before its open trials, and of trials missed."""
        lanes = self._lanes
        stamps, missed = self._by_metric.get(int(lanes.heeds[lanes.of(number)[0], 0]), (_NONE, _NONE))
        stamps = stamps[: np.searchsorted(time_of(stamps), lanes.open_from_ms(number))]
        own = (lane_of(stamps) == 0) | (lane_of(stamps) == number)
        return time_of(stamps[own]), time_of(missed[lanes.rules[lane_of(missed), EXPERIMENT] == number])

    def _find_missed(self, conversions: Array, keys: Hashes, stamps: Ints) -> Ints:
        """The stamps of those of these trials that would have converted. It tries one conversion of each key."""
        own, lanes = conversions.take(np.searchsorted(conversions["key"], keys), mode="clip"), lane_of(stamps)
        rules, delay_ms = self._lanes.rules[lanes], time_of(own["stamp"]) - time_of(stamps)
        fits = (own["key"] == keys) & (-rules[:, SKEW] <= delay_ms) & (delay_ms <= rules[:, WINDOW])
        fits &= (lane_of(own["stamp"]) == 0) | (lane_of(own["stamp"]) == rules[:, EXPERIMENT])
        missed: Ints = stamps[fits & (self._lanes.remember[lanes] >= 0)]  # or its experiment has been dropped
        return missed
