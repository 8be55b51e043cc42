"""Trials for the fit: cells (distinct layouts with their context), and periods large enough for a base rate."""

from typing import NamedTuple

import numpy as np

from stream.arrays import Codes, Floats, Ints
from stream.grouping import group_rows, sums
from stream.records.trials import Trials

MAX_PERIODS = 1_000
MIN_PERIOD_CONVERSIONS = 10  # expected at the overall rate, so that joining does not look at a period's outcomes


class Outcomes(NamedTuple):
    """One row for each period and cell. Periods in which nobody or everybody converted are left out."""

    cells: Codes
    starts: Ints  # for each joined period, the first of the trials' own periods in it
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
        cell, one_of_cell = group_rows(codes=tallies.codes)
        row, one_of_row = group_rows(period, cell)
        totals = sums(row, tallies.impressions), sums(row, tallies.conversions)
        return cls(tallies.codes[one_of_cell], starts[varied], cell[one_of_row], period[one_of_row], *totals)

    def by_period(self, values: Floats) -> Floats:
        return sums(self.period, values, len(self.starts))

    def by_cell(self, values: Floats) -> Floats:
        return sums(self.cell, values, len(self.cells))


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
