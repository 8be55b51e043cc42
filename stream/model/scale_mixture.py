"""Weights whose prior is a mixture of normals centred on zero, with the standard deviations in `SCALES`.

A weight's evidence is its likelihood with its own prior taken out of the fit (the "cavity" of expectation propagation).
The weights of a term share a "state", which is one of `DENSITIES` and one of `SCALES`. The density is the chance that a
weight has an effect. An effect nearly always has the term's scale, and now and then a larger one.
"""

import math
from typing import NamedTuple

import numpy as np

from stream.arrays import Floats, Ints, Singles
from stream.jit import fast_kernel

_STEP = 1.8
SCALES: Floats = np.r_[0.001, 0.005 * _STEP ** np.arange(11)]  # in probits; the first stands for no effect
DENSITIES: Floats = np.array([1, 0.25, 0.04])
TAIL = np.array([0.03])
_LEAST_LIKELIHOOD = 1e-30
_LEAST_PRODUCT = 1e-250


class ScaleLikelihoods(NamedTuple):
    bounds: Ints  # term t has weights bounds[t] up to bounds[t + 1]
    left: Singles  # for each weight and scale, the share of that prior's variance which the weight's evidence leaves
    values: Singles  # likewise, the likelihood of that prior
    effects: Singles  # the same, for an effect in a term of that scale

    @classmethod
    def of(cls, bounds: Ints, information: Floats, shift: Floats) -> "ScaleLikelihoods":
        """For weights with the likelihoods exp(shift·w − information·w² / 2)."""
        left, exponents = _exponents(information, shift, SCALES**2)
        values = np.exp(exponents, out=exponents)
        return cls(bounds, left, values, _with_tails(values, left, TAIL[0]))

    def by_term(self) -> Floats:
        """The log-likelihood of each term in each state."""
        return _by_term(self.effects, self.bounds, DENSITIES).reshape(len(self.bounds) - 1, -1)

    def variances(self, chances: Floats) -> Floats:
        """For each weight, the variance of the one normal prior that gives the same posterior mean.

        `chances` has each term's posterior over the states.
        """
        return _variances(*self, chances.reshape(len(chances), len(DENSITIES), -1), DENSITIES, SCALES**2, TAIL[0])


_COUNT = len(SCALES)
_FALL = _STEP**-2


@fast_kernel
def _exponents(information: Floats, shift: Floats, variances: Floats) -> tuple[Singles, Singles]:
    left, exponents = np.empty((len(shift), _COUNT), np.float32), np.empty((len(shift), _COUNT), np.float32)
    for i in range(len(shift)):
        half_square, last = shift[i] ** 2 / 2, 1 / (1 + information[i] * variances[-1])
        for k in range(_COUNT):
            share = 1 / (1 + information[i] * variances[k])
            left[i, k] = share
            exponents[i, k] = max(half_square * (variances[k] - variances[-1]) * share * last, -60.0)
    return left, exponents


@fast_kernel
def _with_tails(values: Singles, left: Singles, tail: float) -> Singles:
    flat, shares = values.reshape(-1), left.reshape(-1)
    for i in range(len(flat)):
        flat[i] *= np.sqrt(shares[i])
    effects = np.empty_like(values)
    for i in range(len(values)):
        larger = values[i, -1] * 1.0
        for k in range(_COUNT - 1, 0, -1):
            effects[i, k] = (1 - tail) * values[i, k] + tail * larger
            larger = (1 - _FALL) * values[i, k] + _FALL * larger
        effects[i, 0] = values[i, 0]
    return effects


@fast_kernel
def _by_term(effects: Singles, bounds: Ints, densities: Floats) -> Floats:
    logs = np.zeros((len(bounds) - 1, len(densities), _COUNT))
    product = np.ones((len(densities), _COUNT))
    for term in range(len(logs)):
        lowest = 1.0
        for i in range(bounds[term], bounds[term + 1]):
            for d in range(len(densities)):
                density, none = densities[d], (1 - densities[d]) * effects[i, 0]
                for k in range(_COUNT):
                    product[d, k] *= density * effects[i, k] + none
            lowest *= min(effects[i, 0], effects[i, -1])
            if lowest < _LEAST_PRODUCT or i == bounds[term + 1] - 1:
                lowest = 1.0
                for d in range(len(densities)):
                    for k in range(_COUNT):
                        logs[term, d, k] += math.log(product[d, k])
                        product[d, k] = 1
    return logs


@fast_kernel
def _variances(
    bounds: Ints,
    left: Singles,
    values: Singles,
    effects: Singles,
    chances: Floats,
    densities: Floats,
    variances: Floats,
    tail: float,
) -> Floats:
    out, by_scale = np.empty(len(values)), np.empty(_COUNT)
    for term in range(len(chances)):
        for i in range(bounds[term], bounds[term + 1]):
            for k in range(_COUNT):
                by_scale[k] = 0
            idle = 0.0
            for d in range(len(densities)):
                density, none = densities[d], (1 - densities[d]) * effects[i, 0]
                for k in range(_COUNT):
                    chance = chances[term, d, k] / (density * effects[i, k] + none)
                    by_scale[k] += density * chance
                    idle += (1 - density) * chance
            below = (idle + by_scale[0]) * values[i, 0] * left[i, 0]
            above, from_smaller = below * variances[0], 0.0
            for k in range(1, _COUNT):
                chance = ((1 - tail) * by_scale[k] + (1 - _FALL) * from_smaller) * values[i, k] * left[i, k]
                from_smaller = _FALL * from_smaller + tail * by_scale[k]
                above, below = above + chance * variances[k], below + chance
            out[i] = above / below
    return out
