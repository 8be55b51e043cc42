"""Weights whose prior is a mixture of normals centred on zero, with the standard deviations in `SCALES`.

A weight's evidence is its likelihood with its own prior taken out of the fit (the "cavity" of expectation propagation).
The weights of a term share a "state", which is one of `DENSITIES` and one of `SCALES`. The density is the chance that a
weight has an effect. An effect nearly always has the term's scale. With the chance `TAIL` it has a larger one, and each
of those is as much less likely than the one before as its variance is larger.
"""

import math
from typing import NamedTuple

import numpy as np

from stream.arrays import Floats, Ints, Singles
from stream.jit import fast_kernel

_STEP = 1.8
SCALES: Floats = np.r_[0.001, 0.005 * _STEP ** np.arange(11)]  # in probits; the first stands for no effect
DENSITIES: Floats = np.array([1, 0.25, 0.04])
TAIL = 0.03
FALL = _STEP**-2  # the chance that an effect in the tail goes on to the next scale, if there is one

_VARIANCES, _COUNT = SCALES**2, len(SCALES)
_LOWEST_EXPONENT = -60.0  # single precision can hold its exponential
_LEAST_PRODUCT = 1e-250  # and double precision can hold this times that


class ScaleLikelihoods(NamedTuple):
    bounds: Ints  # term t has weights bounds[t] up to bounds[t + 1]
    left: Singles  # for each weight and scale, the share of that prior's variance which the weight's evidence leaves
    values: Singles  # likewise, the likelihood of that prior
    effects: Singles  # the same, for an effect in a term of that scale, which may be in the tail

    @classmethod
    def of(cls, bounds: Ints, information: Floats, shift: Floats) -> "ScaleLikelihoods":
        """For weights with the likelihoods exp(shift·w − information·w² / 2)."""
        left, exponents = _exponents(information, shift)
        values = np.exp(exponents, out=exponents)
        values *= np.sqrt(left)
        return cls(bounds, left, values, _with_tails(values))

    def by_term(self) -> Floats:
        """The log-likelihood of each term in each state, up to a constant for each term."""
        return _by_term(self.effects, self.bounds).reshape(len(self.bounds) - 1, -1)

    def variances(self, chances: Floats) -> Floats:
        """For each weight, the variance of the one normal prior that gives the same posterior mean.

        `chances` has each term's posterior over the states.
        """
        return _variances(*self, chances.reshape(len(chances), len(DENSITIES), _COUNT))


@fast_kernel
def _exponents(information: Floats, shift: Floats) -> tuple[Singles, Singles]:
    """A prior of variance v has the likelihood √left · exp(shift²·v·left / 2). The widest one's exponent is made 0."""
    left, exponents = np.empty((len(shift), _COUNT), np.float32), np.empty((len(shift), _COUNT), np.float32)
    for i in range(len(shift)):
        half_square, last = shift[i] ** 2 / 2, 1 / (1 + information[i] * _VARIANCES[-1])
        for k in range(_COUNT):
            share = 1 / (1 + information[i] * _VARIANCES[k])
            left[i, k] = share
            exponents[i, k] = max(half_square * (_VARIANCES[k] - _VARIANCES[-1]) * share * last, _LOWEST_EXPONENT)
    return left, exponents


@fast_kernel
def _with_tails(values: Singles) -> Singles:
    effects = np.empty_like(values)
    for i in range(len(values)):
        larger = float(values[i, -1])  # the likelihood of an effect in the tail of scale k
        for k in range(_COUNT - 1, 0, -1):
            effects[i, k] = (1 - TAIL) * values[i, k] + TAIL * larger
            larger = (1 - FALL) * values[i, k] + FALL * larger
        effects[i, 0] = values[i, 0]
    return effects


@fast_kernel
def _by_term(effects: Singles, bounds: Ints) -> Floats:
    """Logarithms are slow, so likelihoods are multiplied for as long as their product cannot underflow."""
    logs = np.zeros((len(bounds) - 1, len(DENSITIES), _COUNT))
    product = np.ones((len(DENSITIES), _COUNT))
    for term in range(len(logs)):
        lowest = 1.0
        for i in range(bounds[term], bounds[term + 1]):
            for d in range(len(DENSITIES)):
                density, none = DENSITIES[d], (1 - DENSITIES[d]) * effects[i, 0]
                for k in range(_COUNT):
                    product[d, k] *= density * effects[i, k] + none
            lowest *= min(effects[i, 0], effects[i, -1])
            if lowest < _LEAST_PRODUCT or i == bounds[term + 1] - 1:
                lowest = 1.0
                for d in range(len(DENSITIES)):
                    for k in range(_COUNT):
                        logs[term, d, k] += math.log(product[d, k])
                        product[d, k] = 1
    return logs


@fast_kernel
def _variances(bounds: Ints, left: Singles, values: Singles, effects: Singles, chances: Floats) -> Floats:
    """If a weight has scale k with the posterior chance p, that is Σ p·left·variance / Σ p·left."""
    out, by_scale = np.empty(len(values)), np.empty(_COUNT)
    for term in range(len(chances)):
        for i in range(bounds[term], bounds[term + 1]):
            # From the other weights' evidence alone: the chance of no effect, and of one in a term of each scale.
            idle = 0.0
            for k in range(_COUNT):
                by_scale[k] = 0
            for d in range(len(DENSITIES)):
                density, none = DENSITIES[d], (1 - DENSITIES[d]) * effects[i, 0]
                for k in range(_COUNT):
                    chance = chances[term, d, k] / (density * effects[i, k] + none)
                    by_scale[k] += density * chance
                    idle += (1 - density) * chance
            below = (idle + by_scale[0]) * values[i, 0] * left[i, 0]
            above, in_tail = below * _VARIANCES[0], 0.0
            for k in range(1, _COUNT):
                # No tail goes beyond the last scale.
                chance = (1 - TAIL) * by_scale[k] + (1 - FALL) * in_tail if k < _COUNT - 1 else by_scale[k] + in_tail
                in_tail = FALL * in_tail + TAIL * by_scale[k]
                part = chance * values[i, k] * left[i, k]
                above, below = above + part * _VARIANCES[k], below + part
            out[i] = above / below
    return out
