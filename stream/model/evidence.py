"""All that outcomes have said about the weights, kept apart from the prior so that the prior can be learned.

Evidence is a Gaussian likelihood, exp(shift·w − w·information·w / 2). Priors are independent for the coefficients of
which the weights are made (see `basis`), so a fit solves for those.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stream.arrays import Floats, Ints
from stream.model.covariance import Covariance
from stream.model.information import Information
from stream.model.partition import WeightBlocks
from stream.model.quadratic import Quadratic

# A fit ends when a Newton step moves scores by less than this many probits. In a stream, later fits correct the rest.
STREAM_TOLERANCE = 0.1
TABLE_TOLERANCE = 0.002
_MOST_STEPS = 30
_LONGEST_STEP = 0.7  # in probits; a quadratic is not trusted further


class Evidence(NamedTuple):
    information: Information
    shift: Floats

    @classmethod
    def none(cls, partition: WeightBlocks) -> "Evidence":
        return cls(Information.none(partition), np.zeros(len(partition.labels)))

    @property
    def diagonal(self) -> Floats:
        return self.information.diagonal()

    def square(self, step: Floats) -> float:
        """step·information·step."""
        return float((step * self.information.times(step)).sum())

    def gradient(self, weights: Floats) -> Floats:
        """Of the log-likelihood."""
        return self.shift - self.information.times(weights)

    def scaled(self, share: float) -> "Evidence":
        return Evidence(self.information.scaled(share), self.shift * share)

    def rounded(self, weights: Floats) -> "Evidence":
        """To the precision that is stored, with the same gradient at these weights."""
        if (information := self.information.rounded()) is self.information:
            return self
        return Evidence(information, self.gradient(weights) + information.times(weights))

    def moved(self, places: Ints, partition: WeightBlocks, weights: Floats) -> "Evidence":
        """Under another partition, in which its weights lie at `places`. The gradient at `weights` stays the same."""
        information, (at, gradient) = self.information.moved(places, partition), np.zeros((2, len(partition.labels)))
        at[places], gradient[places] = weights, self.gradient(weights)
        return Evidence(information, gradient + information.times(at))


class Coefficients(NamedTuple):
    """Their posterior, under independent priors centred on zero."""

    prior: Floats  # each one's variance
    mean: Floats
    variance: Floats
    root: Floats  # lower triangular, with covariance root.T @ root; empty unless the partition is joint

    def holds_under(self, prior: Floats) -> bool:
        """Whether under this other prior no mean would move by its error, nor a typical variance by a quarter."""
        change = self.variance * (1 / prior - 1 / self.prior)
        moves = self.mean * change / (1 + change) / np.sqrt(self.variance)
        return bool(np.abs(moves).max() < 1 and np.abs(np.log1p(change)).mean() < 0.25)


class Fit(NamedTuple):
    """Evidence and the posterior that it gives."""

    evidence: Evidence
    coefficients: Coefficients
    covariance: Covariance
    mean: Floats  # of the weights

    @classmethod
    def of(cls, evidence: Evidence, prior: Floats) -> "Fit":
        covariance, basis = Covariance(evidence.information, prior), evidence.information.partition.basis
        return cls.at(evidence, covariance, covariance.times(basis.transposed_times(evidence.shift)))

    @classmethod
    def at(cls, evidence: Evidence, covariance: Covariance, mean: Floats) -> "Fit":
        """Given the coefficients' covariance and mean."""
        partition = evidence.information.partition
        root = covariance.roots[0] if partition.is_joint else np.zeros((0, 0))
        coefficients = Coefficients(covariance.prior, mean, covariance.variance, root)
        return cls(evidence, coefficients, covariance, partition.basis.times(mean))

    def with_coefficients(self, coefficients: Coefficients) -> "Fit":
        """With a posterior that rests on more than its evidence. Its `covariance` stays that of the evidence alone."""
        mean = self.evidence.information.partition.basis.times(coefficients.mean)
        return self._replace(coefficients=coefficients, mean=mean)


def absorb(
    evidence: Evidence,
    quadratic: Quadratic,
    start: Floats,
    prior: Floats,
    learn_prior: Callable[[Coefficients], Floats],
    tolerance: float,
) -> tuple[Fit, Quadratic, Floats, bool]:
    """Adds the quadratic's observations by Laplace's method: Newton steps from where it was taken to the new mode.

    `start` has the coefficients at that point. The prior is learned along the way. Ends once a step moves scores by
    less than `tolerance`, or at the step limit. Also returns the next prior, and whether it converged.
    """
    for _ in range(_MOST_STEPS):
        fit = with_quadratic(evidence, quadratic, start, prior, tolerance)
        step = fit.mean - quadratic.weights
        moved = quadratic.spread(step)
        prior = learn_prior(fit.coefficients)
        if moved < tolerance and fit.coefficients.holds_under(prior):
            return fit, quadratic, prior, True
        share = _LONGEST_STEP / max(moved, _LONGEST_STEP)
        start = start + share * (fit.coefficients.mean - start)
        quadratic = Quadratic(quadratic.observations, quadratic.weights + share * step)
    return fit, quadratic, prior, False


def with_quadratic(evidence: Evidence, quadratic: Quadratic, start: Floats, prior: Floats, tolerance: float) -> Fit:
    """The fit with the quadratic added. The coefficients are solved for from `start`, to this relative error."""
    old, at = evidence.information, quadratic.weights
    information, basis = old.plus(quadratic), old.partition.basis
    if old.partition.is_joint:
        return Fit.of(Evidence(information, evidence.gradient(at) + quadratic.gradient + information.times(at)), prior)

    # The new mean is solved for with all of the observations' H. What is stored of H only guides the solver, and gets
    # a shift with which it gives that same mean.
    def gradient(weights: Floats) -> Floats:
        return evidence.gradient(weights) + quadratic.gradient - quadratic.times(weights - at)

    def precision_times(coefficients: Floats) -> Floats:
        weights = basis.times(coefficients)
        return basis.transposed_times(old.times(weights) + quadratic.times(weights)) + coefficients / prior

    covariance = Covariance(information, prior)
    slope = basis.transposed_times(gradient(basis.times(start))) - start / prior
    step, unsolved = _solve(precision_times, covariance.times, slope, tolerance)
    weights = basis.times(start + step)
    unsolved[basis.ordered] = 0  # it is by coefficient, which for these is not by weight
    shift = gradient(weights) - unsolved + information.times(weights)
    return Fit.at(Evidence(information, shift), covariance, start + step)


def _solve(
    times: Callable[[Floats], Floats], rough_inverse: Callable[[Floats], Floats], right: Floats, tolerance: float
) -> tuple[Floats, Floats]:
    """Preconditioned conjugate gradients. Returns the answer, and what it leaves of `right`."""
    answer, rest = np.zeros_like(right), right.copy()
    direction = rough_inverse(rest)
    error = (rest * direction).sum()
    goal = error * tolerance**2
    for _ in range(_MOST_STEPS):
        if error <= max(goal, 0):
            break
        image = times(direction)
        length = error / (direction * image).sum()
        answer += length * direction
        rest -= length * image
        towards = rough_inverse(rest)
        error, before = (rest * towards).sum(), error
        direction = towards + error / before * direction
    return answer, rest
