"""Laplace's approximation under any Gaussian prior, from one expansion of the likelihood."""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtrtrs

from stream.analysis.factors import Factors
from stream.analysis.likelihood import Expansion, Point
from stream.arrays import Floats, Ints

_PROBES = 50  # random vectors, for an estimate of a trace


class ExtraEffects(NamedTuple):
    """The log likelihood of extra effects e, with the weights integrated out: score · e − e · information · e / 2."""

    score: Floats
    information: Floats

    def of(self, some: Ints) -> "ExtraEffects":
        """With the other effects at zero."""
        return ExtraEffects(self.score[..., some], self.information[..., some[:, None], some])

    def given_the_rest(self, some: Ints, sd: float) -> "ExtraEffects":
        """With the other effects integrated out, under a prior with this standard deviation."""
        rest, own = np.setdiff1d(np.arange(self.score.shape[-1]), some), self.of(some)
        others, between = self.of(rest), self.information[..., rest[:, None], some]
        slopes = np.linalg.solve(others.information + np.eye(len(rest)) / sd**2, between).swapaxes(-1, -2)
        return ExtraEffects(own.score - (slopes @ others.score[..., None])[..., 0], own.information - slopes @ between)

    def log_factor(self, sd: Floats) -> Floats:
        """For each standard deviation, the Bayes factor of effects that all have it, against none."""
        sizes, axes = np.linalg.eigh(self.information)
        return np.asarray(log_factors((self.score[..., None, :] @ axes)[..., 0, :], sizes, sd).sum(axis=-2))

    def log_factors_alone(self, sd: Floats) -> Floats:
        """The same for each effect, were it the only one."""
        return log_factors(self.score, self.information.diagonal(axis1=-2, axis2=-1), sd)


class LaplacePosterior:
    """Under one prior. Only the weights `free` can differ from zero."""

    def __init__(
        self, near: Expansion, slope: Floats, height: float, dispersion: float, sd: Floats, factors: Factors
    ) -> None:
        self._near, self._slope, self._dispersion, self._sd = near, slope, dispersion, sd
        free, self._factor = factors.under(sd)
        self.free = free
        self._half = self.whitened(slope[free])
        volume = np.log(self._factor.diagonal() * sd[free] / np.sqrt(dispersion)).sum()
        self.log_evidence = float((height + self._half @ self._half / 2) / dispersion - volume)

    def mode(self) -> Point:
        return self._near.moved(self.draws(np.zeros((len(self.free), 1)))[:, 0])

    def draws(self, noise: Floats, explained: Floats | float = 0.0) -> Floats:
        """Turns columns of standard normal noise into columns of weights. `explained` is from `extra_effects`."""
        return self.moved_by(explained - self._half[:, None] - noise * np.sqrt(self._dispersion))

    def moved_by(self, explained: Floats) -> Floats:
        """How far the weights move once extra effects explain this much. Takes and returns columns."""
        out = np.zeros((len(self._sd), explained.shape[1]))
        out[self.free] = -self._solve(explained, 1)
        return out

    def extra_effects(self, weights: Ints) -> tuple[ExtraEffects, Floats]:
        """For effects added to these weights; and the matrix that turns such effects into what they explain."""
        rows = self._near.hessian.take(weights, 0)
        shared = self.whitened(rows.take(self.free, 1).T)
        score, information = self._slope[weights] - self._half @ shared, rows.take(weights, 1) - shared.T @ shared
        return ExtraEffects(score / self._dispersion, information / self._dispersion), shared

    def weights_used(self) -> float:
        """The fit's effective number of parameters, by Hutchinson's estimate of a trace."""
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (len(self.free), _PROBES)) / self._sd[self.free, None]
        return float(len(self.free) - self._dispersion * (self.whitened(probes) ** 2).sum() / _PROBES)

    def whitened(self, columns: Floats) -> Floats:
        """Products of the results are products of the columns through the posterior's covariance, at dispersion 1."""
        return self._solve(columns, 0)

    def _solve(self, right: Floats, transposed: int) -> Floats:
        return dtrtrs(self._factor, right, lower=1, trans=transposed)[0] if right.size else right


class Laplace:
    """`dispersion` is how many times noisier the outcomes are than the likelihood takes them to be."""

    def __init__(self, near: Expansion, dispersion: float) -> None:
        self.near, self.dispersion = near, dispersion
        self._factors = Factors(near.hessian, dispersion)
        weights = near.point.weights
        pull = near.hessian @ weights
        self._slope = near.gradient + pull
        self._height = float(near.value - near.gradient @ weights - pull @ weights / 2)

    def under(self, sd: Floats) -> LaplacePosterior:
        return LaplacePosterior(self.near, self._slope, self._height, self.dispersion, sd, self._factors)


def log_factors(score: Floats, information: Floats, sd: Floats) -> Floats:
    """The Bayes factor of one Gaussian effect against none. The last axis is for each standard deviation."""
    narrowing = 1 + information.clip(0)[..., None] * sd**2
    return np.asarray((score[..., None] ** 2 * sd**2 / narrowing - np.log(narrowing)) / 2)
