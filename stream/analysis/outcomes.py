"""Tallies as the fit wants them: each distinct layout and context once, and periods large enough for a base rate."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Codes, Floats, Ints
from stream.records.trials import Trials

MAX_PERIODS = 1_000
MIN_PERIOD_CONVERSIONS = 10  # expected at the overall rate, so that joining does not look at a period's outcomes


class Outcomes(NamedTuple):
    """One row for each period and cell. A period in which nobody or everybody converted compares nothing."""

    cells: Codes
    starts: Ints  # each period's first period of the tallies
    cell: Ints
    period: Ints
    impressions: Floats
    conversions: Floats

    @classmethod
    def of(cls, tallies: Trials) -> "Outcomes":
        period, starts = _joined_periods(tallies)
        impressions, conversions = np.bincount(period, tallies.impressions), np.bincount(period, tallies.conversions)
        varied = (conversions > 0) & (conversions < impressions)
        if not varied.all():
            tallies, period = tallies[varied[period]], (np.cumsum(varied) - 1)[period[varied[period]]]
        cell, one_of_cell = distinct(tallies.codes.T)
        row, one_of_row = distinct([period, cell])
        totals = sums(row, tallies.impressions), sums(row, tallies.conversions)
        return cls(tallies.codes[one_of_cell], starts[varied], cell[one_of_row], period[one_of_row], *totals)

    def by_period(self, values: Floats) -> Floats:
        return sums(self.period, values, len(self.starts))

    def by_cell(self, values: Floats) -> Floats:
        return sums(self.cell, values, len(self.cells))


def sums(group: Array, values: Array, groups: int = 0) -> Floats:
    return np.asarray(np.bincount(group, values, groups), np.float64)


def distinct(columns: Iterable[Array]) -> tuple[Ints, Ints]:
    """Numbers the distinct rows of these columns of small natural numbers, and points at one row of each kind."""
    key, span = np.zeros(1, np.int64), 1
    for column in columns:
        size = int(column.max(initial=0)) + 1
        if span * size >= 2**62:
            key, span = np.unique(key, return_inverse=True)[1], len(key)
        key, span = key * size + column, span * size
    kinds, number = np.unique(key, return_inverse=True)
    one = np.empty(len(kinds), np.int64)
    one[number] = np.arange(len(number))
    return number, one


def _joined_periods(tallies: Trials) -> tuple[Ints, Ints]:
    """Joins quiet periods to their neighbours, though never dated, labelled and undated ones to each other."""
    periods, period = np.unique(tallies.period, return_inverse=True)
    sizes = np.bincount(period, tallies.impressions)
    rate = tallies.conversions.sum() / max(sizes.sum(), 1)
    least = MIN_PERIOD_CONVERSIONS / max(min(rate, 1 - rate), 1e-12)
    if len(periods) > MAX_PERIODS:
        least = max(least, sizes.sum() / MAX_PERIODS)
    opens = np.diff(np.sign(periods), prepend=2) != 0
    filled = 0.0
    for index, size in enumerate(sizes.tolist()):
        opens[index] |= filled >= least
        filled = size if opens[index] else filled + size
    return (np.cumsum(opens) - 1)[period], periods[opens]
