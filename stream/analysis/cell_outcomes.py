"""Trials for the fit: cells (distinct layouts with their context), and periods large enough for a base rate."""

from typing import NamedTuple

import numpy as np

from stream.analysis.families import Probit, Sinh
from stream.arrays import Array, Codes, Flags, Floats, Ints
from stream.experiment.durations import DAY_MS
from stream.grouping import group_rows, sums
from stream.records.trials import Trials

MAX_PERIODS = 1_000
MIN_PERIOD_CONVERSIONS = 10  # expected, so that joining does not look at a period's own outcomes


class CellOutcomes(NamedTuple):
    """One row for each period and cell. Periods that cannot set one layout against another are left out."""

    family: Probit | Sinh
    cells: Codes
    starts: Ints  # for each joined period, the first of the trials' own periods in it
    cell: Ints
    period: Ints
    traffic: Floats  # impressions
    # What the likelihood sees. For value, these are divided by the row's dispersion, so noisy rows count for less.
    impressions: Floats
    totals: Floats
    squares: Floats  # of each trial's outcome
    events: float  # how many trials had the rarer outcome
    all_traffic: int  # with that of the periods left out

    @classmethod
    def of(cls, trials: Trials) -> "CellOutcomes":
        """For the rate. It leaves out periods in which nobody or everybody converted."""
        total = int(trials.impressions.sum())
        rarer = min(trials.conversions, trials.impressions - trials.conversions, key=np.sum)
        period, starts = _joined_periods(trials, rarer)
        impressions, conversions = np.bincount(period, trials.impressions), np.bincount(period, trials.conversions)
        varied = (conversions > 0) & (conversions < impressions)
        rows, (shown, won) = _summed(trials, period, starts, varied, trials.impressions, trials.conversions)
        family = Probit(float(trials.conversions.sum() - won.sum()))
        return cls(family, *rows, shown, shown, won, won, float(min(won.sum(), shown.sum() - won.sum())), total)

    @classmethod
    def of_values(cls, trials: Trials, squares: Floats) -> "CellOutcomes":
        """`squares` has each row's sum of squared values. It leaves out periods with no value at all."""
        value, total = trials.values, max(int(trials.impressions.sum()), 1)
        events = np.maximum(trials.conversions, 1) * (value != 0)
        period, starts = _joined_periods(trials, events)
        gains, losses = value.clip(0).sum() / total, -value.clip(None, 0).sum() / total
        # Effects multiply if values have one sign, and add if gains and losses are of a size. So the unit is small
        # beside the mean in the first case, and large in the second; see `Sinh`.
        unit = float(max(3 * np.sqrt(gains) * np.sqrt(losses), 0.02 * (gains + losses))) or 1.0
        columns = trials.impressions, value / unit, squares / unit / unit
        rows, (shown, totals, squared) = _summed(trials, period, starts, np.bincount(period, value != 0) > 0, *columns)
        plain = cls(Sinh(unit), *rows, shown, shown, totals, squared, float(events.sum()), total)
        dispersion = _dispersion_of_values(plain) if len(shown) else 1.0
        return plain._replace(impressions=shown / dispersion, totals=totals / dispersion, squares=squared / dispersion)

    def days(self) -> Ints:
        return _days(self.starts)

    def by_period(self, values: Floats) -> Floats:
        return sums(self.period, values, len(self.starts))

    def by_cell(self, values: Floats) -> Floats:
        return sums(self.cell, values, len(self.cells))


def _days(periods: Ints) -> Ints:
    """For each period, a number that those of one day share. A labelled period has its own."""
    return np.unique(np.where(periods > 0, periods // DAY_MS, periods), return_inverse=True)[1]


def _joined_periods(trials: Trials, events: Array) -> tuple[Ints, Ints]:
    """Joins quiet periods to their neighbours, though never dated, labelled and undated ones to each other.

    Returns each row's joined period, and where each of those starts. `events` has each row's rarer outcomes.
    """
    periods, period = np.unique(trials.period, return_inverse=True)
    sizes = sums(period, trials.impressions)
    least = MIN_PERIOD_CONVERSIONS / max(events.sum() / max(sizes.sum(), 1), 1e-12)
    # On a day with a much lower rate, periods of the usual size would often be empty, and so be left out.
    day = _days(periods)
    seen, due = sums(day, sums(period, events)) / MIN_PERIOD_CONVERSIONS, sums(day, sizes) / least
    sizes = sizes * np.where((seen > 0) & (2 * (seen + 1) < due), 2 * (seen + 1) / due.clip(1), 1)[day]
    if len(periods) > MAX_PERIODS:
        least = max(least, sizes.sum() / MAX_PERIODS)
    opens = np.diff(np.sign(periods), prepend=2) != 0
    filled = 0.0
    for index, size in enumerate(sizes.tolist()):
        opens[index] |= filled >= least
        filled = size if opens[index] else filled + size
    return (np.cumsum(opens) - 1)[period], periods[opens]


def _summed(
    trials: Trials, period: Ints, starts: Ints, kept: Flags, *columns: Array
) -> tuple[tuple[Codes, Ints, Ints, Ints], list[Floats]]:
    """The `cells`, `starts`, `cell` and `period` of the periods that are kept, and each column's sums."""
    codes = trials.codes
    if not kept.all():
        rows = kept[period]
        codes, period, columns = codes[rows], (np.cumsum(kept) - 1)[period[rows]], tuple(c[rows] for c in columns)
    cell, one_of_cell = group_rows(codes=codes)
    row, one_of_row = group_rows(period, cell)
    return (codes[one_of_cell], starts[kept], cell[one_of_row], period[one_of_row]), [sums(row, c) for c in columns]


def _dispersion_of_values(outcomes: CellOutcomes) -> Floats:
    """For each row, the variance of a trial's value over what the family expects at that mean.

    It is measured for the whole table and for each variant, context value and day, and a row gets the largest that
    applies to it. So a variant with rare large orders is as uncertain as it should be, and one that has not had
    its large orders yet does not look steadier than the rest.
    """

    def within(group: Array) -> Floats:
        count = sums(group, outcomes.traffic).clip(1)
        mean = sums(group, outcomes.totals) / count
        spread = sums(group, outcomes.squares) - count * mean**2
        return np.asarray((spread / outcomes.family.variance(count, mean))[group])

    dispersion = np.maximum(within(np.zeros_like(outcomes.cell)), within(outcomes.days()[outcomes.period]))
    for codes in outcomes.cells.T:
        dispersion = np.maximum(dispersion, within(codes[outcomes.cell]))
    return dispersion.clip(1e-4)  # every trial may have the very same value
