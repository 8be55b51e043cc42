"""Whether variants' effects changed during the experiment, and when.

For each time at which they might have, the Bayes factor is that of effects that apply only from then on, added to the
fit. Their average over the times is the evidence for a change. Times are whole days back from the end, so that a taste
that follows the hour of the day is no change.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from stream.analysis.joint import Joint
from stream.analysis.laplace import Further, Laplace
from stream.analysis.outcomes import DAY_MS
from stream.arrays import Array, Floats, Ints
from stream.experiment.features import Group
from stream.grouping import sums
from stream.jit import kernel

_CHANGE_SD = np.array([0.04, 0.12, 0.35])  # in probits
_ONE_VARIANT = 0.3  # the chance that a change is of one variant alone
_MAX_VARIANTS = 48  # those with the most traffic are followed
_MAX_TIMES = 40
_MAX_PRODUCTS = 2e8
_SURE = 0.9  # that the trials which are kept came after the change
CONVINCING = 20.0
SUSPICIOUS = 5.0


class Changed(NamedTuple):
    log_bayes_factor: float
    since: int | None  # if that is convincing, the first of the trials' periods that came after the change


def find_change(joint: Joint, labels_in_order: bool) -> Changed:
    starts = joint.outcomes.starts
    order = np.argsort(in_time_order(starts))
    times = starts[order]
    able = np.flatnonzero((times[1:] > 0) | (labels_in_order and times[-1] < 0)) + 1
    coarse = _evenly(able)
    if len(able) and (days := (times[-1] - times[able[0]]) // DAY_MS) >= 3:
        back = np.arange(1, days + 2, -(-days // _MAX_TIMES))
        coarse = np.intersect1d(np.searchsorted(times, times[-1] - back * DAY_MS, "right"), able)
    if not len(coarse):
        return Changed(-math.inf, None)
    factors = _log_factors(joint, order, coarse)
    evidence = float(np.logaddexp.reduce(factors)) - math.log(len(factors))
    if evidence < math.log(CONVINCING):
        return Changed(evidence, None)
    edges = np.r_[0, coarse, len(times)][_last_likely(factors) :]
    fine = _evenly(able[(edges[0] < able) & (able < edges[2])])
    return Changed(evidence, int(times[fine[_last_likely(_log_factors(joint, order, fine))]]))


def in_time_order(periods: Ints) -> Ints:
    """Keys to sort periods by. Labels are numbered -1, -2, ..., and imports without dates come before all dates."""
    return np.where(periods < 0, -periods - 2**40, periods)


def _evenly(times: Ints) -> Ints:
    return times[:: max(1, -(-len(times) // _MAX_TIMES))]


def _last_likely(log_factors: Floats) -> int:
    return int(np.searchsorted(np.cumsum(softmax(log_factors)), _SURE))


def _log_factors(joint: Joint, order: Ints, cuts: Ints) -> Floats:
    """For a change at each of `cuts`, which are places in `order`, the periods in order of time."""
    design, data, near = joint.design, joint.outcomes, joint.laplace.near
    variants = np.flatnonzero(design.group_of == Group.VARIANT)
    followed = np.sort(variants[np.argsort(-near.hessian.diagonal()[variants], stable=True)[:_MAX_VARIANTS]])
    place, span = np.full(design.size, -1), np.empty(len(order), np.int64)
    place[followed], span[order] = np.arange(len(followed)), np.searchsorted(cuts, np.arange(len(order)), "right")
    # Leaving out weights that could mimic a change overstates its information, which errs towards finding none.
    columns = len(design.sizes)
    terms = len(design.blocks) if len(design.blocks) * len(data.cell) * columns < _MAX_PRODUCTS else columns
    size = int(design.starts[terms])

    _, slope, curvature = data.family.fit(joint.likelihood.scores(joint.mode), data.impressions, data.totals)
    precision = data.by_period(curvature) + 1e-12
    slope = slope - curvature * (data.by_period(slope) / precision)[data.period]
    score, products = np.zeros((len(cuts) + 1, len(followed))), np.zeros((len(cuts) + 1, len(followed), size))
    cross = np.zeros((len(order), size))
    _add_rows(
        design.active(data.cells, terms), place, data.cell, data.period, span, slope, curvature, score, products, cross
    )
    for index in range(len(cuts) + 1):  # each period has its own base rate
        own = cross[span == index]
        products[index] -= (own[:, followed] / precision[span == index, None]).T @ own
    information = products[:, np.arange(len(followed)), followed]
    dispersion = max(joint.dispersion.of_visitors, _unsteadiness(score, information, sums(span, precision)))

    posterior = Laplace(near, 1.0).under(joint.sd * (np.arange(design.size) < size))
    score, products = (np.cumsum(each[::-1], axis=0)[-2::-1] for each in (score, products))
    shared = posterior.whitened(products[:, :, posterior.free].reshape(-1, len(posterior.free)).T)
    shared = shared.T.reshape(len(cuts), len(followed), -1)
    further = Further(score / dispersion, (products[:, :, followed] - shared @ shared.swapaxes(1, 2)) / dispersion)
    together = np.logaddexp.reduce(further.log_factor(_CHANGE_SD), axis=1) + math.log(1 - _ONE_VARIANT)
    alone = np.logaddexp.reduce(further.log_factors_alone(_CHANGE_SD), axis=(1, 2))
    return np.asarray(
        np.logaddexp(together, alone + math.log(_ONE_VARIANT / len(followed))) - math.log(len(_CHANGE_SD))
    )


def _unsteadiness(score: Floats, information: Floats, totals: Floats) -> float:
    """How much more effects jump from one span to the next than chance allows, apart from the largest jump.

    Effects that come and go, as at weekends, then widen the test. One lasting change does not.
    """
    if len(score) < 4:
        return 1.0
    information = np.maximum(information, 1e-9 * totals[:, None] + 1e-12)
    jumps = np.diff(score / information, axis=0)
    precision = 1 / (1 / information[1:] + 1 / information[:-1])
    counts = precision / (precision + 10)  # a variant with few conversions in a span tells little
    squares = (jumps**2 * precision * counts).sum(axis=1)
    # A change within a span shows in the jumps on both its sides.
    largest = int((squares[1:] + squares[:-1]).argmax())
    others = np.delete(np.arange(len(squares)), [largest, largest + 1])
    return float((squares[others].sum() + 2) / (counts[others].sum() + 2))


@kernel
def _add_rows(
    active: Array,
    place: Ints,
    cell: Ints,
    period: Ints,
    span: Ints,
    slope: Floats,
    curvature: Floats,
    score: Floats,
    products: Floats,
    cross: Floats,
) -> None:
    """For each span, the followed variants' gradient and their rows of X'WX; for each period, the sums of WX."""
    for row in range(len(cell)):
        weights, own, amount = active[cell[row]], span[period[row]], curvature[row]
        for weight in weights:
            if weight >= 0:
                cross[period[row], weight] += amount
                variant = place[weight]
                if variant >= 0:
                    score[own, variant] += slope[row]
                    line = products[own, variant]
                    for other in weights:
                        if other >= 0:
                            line[other] += amount
