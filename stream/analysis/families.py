"""How a score becomes a mean, and how outcomes scatter around it: one way for rates, and one for value.

Both take rows of `impressions` and `totals`, which are conversions or sums of value.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.special import ndtr, ndtri

from stream.arrays import Array, Floats
from stream.model.probit import log_likelihood

_REACH, _POINTS = 8.0, 641  # the grid of scores on which the rate, averaged over periods, is tabulated
_LOG_PER_PROBIT = 2.3  # at a rate of 3%. With this factor, the same priors suit both families.
_MAX_EXPONENT = 40.0

Curve: TypeAlias = Callable[[Array, Floats], Floats]  # from draws of a sum of weights and of the bases' shift


class Probit(NamedTuple):
    """P(convert) = Φ(score)."""

    certain: float  # conversions in the periods that the fit leaves out because everybody converted

    def mean(self, scores: Floats) -> Floats:
        return np.asarray(ndtr(scores))

    def score(self, means: Floats) -> Floats:
        return np.asarray(ndtri(means))

    def variance(self, impressions: Floats, means: Floats) -> Floats:
        return impressions * means * (1 - means)

    def fit(self, scores: Floats, impressions: Floats, totals: Floats) -> tuple[float, Floats, Floats]:
        """The log likelihood, and each row's first and (negated) second derivative by its score."""
        return log_likelihood(scores, impressions, totals)

    def curve(self, bases: Floats, impressions: Floats, total: float) -> Curve:
        """The rate over `total` impressions, of which these were in periods with these bases."""
        grid = np.linspace(-_REACH, _REACH, _POINTS)
        rates = (ndtr(grid[:, None] + bases) @ impressions + self.certain) / total
        log_curve = np.log(rates + 1e-30).astype(np.float32)
        log_slope = np.diff(log_curve, append=log_curve[-1])

        def at(scores: Array, shift: Floats) -> Floats:
            place = (scores + (shift + _REACH).astype(scores.dtype)) * ((_POINTS - 1) / (2 * _REACH))
            place = place.clip(0, _POINTS - 1)
            below = np.floor(place)
            index = below.astype(np.intp)
            return np.asarray(np.exp(log_curve[index] + log_slope[index] * (place - below)))

        return at

    def ratio(self, means: Floats, others: Floats) -> Floats:
        return means / others


class Sinh(NamedTuple):
    """Value for each trial = unit × sinh(score), with a variance in proportion to cosh(score).

    Far from zero on either side, this is a quasi-Poisson model with a log link: effects multiply, as a sale or a
    better rate does. Within about a `unit` of zero they add, so a mean may change its sign. A quasi-likelihood uses
    only sums of value, so it is right about the mean whatever the amounts' shape. Totals are counted in units.
    """

    unit: float

    def mean(self, scores: Floats) -> Floats:
        return np.sinh(_exponent(scores))

    def score(self, means: Floats) -> Floats:
        return np.arcsinh(means) / _LOG_PER_PROBIT

    def variance(self, impressions: Floats, means: Floats) -> Floats:
        return impressions * np.hypot(1, means)

    def fit(self, scores: Floats, impressions: Floats, totals: Floats) -> tuple[float, Floats, Floats]:
        exponent = _exponent(scores)
        spread = impressions * np.cosh(exponent)
        slope = _LOG_PER_PROBIT * (totals - impressions * np.sinh(exponent))
        return float(totals @ exponent - spread.sum()), slope, _LOG_PER_PROBIT**2 * spread

    def curve(self, bases: Floats, impressions: Floats, total: float) -> Curve:
        """The value for each of `total` impressions. Those that were not in these periods had none."""
        up, down = (self.unit / 2 * np.exp(sign * _exponent(bases)) @ impressions / total for sign in (1, -1))

        def at(scores: Array, shift: Floats) -> Floats:
            growth = np.exp(_exponent(scores + shift))
            return np.asarray(up * growth - down / growth)

        return at

    def ratio(self, means: Floats, others: Floats) -> Floats:
        """1 plus the gain, as a share of the other's size. So a smaller loss is above 1, as a larger profit is."""
        return 1 + (means - others) / np.maximum(np.abs(others), self.least_size)

    @property
    def least_size(self) -> float:
        """Where gains and losses cancel, a share of what is left would mean nothing, so it is a share of this."""
        return self.unit / 10


def _exponent(scores: Floats) -> Floats:
    return np.clip(_LOG_PER_PROBIT * scores, -_MAX_EXPONENT, _MAX_EXPONENT)
