"""The evidence for effects that apply only from a given time on, added to a fit that has none.

There are two sources. Variants that were shown side by side tell directly. And a bandit shows mostly one layout, so a
change in that layout looks like a step in the base rate. A sale is such a step too, so a step alone says little about
whether effects changed, but it says when they would have, and which way.
"""

import numpy as np

from stream.analysis.design import Design
from stream.analysis.joint import Joint
from stream.analysis.laplace import ExtraEffects, Laplace, log_factors
from stream.arrays import Array, Flags, Floats, Ints
from stream.experiment.features import Group
from stream.grouping import sums
from stream.jit import kernel

_CHANGE_SD = np.array([0.04, 0.12, 0.35])  # in probits
_STEP_SD = 0.25  # of the base rate, if it takes a step, which is as likely as not
_CONTEXT_SD = 0.2  # of a change in a context's own rate, which is no change of effects
# The chances that a change is of one weight alone, of all variants, and of the variants within one key's values.
_ALONE, _ALL_VARIANTS, _ONE_KEY = 0.3, 0.5, 0.2
_MOST_FOLLOWED = {Group.VARIANT: 48, Group.VARIANT_CONTEXT: 128, Group.CONTEXT: 48}  # those with the most traffic
_CLEAR_REPEAT = 3.5  # standard errors, which count a slot of two variants twice
_MAX_PRODUCTS = 2e8  # rows × followed blocks × all blocks, the work of `_add_rows`


class ChangeEvidence:
    """For a change at each of `cuts`, which are places in `order`, the periods in order of time.

    `log_weights` has prior mass times Bayes factor against no change. Its axes are: the cut; whether the base rate took
    a step of its own; the set of weights that changed; and the size of the change.
    """

    def __init__(self, joint: Joint, order: Ints, cuts: Ints) -> None:
        design, near = joint.design, joint.laplace.near
        span = np.empty(len(order), np.int64)
        span[order] = np.searchsorted(cuts, np.arange(len(order)), "right")
        terms, followed = _affordable(joint)
        group = design.group_of[followed]
        tested = np.flatnonzero(group != Group.CONTEXT)
        self._followed, group = followed[tested], group[tested]
        self._posterior = Laplace(near, 1.0).under(joint.sd * (np.arange(design.size) < design.starts[terms]))
        score, products, shown, precision = _by_span(joint, terms, followed, span)
        self._score, self._information, shown = score[:, tested], products[:, tested, self._followed], shown[:, tested]
        totals, bases = sums(span, precision), sums(span, precision * joint.mode.base)
        dispersion = np.full(len(tested), joint.dispersion.of_visitors)
        for own in (group == each for each in np.unique(group)):
            dispersion[own] = max(dispersion[own][0], _unsteadiness(self._score[:, own], self._information[:, own]))

        products, later = _after(products), _after(totals)
        shared = self._posterior.whitened(products[:, :, self._posterior.free].reshape(-1, len(self._posterior.free)).T)
        shared = shared.T.reshape(len(cuts), len(followed), -1)
        extra = ExtraEffects(_after(score), products[:, :, followed] - shared @ shared.swapaxes(1, 2))
        extra, self._shared = extra.given_the_rest(tested, _CONTEXT_SD), shared[:, tested]
        # How far the bases fall when a weight rises, and when a followed one rises after a cut.
        self._fall = joint.period_shares @ near.base_slope
        self._fall_after = _after(shown * (sums(span, joint.period_shares) / totals)[:, None])

        # The step that was seen is one more observation, of the change in the variants that were shown after it.
        earlier, shares = totals.sum() - later, _after(shown) / later[:, None]
        step = _after(bases) / later - (bases.sum() - _after(bases)) / earlier
        noise = (1 / earlier + 1 / later) * max(1.0, _unsteadiness(bases[:, None], totals[:, None]))
        slopes = shares[:, None] / (noise[:, None] + [0, _STEP_SD**2])[:, :, None]
        information = extra.information / np.sqrt(np.outer(dispersion, dispersion))
        self._further = extra = ExtraEffects(
            (extra.score / dispersion)[:, None] + slopes * step[:, None, None],
            information[:, None] + slopes[..., None] * shares[:, None, None],
        )
        of_step = log_factors(step / noise, 1 / noise, np.array([0, _STEP_SD]))
        self._sets, masses = _sets(design, self._followed)
        together = [extra.of(own).log_factor(_CHANGE_SD)[:, :, None] for own in self._sets[len(tested) :]]
        of_change = np.concatenate([extra.log_factors_alone(_CHANGE_SD), *together], axis=2)
        of_change += np.log(masses / len(_CHANGE_SD))[:, None]
        self.log_weights: Floats = of_change + (of_step - np.logaddexp.reduce(of_step, axis=None))[:, :, None, None]

    def came_before(self, late: Flags, alike: Flags) -> bool:
        """Whether the spans `alike` clearly differ from all others as the `late` ones do, and at least half as much."""
        spans = late, alike, ~late & ~alike
        variances = np.array([1 / self._information[each].sum(axis=0).clip(1e-9) for each in spans])
        of_late, of_alike, of_others = variances * [self._score[each].sum(axis=0) for each in spans]
        weight = (of_late - of_others) / variances.sum(axis=0)
        noise = np.sqrt(weight**2 @ variances[1:].sum(axis=0))
        return bool(weight @ (of_alike - of_others) > max(weight @ (of_late - of_others) / 2, _CLEAR_REPEAT * noise))

    def draws(self, kind: int, count: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """What a change adds to today's weights, and to the bases. `kind` is a place in the flattened `log_weights`."""
        cut, stepped, which, size = map(int, np.unravel_index(kind, self.log_weights.shape))
        changed = self._sets[which]
        score, information = (each[cut, stepped] for each in self._further.of(changed))
        sizes, axes = np.linalg.eigh(information)
        variances = 1 / (sizes.clip(0) + _CHANGE_SD[size] ** -2)
        noise = np.sqrt(variances)[:, None] * rng.standard_normal((len(changed), count))
        change = axes @ ((variances * (score @ axes))[:, None] + noise)
        # The fit had spread the change over all the time, so the weights before it move the other way.
        weights = self._posterior.moved_by(self._shared[cut, changed].T @ change)
        base_shift = -self._fall @ weights - self._fall_after[cut, changed] @ change
        weights[self._followed[changed]] += change
        return weights, base_shift


def _affordable(joint: Joint) -> tuple[int, Ints]:
    """How many of the design's blocks are allowed for, and which weights are followed.

    With very many distinct rows it is only the variants' and contexts' own weights. Leaving out weights that could
    mimic a change overstates its information, which errs towards finding none.
    """
    design, rows, information = joint.design, len(joint.outcomes.cell), joint.laplace.near.hessian.diagonal()
    followed_blocks = np.isin(design.group_of[design.starts[:-1]], list(_MOST_FOLLOWED)).sum()
    terms = len(design.blocks) if rows * followed_blocks * len(design.blocks) < _MAX_PRODUCTS else len(design.sizes)
    followed = []
    for group, most in _MOST_FOLLOWED.items():
        own = np.flatnonzero(design.group_of[: design.starts[terms]] == group)
        followed.append(own[np.argsort(-information[own], stable=True)[:most]])
    return terms, np.sort(np.concatenate(followed))


def _sets(design: Design, followed: Ints) -> tuple[list[Ints], Floats]:
    """The sets of followed weights that may change together, beginning with each alone, and their prior masses."""
    key = design.key_of[followed]
    keys = np.unique(key[key >= 0])
    sets = [*np.arange(len(followed))[:, None], *(np.flatnonzero(key == each) for each in (-1, *keys))]
    masses = np.array([_ALONE / len(followed)] * len(followed) + [_ALL_VARIANTS] + [_ONE_KEY / len(keys) for _ in keys])
    return sets, masses / masses.sum()


def _by_span(joint: Joint, terms: int, followed: Ints, span: Ints) -> tuple[Floats, Floats, Floats, Floats]:
    """For each span, the followed weights' gradient, rows of the Hessian and total curvature, then the bases'."""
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


def _unsteadiness(score: Floats, information: Floats) -> float:
    """How much more effects jump from one span to the next than chance allows, apart from the largest jump.

    Effects that come and go, as at weekends, then widen the test. One lasting change does not.
    """
    if len(score) < 4:
        return 1.0
    information = np.maximum(information, 1e-9 * information.max() + 1e-12)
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
    """For each span, the followed weights' gradient and their rows of X'WX; for each period, the sums of WX."""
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
