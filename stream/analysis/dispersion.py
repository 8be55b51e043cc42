"""How much noisier outcomes are than independent visitors would make them.

A visitor who comes back sees the same layout and tends to act the same way. Rows with a count do not name visitors,
so this is measured by how far cells stray from the fit: within a period, within a day, and over the whole experiment.
"""

from typing import NamedTuple

import numpy as np

from stream.analysis.outcomes import Outcomes
from stream.arrays import Floats, Ints
from stream.grouping import group_rows

_MIN_FREEDOM = 8
# Over the whole experiment, a layout's loyal visitors cannot be told from a real effect of that layout.
# A ratio above this is taken to be a real effect, and widens the intervals no further.
_MAX_OVERALL = 5.0


class Dispersion(NamedTuple):
    factor: float  # what the posterior's variances are multiplied by
    proven: float  # for the ratio tests: the ratio within periods or days if 4 standard errors above 1, else 1


def measure_dispersion(outcomes: Outcomes, rates: Floats, pair_rates: Floats, weights_used: float) -> Dispersion:
    """`rates` are the fit's for each row, and `pair_rates` those without the weights of whole layouts."""
    factor = proven = 1.0
    day = outcomes.days()
    for span in (np.arange(len(day)), day):
        if span.max() > 0:
            group, _ = group_rows(span[outcomes.period], outcomes.cell)
            ratio, freedom = _pearson(outcomes, group, rates, weights_used + span.max() + 1)
            factor = max(factor, _shrunk_to_one(ratio, freedom))
            if ratio > 1 + 4 * np.sqrt(2 / max(freedom, 1)):
                proven = max(proven, ratio)
    if len(np.unique(day[outcomes.starts > 0])) > 1:
        overall = _shrunk_to_one(*_pearson(outcomes, outcomes.cell, pair_rates, weights_used + 1))
        factor = max(factor, min(overall, _MAX_OVERALL))
    return Dispersion(factor, proven)


def _shrunk_to_one(ratio: float, freedom: float) -> float:
    """Pulls a ratio that rests on few cells towards 1."""
    return 1 + (ratio - 1) * freedom / (abs(freedom) + _MIN_FREEDOM)


def _pearson(outcomes: Outcomes, group: Ints, rates: Floats, parameters: float) -> tuple[float, float]:
    """Pearson's ratio and its degrees of freedom. A group counts for less when it expects under one conversion."""
    residual = np.bincount(group, outcomes.totals - outcomes.impressions * rates)
    variance = np.bincount(group, outcomes.family.variance(outcomes.impressions, rates))
    counts = variance / (variance + 1)
    freedom = float(counts.sum() - parameters * (counts @ variance) / variance.sum())
    if freedom < _MIN_FREEDOM:
        return 1.0, freedom
    return float((residual**2 / (variance + 1)).sum() / freedom), freedom
