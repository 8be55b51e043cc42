"""The joint posterior of one outcome, averaged over how large its effects might be.

Averaging over priors shrinks effects as far as the data asks, which is what cures the winner's curse. The same average,
divided by the evidence for "no differences", is a Bayes factor: if there are none, it passes 20 in at most 5% of
experiments, however often one looks.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from stream.analysis.cell_outcomes import CellOutcomes
from stream.analysis.design import HIGHER, Design
from stream.analysis.dispersion import measure_dispersion, visitor_dispersion
from stream.analysis.laplace import Laplace
from stream.analysis.large_effects import draw_large_effects, find_large_effects, likeliest_large
from stream.analysis.likelihood import Likelihood
from stream.analysis.prior_grid import GridPoint, PriorGrid, changed
from stream.analysis.tallies import Tallies
from stream.arrays import Flags, Floats, Singles

DRAWS = 1_000

_NEGLIGIBLE = 4.0  # in log evidence, behind the likeliest prior
_SEARCH_FLOPS, _MAX_SETTINGS = 2e10, 120  # the search over priors stops widening at either
_SETTINGS_DRAWN = 20  # each costs a factorisation
_MAX_LARGE_DRAWN = 400  # weights


class JointDraws(NamedTuple):
    weights: Singles  # a column for each draw
    base_shift: Floats  # for each draw, how far the bases lie from `base`, on average
    base: Floats


class Joint:
    """`outcomes` must have a row.

    `retired` marks the variants that are no longer served. Their effects are fitted under both hypotheses, so they
    do not count towards the Bayes factor.
    """

    def __init__(
        self, design: Design, outcomes: CellOutcomes, tallies: Tallies, retired: Flags, *, shrink_variants: bool = True
    ) -> None:
        self.design, self.outcomes = design, outcomes
        self._priors = priors = PriorGrid(design, retired, shrink_variants)
        self.likelihood = likelihood = Likelihood(outcomes, design, np.arange(design.size))

        def refitted(laplace: Laplace, setting: GridPoint) -> Laplace:
            start = laplace.under(priors.sd(setting)).mode()
            return Laplace(likelihood.maximise(start, priors.precision(setting), 1e-3 * design.size), 1.0)

        setting = priors.first_guess()
        start = likelihood.start(np.zeros(design.size))
        laplace = Laplace(likelihood.maximise(start, priors.precision(setting), 0.5 * design.size), 1.0)
        setting = _likeliest(self._explore(laplace, setting, 0.0))
        laplace = refitted(laplace, setting)

        of_visitors = visitor_dispersion(design, outcomes, tallies, laplace.near.point)
        noisy = Laplace(laplace.near, of_visitors or 1.0)
        for place, members in enumerate(priors.members):
            if len(members) > 2:
                extra, _ = noisy.under(priors.sd(changed(setting, place, 0, False))).extra_effects(members)
                if large := find_large_effects(priors, place, extra):
                    priors.large[place] = large
        if priors.large and any((setting := _likeliest(self._explore(noisy, setting, 0.0))).large):
            laplace = refitted(laplace, setting)

        self.sd = priors.sd(setting)  # of the likeliest prior
        self.laplace, self.mode = laplace, laplace.under(self.sd).mode()
        of_pairs = laplace.under(self.sd * (design.group_of != HIGHER))
        rates, pair_rates = (outcomes.family.mean(likelihood.scores(point)) for point in (self.mode, of_pairs.mode()))
        self.dispersion = measure_dispersion(outcomes, rates, pair_rates, of_pairs.weights_used(), of_visitors)
        self._start = setting

    @cached_property
    def log_bayes_factor(self) -> float:
        """Against no differences. Priors that were not visited count as zero, which can only understate it."""
        priors = self._priors
        tested = [value - priors.log_mass(s) + priors.log_mass_for_testing(s) for s, value in self._found.items()]
        free = np.flatnonzero(priors.fixed)
        likelihood, sd = Likelihood(self.outcomes, self.design, free), priors.fixed[free]
        near = likelihood.maximise(likelihood.start(np.zeros(len(free))), sd**-2.0, 1e-3)
        return float(np.logaddexp.reduce(tested)) - Laplace(near, self.dispersion.factor).under(sd).log_evidence

    @cached_property
    def draws(self) -> JointDraws:
        priors, near, rng = self._priors, self.laplace.near, np.random.default_rng(0)
        settings = sorted(self._found)
        cumulative = np.cumsum(softmax([self._found[setting] for setting in settings]))
        batches = int(np.clip(_SEARCH_FLOPS // self.design.size**3, 2, _SETTINGS_DRAWN))
        picks = np.searchsorted(cumulative, (np.arange(batches) + 0.5) / batches)
        may_be_large = likeliest_large(priors, near.gradient, near.hessian.diagonal(), _MAX_LARGE_DRAWN)
        parts = []
        for pick, share in zip(*np.unique(picks, return_counts=True), strict=True):
            posterior, count = self._noisy.under(priors.sd(settings[pick])), share * DRAWS // batches // 2
            extra, explains = posterior.extra_effects(may_be_large)
            large = np.tile(draw_large_effects(extra, priors.odds_of_large[may_be_large], count, rng), 2)
            # Each draw comes with its mirror image, so that sampling noise hardly moves their mean.
            noise = rng.standard_normal((len(posterior.free), count))
            weights = posterior.draws(np.hstack([noise, -noise]), explains @ large)
            weights[may_be_large] += large
            parts.append(weights)
        drawn = np.ascontiguousarray(np.hstack(parts), np.float32)
        base = near.moved(drawn.mean(axis=1, dtype=np.float64))
        return JointDraws(drawn, self._base_shifts(drawn, base.weights, rng), base.base)

    @cached_property
    def period_shares(self) -> Floats:
        """How much each period's base counts in a layout's rate over all the traffic."""
        data = self.outcomes
        scores = self.mode.base + np.average(self.likelihood.matrix.times(self.mode.weights), weights=data.traffic)
        slopes = data.by_period(data.traffic) * (data.family.mean(scores + 0.01) - data.family.mean(scores) + 1e-12)
        return np.asarray(slopes / slopes.sum())

    def _base_shifts(self, weights: Singles, mean: Floats, rng: np.random.Generator) -> Floats:
        """The shift of the bases with which each draw of the weights explains the outcomes, and its noise."""
        near, data, shares = self.laplace.near, self.outcomes, self.period_shares
        shifts = (shares @ near.base_slope) @ (mean[:, None] - weights)
        # The link bends, so a draw that spreads the rows' scores also moves their average rate.
        away = weights - near.point.weights.astype(np.float32)[:, None]
        spread = (away * (near.hessian.astype(np.float32) @ away)).sum(axis=0) / near.base_precision.sum()
        shifts -= data.family.bend(data.totals.sum() / data.impressions.sum()) * spread / 2
        variance = self.dispersion.factor * shares**2 @ (1 / near.base_precision)
        return np.asarray(shifts + rng.standard_normal(len(shifts)) * np.sqrt(variance))

    @cached_property
    def _noisy(self) -> Laplace:
        return Laplace(self.laplace.near, self.dispersion.factor)

    @cached_property
    def _found(self) -> dict[GridPoint, float]:
        return self._explore(self._noisy, self._start, _NEGLIGIBLE)

    def _explore(self, laplace: Laplace, start: GridPoint, depth: float) -> dict[GridPoint, float]:
        """The log of evidence times prior mass, for the settings that matter.

        It climbs from `start` to a peak, and then visits neighbours that are within `depth` of the peak, until the
        budget of work is spent.
        """
        found: dict[GridPoint, float] = {}
        waiting, flops, reach = set[GridPoint](), 0.0, [start]
        while True:
            for setting in reach:
                if setting not in found:
                    posterior = laplace.under(self._priors.sd(setting))
                    found[setting] = posterior.log_evidence + self._priors.log_mass(setting)
                    waiting.add(setting)
                    flops += len(posterior.free) ** 3 / 3
            if not waiting:
                return found
            top = max(sorted(waiting), key=found.__getitem__)
            spent = flops > _SEARCH_FLOPS or len(found) > _MAX_SETTINGS
            if found[top] < max(found.values()) - (0.0 if spent else depth):
                return found
            waiting.remove(top)
            reach = list(self._priors.neighbours(top))


def _likeliest(found: dict[GridPoint, float]) -> GridPoint:
    return max(found, key=found.__getitem__)
