"""The likelihood with a free base for each period, and Newton's method on it.

    score = base[period] + Σ active weights

The bases' block of the Hessian is diagonal, so they are solved out and thousands of periods cost little.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from stream.analysis.cell_outcomes import CellOutcomes
from stream.analysis.design import Design
from stream.analysis.design_matrix import DesignMatrix
from stream.arrays import Floats, Ints

_MAX_HESSIANS = 60
_FAST_CONVERGENCE = 3.0  # each step leaves this many times less to gain than the one before


class Point(NamedTuple):
    weights: Floats
    base: Floats


class Expansion(NamedTuple):
    """The log likelihood near `point`, to second order in the weights, with each base at its best for them."""

    point: Point
    value: float
    gradient: Floats
    hessian: Floats  # with its sign turned, so positive semidefinite
    base_step: Floats  # from each base at `point` to its best
    base_precision: Floats
    base_slope: Floats  # how far each base falls when a weight rises

    def moved(self, weights: Floats) -> Point:
        return Point(weights, self.point.base + self.base_step - self.base_slope @ (weights - self.point.weights))

    def factor(self, precision: Floats | float) -> tuple[Floats, bool]:
        """Of the Hessian plus a prior's precision, with a ridge for weights that neither of them constrains."""
        return factorise(self.hessian.copy(), precision + 1e-9 * (1 + self.hessian.diagonal()))


class _Position(NamedTuple):
    """A point, its log likelihood, and each row's first and (negated) second derivative by its score."""

    point: Point
    value: float
    slope: Floats
    curvature: Floats

    def log_posterior(self, precision: Floats) -> float:
        return self.value - float(precision @ self.point.weights**2) / 2


class Likelihood:
    """Over the weights `free` of a design, numbered afresh; the others are zero."""

    def __init__(self, outcomes: CellOutcomes, design: Design, free: Ints) -> None:
        self.outcomes, self.size = outcomes, len(free)
        self.matrix = DesignMatrix(
            design, free, outcomes.cells.take(outcomes.cell, axis=0), outcomes.period, len(outcomes.starts)
        )

    def start(self, weights: Floats) -> Point:
        """These weights, with bases that roughly suit them."""
        data = self.outcomes
        impressions = data.by_period(data.impressions)
        average = data.by_period(data.impressions * self.matrix.times(weights)) / impressions
        return Point(weights, data.family.score(data.by_period(data.totals) / impressions) - average)

    def scores(self, point: Point) -> Floats:
        return point.base[self.outcomes.period] + self.matrix.times(point.weights)

    def maximise(
        self, start: Point | Expansion, precision: Floats, tolerance: float, *, exact: bool = True
    ) -> Expansion:
        """Climbs the likelihood times a Gaussian prior at zero, until less than `tolerance` is left to gain.

        If `exact`, the result's Hessian is that of its point; otherwise it may be an earlier step's. To start from an
        earlier result, under any prior, saves a Hessian.
        """
        here = self._at(start if isinstance(start, Point) else start.point)
        near = self._expand(here) if isinstance(start, Point) else start
        for _ in range(_MAX_HESSIANS):
            factor = near.factor(precision)
            # A Hessian costs many gradients, so it is kept for as long as the steps that it gives converge fast.
            local, last_gain = near, np.inf
            while True:
                gradient = local.gradient - precision * here.point.weights
                step = cho_solve(factor, gradient, check_finite=False)
                gain = local.value - here.value + float(gradient @ step) / 2
                if not tolerance <= gain < last_gain / _FAST_CONVERGENCE:
                    break
                higher = self._towards(local.moved(here.point.weights + step), here, precision)
                if higher is None:
                    break
                here, local, last_gain = higher, self._with_curvature_of(near, higher), gain
            if local is near or (gain < tolerance and not exact):
                return local
            near = self._expand(here)
        return near

    def expansion(self, point: Point, curvature: Floats) -> Expansion:
        """With the Hessian that this curvature of each row gives, such as the expected one."""
        return self._expand(self._at(point)._replace(curvature=curvature))

    def information(self, curvature: Floats) -> Floats:
        """X' diag(curvature) X with the periods projected out."""
        return self._projected_products(curvature)[0]

    def _at(self, point: Point) -> _Position:
        data = self.outcomes
        return _Position(point, *data.family.fit(self.scores(point), data.impressions, data.totals))

    def _towards(self, target: Point, here: _Position, precision: Floats) -> _Position | None:
        """Halves the step until it gains. None if no step gains more than the rounding error."""
        for share in 0.5 ** np.arange(30):
            there = self._at(Point(*(old + share * (new - old) for old, new in zip(here.point, target, strict=True))))
            if there.log_posterior(precision) > here.log_posterior(precision):
                return there
        return None

    def _expand(self, here: _Position) -> Expansion:
        hessian, base_precision, base_slope = self._projected_products(here.curvature)
        # Rounding errors grow with the diagonal before the bases were solved out, and must not make it indefinite.
        whole = hessian.diagonal() + base_precision @ base_slope**2
        np.fill_diagonal(hessian, hessian.diagonal() + 1e-12 * whole)
        return self._expansion(here, hessian, base_precision, base_slope)

    def _with_curvature_of(self, near: Expansion, here: _Position) -> Expansion:
        return self._expansion(here, near.hessian, near.base_precision, near.base_slope)

    def _expansion(self, here: _Position, hessian: Floats, base_precision: Floats, base_slope: Floats) -> Expansion:
        base_gradient = self.outcomes.by_period(here.slope)
        base_step = base_gradient / base_precision
        value = here.value + float(base_gradient @ base_step) / 2
        gradient = self.matrix.totals(here.slope) - base_gradient @ base_slope
        return Expansion(here.point, value, gradient, hessian, base_step, base_precision, base_slope)

    def _projected_products(self, curvature: Floats) -> tuple[Floats, Floats, Floats]:
        """An expansion's `hessian`, `base_precision` and `base_slope`."""
        hessian, cross = self.matrix.products(curvature)
        precision = self.outcomes.by_period(curvature) + 1e-12
        scaled = cross / np.sqrt(precision)[:, None]
        hessian -= scaled.T @ scaled
        return hessian, precision, cross / precision[:, None]


def factorise(matrix: Floats, diagonal: Floats) -> tuple[Floats, bool]:
    """The lower Cholesky factor of a symmetric matrix plus a diagonal, in the matrix's own memory."""
    np.fill_diagonal(matrix, matrix.diagonal() + diagonal)
    return cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)[0], True
