"""The goal's weights under a prior that is shaped by the signals' weights.

    goal's weights = Σ slope·(signal's weights) + residual

Neither the slopes nor the residual's size is known, so the prior is a mixture. A slope is either near the one that a
plain funnel implies, or free and as likely to be negative. The residual has one of a few sizes. The goal's own
evidence weighs these hypotheses, and the result is the one Gaussian with the mixture's mean and covariance.

All of this is done with the weights' coefficients, whose priors are independent. A covariance or an information here is
a matrix on a small page, and only its diagonal on a large one.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stream.arrays import Flags, Floats
from stream.model.evidence import Coefficients, Fit
from stream.model.linear_algebra import column_squares, gram, inverse_root, upper_factor

_RESIDUALS = np.array([0.015, 0.08, 0.3, 1.0])  # its variance, as a share of the goal's own learned prior
_TOTAL, _TOTAL_LOG_SD = 0.7, 0.9  # the same share for the residual and the signals' part together
_RESIDUAL_LOG_SPREAD = 1.5

_FUNNEL_CHANCE = 0.85  # that all slopes are a funnel's
_FUNNEL_SD, _FREE_SD = 0.15, 0.7  # of a slope, as a share of its size
# Guesses at the residual's variance, as a share of that of the effects which a funnel implies.
_FUNNEL_RESIDUAL, _FREE_RESIDUAL = 0.2, 0.75

_ROUNDING = 1e-9  # the share of its prior variance that a weight keeps in any case


class CoefficientEvidence(NamedTuple):
    information: Floats
    shift: Floats

    @property
    def joint(self) -> bool:
        return self.information.ndim == 2


def by_coefficient(fit: Fit) -> tuple[CoefficientEvidence, Coefficients]:
    """On a large page the coefficients are taken as independent, with evidence that gives them the same mean."""
    information, coefficients = fit.covariance.information(), fit.coefficients
    if information.ndim == 2:
        basis = fit.evidence.information.partition.basis
        return CoefficientEvidence(information, basis.transposed_times(fit.evidence.shift)), coefficients
    precision = information + 1 / coefficients.prior
    return CoefficientEvidence(information, precision * coefficients.mean), coefficients._replace(
        variance=1 / precision
    )


class SignalFit(NamedTuple):
    fit: Coefficients  # of the signal's own weights
    slope: float  # what a plain funnel implies
    highest_slope: float  # the same, if it were the only signal and everyone who converts sent it
    shared_error: float  # the goal's `Evidence.shift` errs by this multiple of the signal's, and by more of its own


def informed_fit(
    evidence: CoefficientEvidence,
    goal: Coefficients,
    signals: Sequence[SignalFit],
    covariance_scale: float,
    foretold: Flags,
) -> Coefficients:
    """`foretold` marks the weights that signals may speak for. The others keep the goal's own prior.

    The covariance of Σ slope·(signal's weights) is found as if each signal had trials of its own, and then multiplied
    by `covariance_scale`.
    """
    # At a signal's posterior mean its log-likelihood still has the gradient mean / prior. That is chance error, and
    # a known part of it is in the goal's evidence too.
    shared = sum(signal.shared_error * signal.fit.mean / signal.fit.prior for signal in signals)
    evidence = evidence._replace(shift=evidence.shift - shared)
    effects = np.array([signal.fit.mean * foretold for signal in signals])
    uncertainty = np.zeros_like(evidence.information)
    for signal in signals:
        uncertainty += covariance_scale * signal.slope**2 * _covariance(signal.fit, foretold)
    fits = [
        _GivenSlopes(evidence, uncertainty, goal.prior * np.where(foretold, share, 1), effects) for share in _RESIDUALS
    ]

    hypotheses = list(_hypotheses(signals, _implied_share(goal, signals, effects, foretold)))
    slopes = [[fit.slopes(each.mean, each.sd) for each in hypotheses] for fit in fits]
    log_chances = np.array([[found.log_likelihood for found in row] for row in slopes])
    log_chances += np.array([each.log_chances for each in hypotheses]).T
    chances = np.exp(log_chances - log_chances.max())
    chances /= chances.sum()

    means, spreads = zip(*map(_GivenSlopes.averaged, fits, slopes, log_chances), strict=True)
    by_residual = chances.sum(axis=1)
    mean: Floats = np.einsum("i,ij->j", by_residual, np.array(means))
    covariance = np.zeros_like(uncertainty)
    for chance, fit, own_mean, spread in zip(by_residual, fits, means, spreads, strict=True):
        covariance += chance * (fit.covariance + _gram(np.vstack([own_mean - mean, spread]), evidence.joint))
    if not evidence.joint:
        return goal._replace(mean=mean, variance=covariance)
    return Coefficients(goal.prior, mean, covariance.diagonal(), upper_factor(covariance, _ROUNDING * goal.prior).T)


class _Hypothesis(NamedTuple):
    """A prior for the slopes."""

    mean: Floats
    sd: Floats
    log_chances: Floats  # of it with each of `_RESIDUALS`, before the goal's evidence


def _hypotheses(signals: Sequence[SignalFit], implied: float) -> Iterator[_Hypothesis]:
    """No slope is free, or one is, or all are."""
    slopes, count = np.array([signal.slope for signal in signals]), len(signals)
    # A signal may foretell the goal though it is other visitors who send it, so its funnel's slope may be too small.
    size = np.maximum(np.abs(slopes), np.array([signal.highest_slope for signal in signals]) / np.sqrt(count))
    yield _Hypothesis(slopes, _FUNNEL_SD * size, np.log(_FUNNEL_CHANCE) + _residual_prior(implied, _FUNNEL_RESIDUAL))
    residual = _residual_prior(implied, _FREE_RESIDUAL)
    shares = (slopes**2 + _ROUNDING) / (slopes**2 + _ROUNDING).sum()  # the signals most relied on get most
    for free, share in [(np.ones(count), 1), *zip(np.eye(count), shares, strict=True)]:
        log_chances = np.log((1 - _FUNNEL_CHANCE) * share / 2) + residual
        yield _Hypothesis(slopes * (1 - free), np.where(free, _FREE_SD, _FUNNEL_SD) * size, log_chances)


def _residual_prior(implied: float, guess: float) -> Floats:
    """The log of the chance of each of `_RESIDUALS`.

    A residual is likely if it is about `guess` times the implied effects, and if the two together are about as large
    as the goal's effects are thought to be. Only the first rule has heavy tails, so when the signals show no effects
    the second one decides, and the goal gets nearly its own prior back.
    """
    logs: Floats = -np.log1p((np.log(_RESIDUALS / (implied * guess)) / _RESIDUAL_LOG_SPREAD) ** 2)
    logs -= (np.log((_RESIDUALS + implied) / _TOTAL) / _TOTAL_LOG_SD) ** 2 / 2
    logs -= np.logaddexp.reduce(logs)
    return logs


def _implied_share(goal: Coefficients, signals: Sequence[SignalFit], effects: Floats, foretold: Flags) -> float:
    """The variance of the effects that a funnel implies, as a share of the goal's prior.

    The two constants make it a tenth before any evidence, and count as half a well-measured weight.
    """
    slopes = np.array([signal.slope for signal in signals])
    squares = (np.einsum("i,ij->j", slopes, effects) ** 2 / goal.prior).sum()
    measured = [(1 - signal.fit.variance / signal.fit.prior)[foretold].sum() for signal in signals]
    return float((squares + 0.05) / (np.average(measured, weights=slopes**2 + _ROUNDING) + 0.5))


class _Slopes(NamedTuple):
    """Their posterior under one hypothesis, and how well that predicted the goal's evidence."""

    mean: Floats
    covariance: Floats
    log_likelihood: float


class _GivenSlopes:
    """The goal's posterior under the prior N(slopes @ effects, uncertainty + diag(residual)), for any slopes."""

    def __init__(self, evidence: CoefficientEvidence, uncertainty: Floats, residual: Floats, effects: Floats) -> None:
        if evidence.joint:
            inverse = inverse_root(uncertainty, residual)
            root = inverse_root(evidence.information + gram(inverse), _ROUNDING / (uncertainty.diagonal() + residual))
            self.covariance = gram(root)
            log_narrowing = np.log(root.diagonal() * inverse.diagonal()).sum()
        else:
            self.covariance = 1 / (evidence.information + 1 / (uncertainty + residual))
            log_narrowing = np.log(self.covariance / (uncertainty + residual)).sum() / 2
        informed = _times(effects, evidence.information)
        # The mean is `_mean` + slopes @ `_left`. That is the part of the effects which the evidence leaves open.
        self._mean = _times(evidence.shift[None], self.covariance)[0]
        self._left = effects - _times(informed, self.covariance)
        self._information = np.einsum("ij,kj->ik", self._left, informed)
        self._shift = np.einsum("ij,j->i", self._left, evidence.shift)
        self._log_likelihood = log_narrowing + (evidence.shift * self._mean).sum() / 2  # with all slopes at zero

    def slopes(self, mean: Floats, sd: Floats) -> _Slopes:
        precision, shift = self._information + np.diag(sd**-2), self._shift + mean / sd**2
        covariance = np.linalg.inv(precision)
        log_narrowing = -np.linalg.slogdet(precision)[1] / 2 - np.log(sd).sum()
        gain = (shift @ covariance @ shift - ((mean / sd) ** 2).sum()) / 2
        return _Slopes(covariance @ shift, covariance, self._log_likelihood + log_narrowing + gain)

    def averaged(self, slopes: Sequence[_Slopes], log_chances: Floats) -> tuple[Floats, Floats]:
        """The weights' mean over these hypotheses, and rows whose squares are what doubt about the slopes adds."""
        chances = np.exp(log_chances - np.logaddexp.reduce(log_chances))
        mean = chances @ np.array([each.mean for each in slopes])
        spreads = np.array([each.covariance + np.outer(each.mean - mean, each.mean - mean) for each in slopes])
        factor = np.linalg.cholesky(np.einsum("i,ijk->jk", chances, spreads))
        return self._mean + np.einsum("i,ij->j", mean, self._left), np.einsum("ik,ij->kj", factor, self._left)


def _covariance(fit: Coefficients, kept: Flags) -> Floats:
    return gram(fit.root * kept) if fit.root.size else fit.variance * kept


def _times(rows: Floats, matrix: Floats) -> Floats:
    product: Floats = np.einsum("ij,jk->ik", rows, matrix) if matrix.ndim == 2 else rows * matrix
    return product


def _gram(rows: Floats, joint: bool) -> Floats:
    """rows.T @ rows, or its diagonal."""
    return gram(rows) if joint else column_squares(rows)
