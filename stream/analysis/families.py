"""How a score becomes a mean, and how outcomes scatter around it: one way for rates, and one for value.

Both take rows of `impressions` and `totals`, which are conversions or sums of value.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from stream.analysis.probit_likelihood import log_likelihood
from stream.arrays import Array, Floats
from stream.records.trials import Trials

REACH = 8.0
SCORES = np.linspace(-REACH, REACH, 4_097)  # a curve has the mean outcome at each of these, averaged over periods
_LOG_PER_PROBIT = 2.3  # at a rate of 3%. With this factor, the same priors suit both families.
_MAX_EXPONENT = 40.0


class Probit(NamedTuple):
    """P(convert) = Φ(score)."""

    certain: float  # conversions in the periods that the fit leaves out because everybody converted
    unit: float = 1.0

    def mean(self, scores: Floats) -> Floats:
        return np.asarray(ndtr(scores))

    def score(self, means: Floats) -> Floats:
        return np.asarray(ndtri(means))

    def bend(self, mean: float) -> float:
        """The mean's second derivative by the score, over its first."""
        return -float(ndtri(mean))

    def variance(self, impressions: Floats, means: Floats) -> Floats:
        return impressions * means * (1 - means)

    def fit(self, scores: Floats, impressions: Floats, totals: Floats) -> tuple[float, Floats, Floats]:
        """The log likelihood, and each row's first and (negated) second derivative by its score."""
        return log_likelihood(scores, impressions, totals)

    def totals(self, trials: Trials) -> Array:
        return trials.conversions

    def curve(self, bases: Floats, impressions: Floats, total: float) -> Floats:
        """The rate over `total` impressions, of which these were in periods with these bases."""
        some = SCORES[::8]  # the rate's log is nearly straight between them
        rates = (ndtr(some[:, None] + bases) @ impressions + self.certain) / total
        return np.asarray(np.exp(np.interp(SCORES, some, np.log(rates + 1e-30))))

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

    def bend(self, mean: float) -> float:
        return _LOG_PER_PROBIT * mean / float(np.hypot(1, mean))

    def variance(self, impressions: Floats, means: Floats) -> Floats:
        return impressions * np.hypot(1, means)

    def fit(self, scores: Floats, impressions: Floats, totals: Floats) -> tuple[float, Floats, Floats]:
        exponent = _exponent(scores)
        spread = impressions * np.cosh(exponent)
        slope = _LOG_PER_PROBIT * (totals - impressions * np.sinh(exponent))
        return float(totals @ exponent - spread.sum()), slope, _LOG_PER_PROBIT**2 * spread

    def totals(self, trials: Trials) -> Array:
        return trials.values / self.unit

    def curve(self, bases: Floats, impressions: Floats, total: float) -> Floats:
        """The value for each of `total` impressions, in units. Those that were not in these periods had none."""
        up, down = (np.exp(sign * _exponent(bases)) @ impressions / total / 2 for sign in (1, -1))
        growth = np.exp(_exponent(SCORES))
        return np.asarray(up * growth - down / growth)

    def ratio(self, means: Floats, others: Floats) -> Floats:
        """1 plus the gain, as a share of the other's size. So a smaller loss is above 1, as a larger profit is."""
        return 1 + (means - others) / np.maximum(np.abs(others), self.least_size)

    @property
    def least_size(self) -> float:
        """Where gains and losses cancel, a share of what is left would mean nothing, so it is a share of this."""
        return self.unit / 10


def _exponent(scores: Floats) -> Floats:
    return np.clip(_LOG_PER_PROBIT * scores, -_MAX_EXPONENT, _MAX_EXPONENT)
