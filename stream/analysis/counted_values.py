"""The amounts that a report counts, and how much they vary.

A variance needs each row's sum of squared amounts. For a single order that is its square. For a row that sums n orders
around a mean m it is about n × m² plus the square of the sum's distance from n × m. A small table cannot show that
distance, since m is fitted to the row itself. An assumed, wide spread stands in for whatever it cannot show.
"""

from typing import NamedTuple

import numpy as np

from stream.analysis.result import ValueSummary
from stream.arrays import Floats
from stream.grouping import sums
from stream.model.capping import as_orders, capped
from stream.records.trials import Trials

ASSUMED_SPREAD = 2.0  # the standard deviation of amounts over their mean; log-normal ones with σ = 1 have 1.3
_ASSUMED_ROWS = 8  # the assumption counts as much as this many rows
_SUSPECT_RATIO = 3.0  # what a sum has beyond this many typical amounts for each order may be a single order
_SWEEPS = 8


class CountedValues(NamedTuple):
    trials: Trials  # with values in one unit, and capped
    squares: Floats
    summary: ValueSummary


def counted_values(trials: Trials) -> CountedValues:
    counted, changed = capped(trials)
    rows = np.flatnonzero(counted.values)
    orders, squares = as_orders(counted[rows]), counted.values**2
    is_sum, assumed = orders.conversions > 1, False
    if is_sum.any():
        estimated, assumed = _squares_of_sums(orders)
        squares[rows[is_sum]] = estimated[is_sum]
    summary = ValueSummary(
        total=float(trials.values.sum()),
        counted=float(counted.values.sum()),
        cap=changed.cap,
        capped=changed.orders,
        rescaled=changed.rescaled,
        summed=int(orders.conversions[is_sum].sum()),
        spread_assumed=assumed,
    )
    return CountedValues(counted, squares, summary)


def _squares_of_sums(orders: Trials) -> tuple[Floats, bool]:
    """Each row's sum of squares, and whether it rests more on the assumed spread than on the rows."""
    count, value = orders.conversions.astype(np.float64), orders.values
    mean, leverage = _mean_amounts(orders)
    distance = (value - count * mean) ** 2
    sizes = np.abs(value) / count
    scale = count * np.maximum(np.abs(mean), sizes @ count / count.sum()) ** 2
    freedom = float((1 - leverage).sum())
    spread = ((distance / scale).sum() + _ASSUMED_ROWS * ASSUMED_SPREAD**2) / (freedom + _ASSUMED_ROWS)
    excess = (np.abs(value) - count * _SUSPECT_RATIO * np.quantile(sizes, 0.5, method="lower")).clip(0)
    # The fit absorbs the share `leverage` of a row's distance, which is put back here.
    unseen = leverage * spread * scale + leverage**2 * excess**2
    return count * mean**2 + distance + unseen, freedom < _ASSUMED_ROWS


def _mean_amounts(orders: Trials) -> tuple[Floats, Floats]:
    """Each row's mean amount, by least squares on variants and context values, and roughly the row's leverage."""
    count = orders.conversions.astype(np.float64)
    in_level = [sums(codes, count)[codes] for codes in orders.codes.T]
    mean = np.zeros(len(orders))
    for _ in range(_SWEEPS):
        for codes, total in zip(orders.codes.T, in_level, strict=True):
            mean += sums(codes, orders.values - count * mean)[codes] / total
    share = count / count.sum()
    return mean, np.minimum(1, share + sum(count / total - share for total in in_level))
