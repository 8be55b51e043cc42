"""The likelihood with a free base for each period, and Newton's method on it.

    score = base[period] + Σ active weights

The bases' block of the Hessian is diagonal, so they are solved out and thousands of periods cost little.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from stream.analysis.outcomes import Outcomes
from stream.arrays import Array, Floats, Ints
from stream.jit import kernel

_MAX_STEPS = 60
_CHUNK_ROWS = 8_192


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


class Likelihood:
    """Over the weights `free` of a design, numbered afresh; the others are zero."""

    def __init__(self, outcomes: Outcomes, active: Array, free: Ints) -> None:
        self.outcomes, self.size = outcomes, len(free)
        place = np.full(2**15, -1, np.int16)
        place[free] = np.arange(len(free))
        parts = [place.take(active[start : start + _CHUNK_ROWS]) for start in range(0, len(active), _CHUNK_ROWS)]
        used = np.flatnonzero(np.max([part.max(axis=0) for part in parts], axis=0) >= 0)
        self._active = np.concatenate([part.take(used, axis=1) for part in parts])

    def start(self, weights: Floats) -> Point:
        """These weights, with bases that roughly suit them."""
        data = self.outcomes
        impressions = data.by_period(data.impressions)
        average = data.by_period(data.impressions * self._cell_scores(weights)[data.cell]) / impressions
        return Point(weights, data.family.score(data.by_period(data.totals) / impressions) - average)

    def scores(self, point: Point) -> Floats:
        return point.base[self.outcomes.period] + self._cell_scores(point.weights)[self.outcomes.cell]

    def maximise(self, point: Point, precision: Floats, tolerance: float) -> Expansion:
        """Climbs the likelihood times a Gaussian prior at zero, until less than `tolerance` is left to gain."""
        fit = self._fit(point)
        for _ in range(_MAX_STEPS):
            value, slope, curvature = fit
            near = self._expand(point, value, slope, curvature)
            gradient = near.gradient - precision * point.weights
            # The ridge keeps the matrix invertible where neither the data nor the prior constrain a weight.
            step = cho_solve(factorise(near.hessian.copy(), precision + 1e-9 * (1 + near.hessian.diagonal())), gradient)
            if near.value - value + gradient @ step / 2 < tolerance:
                break
            height, start, target = value - precision @ point.weights**2 / 2, point, near.moved(point.weights + step)
            for share in 0.5 ** np.arange(30):
                point = Point(*(old + share * (new - old) for old, new in zip(start, target, strict=True)))
                fit = self._fit(point)
                if fit[0] - precision @ point.weights**2 / 2 > height:
                    break
            else:
                break  # no step gains more than the rounding error
        return near

    def overlap(self) -> Floats:
        """X'X with the periods projected out. Its rank is how many weights the rows can tell apart."""
        ones = np.ones(len(self.outcomes.cell))
        return self._expand(self.start(np.zeros(self.size)), 0.0, ones, ones).hessian

    def _cell_scores(self, weights: Floats) -> Floats:
        out = np.zeros(len(self._active))
        _add_scores(self._active, weights, out)
        return out

    def _fit(self, point: Point) -> tuple[float, Floats, Floats]:
        data = self.outcomes
        return data.family.fit(self.scores(point), data.impressions, data.totals)

    def _expand(self, point: Point, value: float, slope: Floats, curvature: Floats) -> Expansion:
        data = self.outcomes
        gradient, cross = np.zeros(self.size), np.zeros((len(data.starts), self.size))
        hessian = np.zeros((self.size, self.size))
        _add_rows(self._active, data.cell, data.period, slope, curvature, gradient, cross)
        _add_products(self._active, data.by_cell(curvature), hessian)
        hessian += hessian.T
        precision = data.by_period(curvature) + 1e-12
        base_step = data.by_period(slope) / precision
        scaled = cross / np.sqrt(precision)[:, None]
        hessian -= scaled.T @ scaled
        value += float(precision @ base_step**2) / 2
        gradient -= base_step @ cross
        return Expansion(point, value, gradient, hessian, base_step, precision, cross / precision[:, None])


def factorise(matrix: Floats, diagonal: Floats) -> tuple[Floats, bool]:
    """The lower Cholesky factor of a symmetric matrix plus a diagonal, in the matrix's own memory."""
    np.fill_diagonal(matrix, matrix.diagonal() + diagonal)
    return cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)[0], True


@kernel
def _add_scores(active: Array, weights: Floats, out: Floats) -> None:
    for cell in range(len(active)):
        for weight in active[cell]:
            if weight >= 0:
                out[cell] += weights[weight]


@kernel
def _add_rows(
    active: Array, cell: Ints, period: Ints, slope: Floats, curvature: Floats, gradient: Floats, cross: Floats
) -> None:
    for row in range(len(cell)):
        for weight in active[cell[row]]:
            if weight >= 0:
                gradient[weight] += slope[row]
                cross[period[row], weight] += curvature[row]


@kernel
def _add_products(active: Array, curvature: Floats, out: Floats) -> None:
    """One triangle of X'WX, with half of its diagonal. A term at a time, so that its rows of `out` stay in cache."""
    cells, terms = active.shape
    for start in range(0, cells, _CHUNK_ROWS):
        for term in range(terms):
            for cell in range(start, min(start + _CHUNK_ROWS, cells)):
                weight, amount = active[cell, term], curvature[cell]
                if weight >= 0:
                    line = out[weight]
                    line[weight] += amount / 2
                    for other in active[cell, term + 1 :]:
                        if other >= 0:
                            line[other] += amount
