"""95% intervals: for one look, and for however many one takes."""

import math

import numpy as np
from scipy.special import ndtri

from stream.analysis.result import Estimate
from stream.arrays import Floats

_ALPHA = 0.05
_QUANTILES = [_ALPHA / 2, 0.5, 1 - _ALPHA / 2]
_ONE_LOOK = float(ndtri(1 - _ALPHA / 2))  # standard deviations
_TYPICAL_LOG_LIFT = 0.15  # decides only where an interval is tightest: near 400 conversions on the smaller side


def estimate(draws: Floats) -> Estimate:
    low, middle, high = np.quantile(draws, _QUANTILES).tolist()
    return Estimate(middle, low, high)


def at_every_look(lifts: Floats) -> Estimate:
    low, middle, high = every_look_bounds(lifts).tolist()
    return Estimate(middle, low, high)


def gain_at_every_look(gains: Floats, lifts: Floats) -> Estimate:
    """The same comparison as amounts, widened as much as its lift."""
    one, factor = estimate(gains), float(_widening(np.asarray(lifts.std())))
    return Estimate(one.value, one.value + factor * (one.low - one.value), one.value + factor * (one.high - one.value))


def every_look_bounds(lifts: Floats) -> Floats:
    """The low end, the median and the high end, for draws along the last axis.

    The interval holds the lifts whose posterior density is over 5% of their prior density. At the true lift, the
    inverse of that ratio is a martingale, so it leaves the interval at some look in at most 5% of experiments. For a
    bell-shaped posterior that makes it about one and a half times as wide as the interval for one look.
    """
    bounds = np.quantile(lifts, _QUANTILES, axis=-1)
    positive = lifts.min(axis=-1) > -1  # on the log scale, no widening can lose more than everything
    bounds = np.where(positive, np.log1p(np.where(positive, bounds, 0)), bounds)
    bounds = bounds[1] + (bounds - bounds[1]) * _widening((bounds[2] - bounds[0]) / (2 * _ONE_LOOK))
    return np.asarray(np.where(positive, np.expm1(bounds.clip(None, 20)), bounds))


def radius(variance: float) -> float:
    """Robbins' normal-mixture confidence sequence, around an unshrunk estimate with this variance."""
    information = _TYPICAL_LOG_LIFT**2 / variance
    return math.sqrt(variance * (1 + 1 / information) * math.log((1 + information) / _ALPHA**2))


def _widening(sd: Floats) -> Floats:
    narrowing = 1 + (_TYPICAL_LOG_LIFT / sd.clip(1e-4)) ** 2  # from the prior's variance to the posterior's
    return np.asarray(np.sqrt(1 + np.log(narrowing / _ALPHA**2)) / _ONE_LOOK)
