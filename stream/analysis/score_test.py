"""Rao's score test of whether more weights would improve a fit, and the Rao–Scott correction for how outcomes vary.

The statistic is the squared length of the likelihood's gradient in the tested directions, each scaled so that the
model expects a variance of 1 along it. The correction measures that variance from the residuals.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from stream.analysis.design import Design
from stream.analysis.design_matrix import DesignMatrix
from stream.analysis.families import Probit
from stream.analysis.likelihood import Likelihood, Point
from stream.analysis.tallies import Tallies
from stream.arrays import Floats, Ints
from stream.grouping import group_rows, sums

_MAX_DIRECTIONS = 16  # a larger test has its variance measured along this many random directions


class Variance(NamedTuple):
    """Of the gradient along the tested directions, over what the model expects."""

    mean: float
    unevenness: float  # its mean square over its squared mean. It divides the degrees of freedom (Satterthwaite).


class ScoreTest:
    """Tests the last `freedom` weights of a likelihood. `point` is the best fit with those at zero."""

    def __init__(self, likelihood: Likelihood, point: Point, freedom: int) -> None:
        self._likelihood, self._point, self._freedom = likelihood, point, freedom
        data, scores = likelihood.outcomes, likelihood.scores(point)
        self.means, self._gains = data.family.mean(scores), _gains(likelihood, scores)
        information = self._gains**2 * data.family.variance(data.impressions, self.means)
        self.near = near = likelihood.expansion(point, information)
        factor, _ = near.factor(0.0)
        tested = solve_triangular(factor, near.gradient, lower=True, check_finite=False)[-freedom:]
        self.statistic = float(tested @ tested)
        axes = np.zeros((likelihood.size, min(freedom, _MAX_DIRECTIONS)))
        axes[-freedom:] = np.linalg.qr(np.random.default_rng(0).standard_normal((freedom, axes.shape[1])))[0]
        self._directions = solve_triangular(factor, axes, lower=True, trans="T", check_finite=False).T.copy()

    def trial_variance(self) -> Variance:
        """If trials are independent.

        One conversion in a layout that was hardly shown, or one very large order, raises this as it raises the
        statistic, so it cannot pass for an effect by itself.
        """
        data, means = self._likelihood.outcomes, self.means
        squares = (data.squares - 2 * means * data.totals + data.impressions * means**2).clip(0)
        sizes = self._gains * np.sqrt(squares * data.impressions / data.traffic)
        along = np.empty((len(self._directions), len(sizes)), np.float32)
        for line, direction in zip(along, self._directions, strict=True):
            line[:] = sizes * self._along(direction, self._likelihood.matrix, data.period)
        covariance = (along @ along.T).astype(np.float64)
        mean = float(covariance.diagonal().mean())
        if isinstance(data.family, Probit) or mean < 1e-9:
            # A rate's variance is known. Residuals below it only mean that thin layouts have not converted yet.
            return Variance(max(mean, 1.0), 1.0)
        excess = float((covariance**2).sum()) / len(along) / mean**2 - 1
        # Random directions each mix many of the tested ones, which hides that much of their unevenness.
        return Variance(mean, 1 + excess * self._freedom / len(along))

    def design_effect(self, design: Design, free: Ints, tallies: Tallies) -> float:
        """How many times more the gradient varies because visitors return. `free` is as for the likelihood."""
        data, visits = self._likelihood.outcomes, tallies.visits
        if visits.visitor is None:
            return 1.0
        visitor, first = group_rows(visits.visitor)
        if len(first) == visits.impressions.sum():
            return 1.0
        period = (np.searchsorted(data.starts, visits.period, "right") - 1).clip(0)
        matrix = DesignMatrix(design, free, visits.codes, period, len(data.starts))
        scores = self._point.base[period] + matrix.times(self._point.weights)
        means, gains, totals = data.family.mean(scores), _gains(self._likelihood, scores), data.family.totals(visits)
        residuals = gains * (totals - visits.impressions * means)
        squares = totals**2 / visits.conversions.clip(1) - 2 * means * totals + visits.impressions * means**2
        squares *= gains**2
        together = apart = 1e-9
        for direction in self._directions:
            along = self._along(direction, matrix, period)
            together += float((sums(visitor, residuals * along) ** 2).sum())
            apart += float(squares @ along**2)
        named = min(1.0, int(visits.impressions.sum()) / tallies.sampled / data.all_traffic)
        return 1 + named * max(0.0, together / apart - 1)

    def _along(self, direction: Floats, matrix: DesignMatrix, period: Ints) -> Floats:
        """How each row's score moves when the weights move in this direction and the bases follow."""
        return np.asarray(matrix.times(direction) - (self.near.base_slope @ direction)[period])


def _gains(likelihood: Likelihood, scores: Floats) -> Floats:
    """A row's slope is this times its residual."""
    return likelihood.outcomes.family.fit(scores, np.zeros(len(scores)), np.ones(len(scores)))[1]
