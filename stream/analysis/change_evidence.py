"""The evidence for effects that apply only from a given time on, added to a fit that has none.

There are two sources. Variants that were shown side by side tell directly. And a bandit shows mostly one layout, so a
change in that layout looks like a step in the base rate. A sale is such a step too, so a step alone says little about
whether effects changed, but it says when they would have, and which way.
"""

import math

import numpy as np

from stream.analysis.joint import Joint
from stream.analysis.laplace import Further, Laplace, log_factors
from stream.arrays import Array, Floats, Ints
from stream.experiment.features import Group
from stream.grouping import sums
from stream.jit import kernel

_CHANGE_SD = np.array([0.04, 0.12, 0.35])  # in probits
_STEP_SD = 0.25  # of the base rate, if it takes a step, which is as likely as not
_ONE_VARIANT = 0.3  # the chance that a change is of one variant alone
_MAX_VARIANTS = 48  # those with the most traffic are followed
_MAX_PRODUCTS = 2e8


class ChangeEvidence:
    """For a change at each of `cuts`, which are places in `order`, the periods in order of time.

    `log_weights` has prior mass times Bayes factor against no change. Its axes are: the cut; whether the base rate took
    a step of its own; the one variant that changed or, last, all of them; and the size of the change.
    """

    def __init__(self, joint: Joint, order: Ints, cuts: Ints) -> None:
        design, data, near = joint.design, joint.outcomes, joint.laplace.near
        variants = np.flatnonzero(design.group_of == Group.VARIANT)
        self._followed = np.sort(variants[np.argsort(-near.hessian.diagonal()[variants], stable=True)[:_MAX_VARIANTS]])
        span = np.empty(len(order), np.int64)
        span[order] = np.searchsorted(cuts, np.arange(len(order)), "right")
        # Leaving out weights that could mimic a change overstates its information, which errs towards finding none.
        columns = len(design.sizes)
        terms = len(design.blocks) if len(design.blocks) * len(data.cell) * columns < _MAX_PRODUCTS else columns
        self._posterior = Laplace(near, 1.0).under(joint.sd * (np.arange(design.size) < design.starts[terms]))
        score, products, shown, precision = _by_span(joint, terms, self._followed, span)
        information = products[:, np.arange(len(self._followed)), self._followed]
        totals, bases = sums(span, precision), sums(span, precision * joint.mode.base)
        dispersion = max(joint.dispersion.of_visitors, _unsteadiness(score, information, totals))

        products, later = _after(products), _after(totals)
        shared = self._posterior.whitened(products[:, :, self._posterior.free].reshape(-1, len(self._posterior.free)).T)
        self._shared = shared.T.reshape(len(cuts), len(self._followed), -1)
        information = (products[:, :, self._followed] - self._shared @ self._shared.swapaxes(1, 2)) / dispersion
        shares = _after(shown) / later[:, None]
        # How far the level falls when a weight rises, and when a followed variant rises after a cut.
        self._fall = joint.period_shares @ near.base_slope
        self._fall_after = _after(shown * (sums(span, joint.period_shares) / totals)[:, None])

        # The step that was seen is one more observation, of the change in the variants that were shown after it.
        earlier = totals.sum() - later
        step = _after(bases) / later - (bases.sum() - _after(bases)) / earlier
        noise = (1 / earlier + 1 / later) * max(1.0, _unsteadiness(bases[:, None], totals[:, None], totals))
        slopes = shares[:, None] / (noise[:, None] + [0, _STEP_SD**2])[:, :, None]
        self._further = further = Further(
            (_after(score) / dispersion)[:, None] + slopes * step[:, None, None],
            information[:, None] + slopes[..., None] * shares[:, None, None],
        )
        of_step = log_factors(step / noise, 1 / noise, np.array([0, _STEP_SD]))
        of_step -= np.logaddexp.reduce(of_step, axis=None)
        alone = further.log_factors_alone(_CHANGE_SD) + math.log(_ONE_VARIANT / len(self._followed))
        together = further.log_factor(_CHANGE_SD)[:, :, None] + math.log(1 - _ONE_VARIANT)
        of_change = np.concatenate([alone, together], axis=2) - math.log(len(_CHANGE_SD))
        self.log_weights: Floats = of_change + of_step[:, :, None, None]

    def draws(self, kind: int, count: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """What a change adds to today's weights, and to the level. `kind` is a place in the flattened `log_weights`."""
        cut, stepped, variant, size = map(int, np.unravel_index(kind, self.log_weights.shape))
        changed = np.arange(len(self._followed)) if variant == len(self._followed) else np.array([variant])
        sizes, axes = np.linalg.eigh(self._further.information[cut, stepped][np.ix_(changed, changed)])
        variances = 1 / (sizes.clip(0) + _CHANGE_SD[size] ** -2)
        mean = variances * (self._further.score[cut, stepped, changed] @ axes)
        change = axes @ (mean[:, None] + np.sqrt(variances)[:, None] * rng.standard_normal((len(changed), count)))
        # The fit had spread the change over all the time, so the weights before it move the other way.
        weights = self._posterior.moved_by(self._shared[cut, changed].T @ change)
        level = -self._fall @ weights - self._fall_after[cut, changed] @ change
        weights[self._followed[changed]] += change
        return weights, level


def _by_span(joint: Joint, terms: int, followed: Ints, span: Ints) -> tuple[Floats, Floats, Floats, Floats]:
    """For each span, the followed variants' gradient, rows of the Hessian and total curvature, then the bases'."""
    design, data, spans = joint.design, joint.outcomes, int(span.max()) + 1
    place, size = np.full(design.size, -1), int(design.starts[terms])
    place[followed] = np.arange(len(followed))
    _, slope, curvature = data.family.fit(joint.likelihood.scores(joint.mode), data.impressions, data.totals)
    precision = data.by_period(curvature) + 1e-12
    slope = slope - curvature * (data.by_period(slope) / precision)[data.period]
    score, products = np.zeros((spans, len(followed))), np.zeros((spans, len(followed), size))
    cross, active = np.zeros((len(span), size)), design.active(data.cells, terms)
    _add_rows(active, place, data.cell, data.period, span, slope, curvature, score, products, cross)
    shown = products[:, np.arange(len(followed)), followed]
    for index in range(spans):  # each period has its own base rate
        own = cross[span == index]
        products[index] -= (own[:, followed] / precision[span == index, None]).T @ own
    return score, products, shown, precision


def _after(by_span: Floats) -> Floats:
    """For each cut, the sum over the spans after it."""
    return np.cumsum(by_span[::-1], axis=0)[-2::-1]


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
