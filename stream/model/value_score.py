"""One linear score that ranks layouts by their value, so that a decision costs no more than one for a rate.

A layout's value for each trial is Φ(rate score) × mean amount. The score follows asinh(value / a small value), which
is the logarithm for values well above zero, and goes smoothly through zero to losses. It is built in two steps:

1. To first order it is a × rate score + b × mean amount, with the slopes of the layouts that are being shown. That
   gives the spread of the draws. Where orders lose money, a is negative.
2. The first order misjudges a layout that trades much of the rate for a higher amount, as a higher price does. So the
   mean is corrected by least squares, over the layouts that are being shown and those one variant away.
"""

import math

import numpy as np
from msgspec.structs import replace

from stream.arrays import Codes, Floats, Ints
from stream.experiment.features import Features, Group
from stream.grouping import group_rows
from stream.model import gaussian
from stream.model.amount_model import AmountEstimate
from stream.model.evidence import TABLE_TOLERANCE, Evidence, with_quadratic
from stream.model.linear_algebra import gram, upper_factor
from stream.model.observations import Observations
from stream.model.partition import WeightBlocks
from stream.model.pieces import most_rows
from stream.model.quadratic import Quadratic
from stream.records.posterior import Posterior, normal_cdf, scores, triangle_of
from stream.records.trials import Trials

_SMALL = 0.25  # of the value that a context would have if no order lost money
_FAR = 8.0  # probits; rates are kept within this, so that their ratios are finite
_MOST_NEIGHBOURS = 2_048
_MOST_SOLVED_EXACTLY = 128  # weights; beyond this, conjugate gradients are quicker
_NEIGHBOUR_WEIGHT = 0.3  # against a layout that was shown once
_CLOSE = 0.2  # a layout this far behind, in the score, has half of its weight in the correction
_CORRECTION_VARIANCE = {Group.VARIANT: 100.0, Group.CONTEXT: 100.0, Group.VARIANT_CONTEXT: 10.0, Group.PAIR: 3.0}


def value_score(features: Features, rate: Posterior, amounts: AmountEstimate, shown: Codes) -> Posterior:
    """`rate` is that of orders. `shown` has a row for each of some recent trials, and at least one."""
    alike = group_rows(codes=shown)
    shown, times = shown[alike.first], np.bincount(alike.of_row)
    neighbours, origins = _neighbours(features, shown)
    rows = np.concatenate([shown, neighbours])
    active = features.active(rows)

    def on_average(of_rows: Floats) -> float:
        return float(np.average(of_rows[: len(shown)], weights=times))

    score, amount = np.clip(scores(rate.mean, active), -_FAR, _FAR), scores(amounts.mean, active)
    of_context = scores(rate.mean * (features.group_of == Group.CONTEXT), active)
    usual_rate = normal_cdf(np.clip(of_context + on_average(score - of_context), -_FAR, _FAR))
    chance, small = normal_cdf(score), _SMALL * usual_rate
    exact, slope = np.arcsinh(chance * amount / small), 1 / np.hypot(chance * amount, small)
    by_rate, by_amount = slope * amount * np.exp(-(score**2) / 2) / math.sqrt(2 * math.pi), slope * chance

    a, b = on_average(by_rate), on_average(by_amount)
    behind = np.maximum(exact[origins] - exact[len(shown) :], 0) / _CLOSE
    weights = np.r_[times, _NEIGHBOUR_WEIGHT / (1 + behind**2)]
    mean = a * rate.mean.astype(np.float64) + b * amounts.mean
    mean += _least_squares(features, rows, weights, exact - a * score - b * amount)
    # The root mean square, since the rate matters where orders gain in one context and lose in another.
    parts = [rate.scaled(math.sqrt(on_average(by_rate**2))), *(part.scaled(b) for part in amounts.parts)]
    return replace(_sum_of(parts), mean=mean.astype(np.float32))


def _neighbours(features: Features, shown: Codes) -> tuple[Codes, Ints]:
    """Shown rows with one variant swapped in, for each variant; and which row each came from."""
    columns = features.catalog.columns
    slots = np.repeat(np.arange(len(columns)), [len(column.values) * column.is_slot for column in columns])
    variants = 1 + np.arange(len(slots)) - np.searchsorted(slots, slots)
    room = min(_MOST_NEIGHBOURS, most_rows(features) // 4)
    each = max(1, min(len(shown), room // len(slots)))
    origins = np.arange(each * len(slots)) % len(shown)
    rows = shown[origins]
    rows[np.arange(len(rows)), np.repeat(slots, each)] = np.repeat(variants, each)
    distinct = group_rows(codes=rows).first
    return rows[distinct], origins[distinct]


def _least_squares(features: Features, rows: Codes, weights: Floats, targets: Floats) -> Floats:
    """Weights whose sums come close to the targets, up to a constant."""
    table = Trials.counted(np.zeros(len(rows), np.int64), rows, weights, weights * targets)
    start = Quadratic(Observations(features, table, gaussian.fit_levels), np.zeros(features.size))
    prior = np.array([_CORRECTION_VARIANCE.get(group, 1.0) for group in Group])[features.group_of]
    partition = WeightBlocks.joint if features.size <= _MOST_SOLVED_EXACTLY else WeightBlocks.independent
    return with_quadratic(Evidence.none(partition(features)), start, start.weights, prior, TABLE_TOLERANCE).mean


def _sum_of(parts: list[Posterior]) -> Posterior:
    """The first part, with the spread of the sum of them all."""
    sd = np.sqrt(np.sum([part.sd**2 for part in parts], axis=0))
    total = replace(parts[0], sd=sd, context_width=max(part.context_width for part in parts))
    if any(part.triangle.size for part in parts):
        products = [
            gram(part.factor.T.astype(np.float64)) if part.triangle.size else np.diag(part.sd**2) for part in parts
        ]
        covariance = np.sum(products, axis=0)
        factor = upper_factor(covariance, 1e-9 * covariance.diagonal())
        total = replace(total, triangle=triangle_of(factor))
    return total
