"""The joint posterior, averaged over how large each group's effects might be.

Each group of weights has a Gaussian prior whose scale is unknown. Averaging over a grid of scales shrinks effects as
far as the data asks, which is what cures the winner's curse. The same average, divided by the evidence for "no
differences", is a Bayes factor: if there are none, it passes 20 in at most 5% of experiments, however often one looks.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import logsumexp, softmax

from stream.analysis.design import HIGHER, Design
from stream.analysis.dispersion import Dispersion, measure_dispersion
from stream.analysis.likelihood import Expansion, Likelihood, Point, factorise
from stream.analysis.outcomes import Outcomes
from stream.arrays import Flags, Floats, Ints, Singles
from stream.experiment.features import Group

DRAWS = 2_000

# On the probit scale, where 0.04 moves a rate of 3% by a tenth.
_SCALES = {
    Group.VARIANT: (0.005, 0.015, 0.04, 0.1, 0.3, 1.0),
    Group.PAIR: (0.0, 0.006, 0.012, 0.024, 0.05, 0.12, 0.4),
    Group.VARIANT_CONTEXT: (0.0, 0.012, 0.035, 0.1, 0.35),
    HIGHER: (0.0, 0.03, 0.1, 0.4),
}
# Each scale's prior mass. Leaning to small scales would shrink real effects too far for the intervals to cover.
_FOR_ESTIMATES = {
    Group.VARIANT: (1, 2, 4, 10, 10, 5),
    Group.PAIR: (2, 1, 1, 3, 6, 6, 3),
    Group.VARIANT_CONTEXT: (3, 2, 3, 3, 2),
    HIGHER: (20, 2, 1, 1),
}
# The Bayes factor is valid under any prior. This one favours variants' own effects, so it finds those soonest.
_FOR_TESTING = {
    Group.VARIANT: (1, 1, 2, 2, 1, 1),
    Group.PAIR: (6, 1, 1, 1, 1, 1, 1),
    Group.VARIANT_CONTEXT: (8, 1, 1, 1, 1),
    HIGHER: (9, 1, 1, 1),
}
_WIDE_SCALE = 0.5  # leaves a variant's effect to its own data
_FIRST_GUESS = (3, 2, 1, 0)
_NEGLIGIBLE = 5.0  # in log evidence
_SEARCH_FLOPS = 3e10
_MAX_SETTINGS = 150
_SETTINGS_DRAWN = 20

GridPoint = tuple[int, ...]  # an index into each group's scales


class Joint(NamedTuple):
    weights: Singles  # a column for each draw
    level: Floats  # for each draw, how far the bases lie from `base`, on average
    base: Floats
    log_bayes_factor: float
    dispersion: Dispersion


def fit_joint(
    design: Design, outcomes: Outcomes, retired: Flags, rng: np.random.Generator, shrink_variants: bool
) -> Joint:
    """Draws from the joint posterior.

    `retired` marks the variants that are no longer served. Their effects are fitted under both hypotheses, so they
    do not count towards the Bayes factor.
    """
    priors = _ScaleGrid(design, retired, shrink_variants)
    likelihood = Likelihood(outcomes, design, np.arange(design.size))
    first = priors.first_guess()
    near = likelihood.maximise(likelihood.start(np.zeros(design.size)), priors.precision(first), 0.5 * design.size)
    rough = _Laplace(near, 1.0)
    found = _explore(priors, rough, first, 0.0)
    likeliest = max(found, key=found.__getitem__)
    near = likelihood.maximise(near, priors.precision(likeliest), 1e-3 * design.size)

    exact = _Laplace(near, 1.0)
    mean = outcomes.family.mean
    fitted = {s: mean(likelihood.scores(exact.mode(priors.sd(s)))) for s in {likeliest, (*likeliest[:-1], 0)}}
    used = exact.weights_used(priors.sd(likeliest) * (design.group_of != HIGHER))
    dispersion = measure_dispersion(outcomes, fitted[likeliest], fitted[(*likeliest[:-1], 0)], used)

    evidence = _Laplace(near, dispersion.factor)
    found = _explore(priors, evidence, likeliest, _NEGLIGIBLE)
    # Settings that were not visited count as zero, which can only understate the factor.
    tested = [
        value - priors.log_mass(s, _FOR_ESTIMATES) + priors.log_mass(s, _FOR_TESTING) for s, value in found.items()
    ]
    log_factor = logsumexp(tested) - _no_differences(priors, outcomes, design, dispersion.factor)

    weights = _draw(priors, evidence, found, rng)
    base = near.moved(weights.mean(axis=1, dtype=np.float64))
    total = near.base_precision.sum()
    level = (near.base_precision @ near.base_slope / total) @ (base.weights[:, None] - weights)
    level += rng.standard_normal(DRAWS) * np.sqrt(dispersion.factor / total)
    return Joint(weights, level, base.base, float(log_factor), dispersion)


class _ScaleGrid:
    """The priors to average over. Weights with a positive `fixed` keep that standard deviation in all of them."""

    def __init__(self, design: Design, retired: Flags, shrink_variants: bool) -> None:
        self._group_of = design.group_of
        retired_sd = np.where(design.group_of == Group.VARIANT, _WIDE_SCALE, 0.05)
        self.fixed: Floats = np.where(design.group_of == Group.CONTEXT, 1.0, retired_sd * design.needs(retired))
        self._scales = [scales if group in design.group_of else (0.0,) for group, scales in _SCALES.items()]
        if not shrink_variants:
            self._scales[0] = (_WIDE_SCALE,)

    def first_guess(self) -> GridPoint:
        return tuple(min(index, len(scales) - 1) for index, scales in zip(_FIRST_GUESS, self._scales, strict=True))

    def sd(self, setting: GridPoint) -> Floats:
        by_group = np.zeros(HIGHER + 1)
        by_group[list(_SCALES)] = [scales[index] for scales, index in zip(self._scales, setting, strict=True)]
        return np.where(self.fixed > 0, self.fixed, by_group[self._group_of])

    def precision(self, setting: GridPoint) -> Floats:
        return np.maximum(self.sd(setting), 1e-6) ** -2.0

    def log_mass(self, setting: GridPoint, masses: Mapping[int, Sequence[int]]) -> float:
        return sum(
            math.log(mass[index] / sum(mass[: len(scales)]))
            for mass, scales, index in zip(masses.values(), self._scales, setting, strict=True)
        )

    def neighbours(self, setting: GridPoint) -> list[GridPoint]:
        return [
            (*setting[:place], other, *setting[place + 1 :])
            for place, index in enumerate(setting)
            for other in sorted({0, index - 1, index + 1} - {index})
            if 0 <= other < len(self._scales[place]) and (place or abs(other - index) == 1)
        ]


class _Laplace:
    """Laplace's approximation under any prior scales, from one expansion of the likelihood."""

    def __init__(self, near: Expansion, dispersion: float) -> None:
        self._near, self._dispersion = near, dispersion
        weights = near.point.weights
        pull = near.hessian @ weights
        self._slope = near.gradient + pull
        self._height = near.value - near.gradient @ weights - pull @ weights / 2

    def log(self, sd: Floats) -> float:
        free, factor, half = self._solve(sd)
        volume = np.log(factor.diagonal() * sd[free] / np.sqrt(self._dispersion)).sum()
        return float((self._height + half @ half / 2) / self._dispersion - volume)

    def mode(self, sd: Floats) -> Point:
        return self._near.moved(self.draws(sd, np.zeros((len(sd), 1)))[:, 0])

    def draws(self, sd: Floats, noise: Floats) -> Floats:
        """Turns columns of standard normal noise into columns of weights."""
        free, factor, half = self._solve(sd)
        out = np.zeros(noise.shape)
        right = half[:, None] + noise[free] * np.sqrt(self._dispersion)
        out[free] = solve_triangular(factor, right, lower=True, trans="T", check_finite=False)
        return out

    def weights_used(self, sd: Floats) -> float:
        """The fit's effective number of parameters, by Hutchinson's estimate of a trace."""
        free, factor, _ = self._solve(sd)
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (len(free), 100)) / sd[free, None]
        left = solve_triangular(factor, probes, lower=True, check_finite=False)
        return float(len(free) - self._dispersion * (left**2).sum() / 100)

    def _solve(self, sd: Floats) -> tuple[Ints, Floats, Floats]:
        free = np.flatnonzero(sd)
        factor, _ = factorise(self._near.hessian.take(free, 0).take(free, 1), self._dispersion / sd[free] ** 2)
        return free, factor, solve_triangular(factor, self._slope[free], lower=True, check_finite=False)


def _explore(priors: _ScaleGrid, evidence: _Laplace, start: GridPoint, depth: float) -> dict[GridPoint, float]:
    """The log of evidence times prior mass, for the points of the grid that matter.

    It climbs from `start` to a peak, and then visits neighbours that are within `depth` of the peak, until the
    budget of work is spent.
    """
    found: dict[GridPoint, float] = {}
    waiting, flops = set[GridPoint](), 0.0
    reach = [start]
    while True:
        for setting in reach:
            if setting not in found:
                sd = priors.sd(setting)
                found[setting] = evidence.log(sd) + priors.log_mass(setting, _FOR_ESTIMATES)
                waiting.add(setting)
                flops += np.count_nonzero(sd) ** 3 / 3
        if not waiting:
            return found
        top = max(sorted(waiting), key=found.__getitem__)
        spent = flops > _SEARCH_FLOPS or len(found) > _MAX_SETTINGS
        if found[top] < max(found.values()) - (0.0 if spent else depth):
            return found
        waiting.remove(top)
        reach = priors.neighbours(top)


def _no_differences(priors: _ScaleGrid, outcomes: Outcomes, design: Design, dispersion: float) -> float:
    free = np.flatnonzero(priors.fixed)
    likelihood, sd = Likelihood(outcomes, design, free), priors.fixed[free]
    near = likelihood.maximise(likelihood.start(np.zeros(len(free))), sd**-2.0, 1e-3)
    return _Laplace(near, dispersion).log(sd)


def _draw(priors: _ScaleGrid, evidence: _Laplace, found: dict[GridPoint, float], rng: np.random.Generator) -> Singles:
    settings = sorted(found)
    cumulative = np.cumsum(softmax([found[setting] for setting in settings]))
    picks = np.searchsorted(cumulative, (np.arange(_SETTINGS_DRAWN) + 0.5) / _SETTINGS_DRAWN)
    parts = []
    for pick, count in zip(*np.unique(picks, return_counts=True), strict=True):
        sd = priors.sd(settings[pick])
        noise = rng.standard_normal((len(sd), count * DRAWS // _SETTINGS_DRAWN // 2))
        # Each draw comes with its mirror image, so their mean is exact and sampling noise cannot pick the best layout.
        parts.append(evidence.draws(sd, np.hstack([noise, -noise])).astype(np.float32))
    return np.ascontiguousarray(np.hstack(parts))
