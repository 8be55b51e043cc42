"""All that outcomes have said about the weights, kept apart from the prior so that the prior can be learned.

Evidence is a Gaussian likelihood, exp(shift·w − w·information·w / 2). On a small page `information` is a matrix;
on a large one it is only the diagonal, and the weights are taken as independent.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stream.arrays import Floats, Ints
from stream.jit import fast_kernel
from stream.model.quadratic import Quadratic

# A fit ends when a Newton step moves scores by less than this many probits. In a stream, later fits correct the rest.
STREAM_TOLERANCE = 0.1
TABLE_TOLERANCE = 0.002
_MOST_STEPS = 30
_LONGEST_STEP = 0.7  # in probits; a quadratic is not trusted further


class Evidence(NamedTuple):
    information: Floats
    shift: Floats

    @classmethod
    def none(cls, size: int, joint: bool) -> "Evidence":
        return cls(np.zeros((size, size) if joint else size), np.zeros(size))

    @property
    def joint(self) -> bool:
        return self.information.ndim == 2

    @property
    def diagonal(self) -> Floats:
        return self.information.diagonal() if self.joint else self.information

    def square(self, step: Floats) -> float:
        """step·information·step."""
        return float(np.einsum("ij,i,j" if self.joint else "i,i,i", self.information, step, step))

    def scaled(self, share: float) -> "Evidence":
        return Evidence(self.information * share, self.shift * share)

    def moved(self, places: Ints, size: int, joint: bool, mean: Floats, prior: Floats) -> "Evidence":
        """Over a later revision's weights. If the matrix has to go, its diagonal still gives `mean` under `prior`."""
        moved = Evidence.none(size, joint)
        if self.joint == joint:
            moved.information[np.ix_(places, places) if joint else places] = self.information
            moved.shift[places] = self.shift
        else:
            moved.information[places] = self.diagonal
            moved.shift[places] = (self.diagonal + 1 / prior) * mean
        return moved


class Fit(NamedTuple):
    """Evidence and the posterior that it gives under independent priors centred on zero."""

    evidence: Evidence
    prior: Floats  # each weight's variance
    mean: Floats
    variance: Floats
    root: Floats  # lower triangular, with covariance root.T @ root; empty for independent weights

    @classmethod
    def of(cls, evidence: Evidence, prior: Floats) -> "Fit":
        if not evidence.joint:
            variance = 1 / (evidence.information + 1 / prior)
            return cls(evidence, prior, evidence.shift * variance, variance, np.zeros((0, 0)))
        root = np.zeros_like(evidence.information)
        _invert_factor(evidence.information, 1 / prior, root, np.zeros_like(root))
        mean = np.einsum("ij,i->j", root, np.einsum("ij,j->i", root, evidence.shift))
        return cls(evidence, prior, mean, np.einsum("ij,ij->j", root, root), root)

    def holds_under(self, prior: Floats) -> bool:
        """Whether this other prior would move no mean by much of its error, and few variances by much."""
        change = self.variance * (1 / prior - 1 / self.prior)
        moves = self.mean * change / (1 + change) / np.sqrt(self.variance)
        return bool(np.abs(moves).max() < 1 and np.abs(np.log1p(change)).mean() < 0.25)


def absorb(
    evidence: Evidence, quadratic: Quadratic, prior: Floats, learn_prior: Callable[[Fit], Floats], tolerance: float
) -> tuple[Fit, Quadratic, bool]:
    """Adds the quadratic's observations by Laplace's method: Newton steps from where it was taken to the new mode.

    The prior is learned along the way. Ends once a step moves scores by less than `tolerance`, or at the
    step limit. The last value returned says whether it converged.
    """
    for _ in range(_MOST_STEPS):
        fit = Fit.of(with_quadratic(evidence, quadratic, prior, tolerance), prior)
        step = fit.mean - quadratic.weights
        moved = quadratic.spread(step)
        prior = learn_prior(fit)
        if moved < tolerance and fit.holds_under(prior):
            return fit, quadratic, True
        quadratic = Quadratic(
            quadratic.observations, quadratic.weights + step * _LONGEST_STEP / max(moved, _LONGEST_STEP)
        )
    return fit, quadratic, False


def cholesky(matrix: Floats, diagonal: Floats) -> Floats:
    """The lower triangular factor of matrix + diag(diagonal). `diagonal` must be positive."""
    root, lower = np.zeros_like(matrix), np.zeros_like(matrix)
    _invert_factor(matrix, diagonal, root, lower)
    return lower + np.diag(1 / root.diagonal())


def with_quadratic(evidence: Evidence, quadratic: Quadratic, prior: Floats, tolerance: float) -> Evidence:
    """The evidence with the quadratic added. `tolerance` is the relative error allowed in solving for the mean."""
    at = quadratic.weights
    if evidence.joint:
        matrix = quadratic.matrix()
        shift = evidence.shift + quadratic.gradient + np.einsum("ij,j->i", matrix, at)
        matrix += evidence.information
        return Evidence(matrix, shift)
    # The new mean is solved for with the observations' full H. Only H's diagonal is then stored, with a shift
    # chosen so that the stored evidence gives that same mean.
    precision, diagonal = evidence.information + 1 / prior, quadratic.diagonal()
    slope = quadratic.gradient + evidence.shift - precision * at
    step = _solve(lambda v: quadratic.times(v) + precision * v, precision + diagonal, slope, tolerance)
    return Evidence(evidence.information + diagonal, (precision + diagonal) * (at + step))


def _solve(times: Callable[[Floats], Floats], diagonal: Floats, right: Floats, tolerance: float) -> Floats:
    """Conjugate gradients, for a matrix known by its products and its diagonal."""
    answer, rest = np.zeros_like(right), right.copy()
    direction = rest / diagonal
    error = (rest * direction).sum()
    goal = error * tolerance**2
    for _ in range(_MOST_STEPS):
        if error <= goal:
            break
        image = times(direction)
        length = error / (direction * image).sum()
        answer += length * direction
        rest -= length * image
        error, before = (rest**2 / diagonal).sum(), error
        direction = rest / diagonal + error / before * direction
    return answer


@fast_kernel
def _invert_factor(information: Floats, precision: Floats, root: Floats, lower: Floats) -> None:
    """Fills `lower` with the Cholesky factor of information + diag(precision), and `root` with its inverse.

    LAPACK's results vary with its number of threads, and on a busy machine those threads make it ten times slower.
    Held to one thread it is quicker only above about 200 weights (see docs/model.md).
    """
    for i in range(len(root)):
        rest = information[i, i] + precision[i]
        for j in range(i):
            value = information[i, j]
            for k in range(j):
                value -= lower[i, k] * lower[j, k]
            value *= root[j, j]
            lower[i, j] = value
            rest -= value * value
        scale = 1 / math.sqrt(max(rest, precision[i]))  # rounding must not make it smaller than the prior's
        out = root[i]
        for j in range(i):
            share, earlier = lower[i, j] * scale, root[j]
            for k in range(j + 1):
                out[k] -= share * earlier[k]
        out[i] = scale
