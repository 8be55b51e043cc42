"""How much noisier outcomes are than independent visitors would make them.

A visitor who comes back sees the same layout and tends to act the same way. Where trials name their visitors, that is
measured directly. Effects that vary from day to day, and visitors who are not named, show in how far cells stray from
the fit: within a period, within a day and, with no names, over the whole experiment.
"""

from typing import NamedTuple

import numpy as np

from stream.analysis.cell_outcomes import CellOutcomes
from stream.analysis.design import Design
from stream.analysis.likelihood import Point
from stream.analysis.tallies import Tallies
from stream.arrays import Floats, Ints
from stream.grouping import group_rows, sums

_MIN_FREEDOM = 8  # degrees of freedom, below which a ratio says nothing
# Over the whole experiment, a layout's loyal visitors cannot be told from a real effect of that layout.
# A ratio above this is taken to be a real effect, and widens the intervals no further.
_MAX_OVERALL = 5.0


class Dispersion(NamedTuple):
    factor: float  # what the posterior's variances are multiplied by
    proven: float  # for the ratio tests: `of_visitors`, or the ratio within periods or days if that is beyond doubt
    of_visitors: float  # the part that named visitors explain


def visitor_dispersion(design: Design, outcomes: CellOutcomes, tallies: Tallies, fit: Point) -> float | None:
    """The design effect, or None if the trials name no visitor.

    The variance of a total is that of independent trials, plus the product of the residuals of each ordered pair of
    one visitor's trials. A few visitors can make most of that sum, so one standard error is added to it.
    """
    visits, family = tallies.visits, outcomes.family
    if visits.visitor is None or not len(visits):
        return None
    visitor, _ = group_rows(visits.visitor)
    returning = np.flatnonzero(sums(visitor, visits.impressions)[visitor] > 1)
    visits, visitor = visits[returning], visitor[returning]
    cell, one_of_cell = group_rows(codes=visits.codes)
    scores = np.append(fit.weights, 0)[design.active(visits.codes[one_of_cell])].sum(axis=1)[cell]
    scores += fit.base[(np.searchsorted(outcomes.starts, visits.period, "right") - 1).clip(0)]
    residuals = family.totals(visits) - visits.impressions * family.mean(scores)

    mean = np.full(len(outcomes.totals), outcomes.totals.sum() / outcomes.impressions.sum())
    independent = family.variance(outcomes.traffic**2 / outcomes.impressions, mean).sum()
    alone = np.where(visits.impressions == 1, residuals**2, visits.impressions * independent / outcomes.traffic.sum())
    products = sums(visitor, residuals) ** 2 - sums(visitor, alone)
    return max(1.0, float(1 + (products.sum() + np.linalg.norm(products)) / tallies.sampled / independent))


def measure_dispersion(
    outcomes: CellOutcomes, rates: Floats, pair_rates: Floats, weights_used: float, of_visitors: float | None
) -> Dispersion:
    """`rates` are the fit's for each row, and `pair_rates` those without the weights of whole layouts."""
    factor = proven = of_visitors or 1.0
    day = outcomes.days()
    for span in (np.arange(len(day)), day):
        if span.max() > 0:
            group, _ = group_rows(span[outcomes.period], outcomes.cell)
            ratio, freedom = _pearson(outcomes, group, rates, weights_used + span.max() + 1)
            factor = max(factor, _shrunk_to_one(ratio, freedom))
            if ratio > 1 + 4 * np.sqrt(2 / max(freedom, 1)):
                proven = max(proven, ratio)
    if of_visitors is None and len(np.unique(day[outcomes.starts > 0])) > 1:
        overall = _shrunk_to_one(*_pearson(outcomes, outcomes.cell, pair_rates, weights_used + 1))
        factor = max(factor, min(overall, _MAX_OVERALL))
    return Dispersion(factor, proven, of_visitors or 1.0)


def _shrunk_to_one(ratio: float, freedom: float) -> float:
    """Pulls a ratio that rests on few cells towards 1."""
    return 1 + (ratio - 1) * freedom / (abs(freedom) + _MIN_FREEDOM)


def _pearson(outcomes: CellOutcomes, group: Ints, rates: Floats, parameters: float) -> tuple[float, float]:
    """Pearson's ratio and its degrees of freedom. A group counts for less when it expects under one conversion."""
    residual = np.bincount(group, outcomes.totals - outcomes.impressions * rates)
    variance = np.bincount(group, outcomes.family.variance(outcomes.impressions, rates))
    counts = variance / (variance + 1)
    freedom = float(counts.sum() - parameters * (counts @ variance) / variance.sum())
    if freedom < _MIN_FREEDOM:
        return 1.0, freedom
    return float((residual**2 / (variance + 1)).sum() / freedom), freedom
