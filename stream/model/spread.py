"""From a fit's covariance to the spread of the draws."""

import numpy as np

from stream.arrays import Floats
from stream.model.evidence import Coefficients, Fit
from stream.model.linear_algebra import gram, upper_factor
from stream.model.partition import WeightBlocks

_ROUNDING = 1e-9  # the share of its prior variance that a weight keeps in any case
_HARDLY_SEEN = 0.01  # information, as a share of the weight's precision
_NARROWEST = 0.2  # of the variant × context noise
# How far it is narrowed towards that (second lists): by the sd of the score from all keys but the strongest, and by
# log10 of the information per weight.
_NARROWING_BY_PROBITS = ([0.15, 0.4], [0.0, 1.0])
_NARROWING_BY_DECADE = ([0.7, 1.3], [1.0, 0.0])


def context_width(fit: Fit, usage: Floats, decade: float) -> float:
    """How much of the variant × context noise a draw needs. `usage` says how often each weight was on.

    Where several keys move a variant's score by much, the visitors with one value of a key are shown different variants
    because of their other keys. That explores at no cost, and while there are few trials for each weight, noise adds
    mostly mistakes. Later the noise comes back, or a variant that started badly might never be tried again.
    """
    if not (early := np.interp(decade, *_NARROWING_BY_DECADE)):
        return 1.0
    by_key: dict[int, float] = {}
    for weights, key, *_ in fit.evidence.information.partition.by_variant:
        seen, effects = usage[weights].sum(axis=0), fit.mean[weights]
        shares = seen / max(seen.sum(), 1e-300)
        variances = (effects**2 * shares).sum(axis=1) - (effects * shares).sum(axis=1) ** 2
        by_key[key] = by_key.get(key, 0.0) + max(float(variances.mean()), 0.0)
    varied = np.interp(sum(sorted(by_key.values())[:-1]) ** 0.5, *_NARROWING_BY_PROBITS)
    return float(1 - (1 - _NARROWEST) * early * varied)


def joint_factor(coefficients: Coefficients, partition: WeightBlocks) -> Floats:
    """Upper triangular, with the weights' covariance as factor @ factor.T."""
    if partition.basis.is_identity:
        return coefficients.root.T
    return upper_factor(partition.basis.covariance(gram(coefficients.root)), _ROUNDING * coefficients.prior)


def independent_variances(fit: Fit) -> Floats:
    """A variance for each weight, such that independent draws spread the layouts' scores as joint draws would.

    Weights that are on together are much less certain one by one than their sum is, so their own variances would add
    up to far too much. Instead each gets its share of the sum's variance: its covariance with the score, on average
    over the trials that had it on. With C the covariance and H the information, that is (C @ H)[i, i] / H[i, i].
    """
    partition = fit.evidence.information.partition
    if partition.is_independent:
        return fit.covariance.variance
    variance, measured = fit.covariance.of_weights()
    information = fit.evidence.diagonal
    # In one context value, variants are told apart only as far as the others were shown there too.
    for weights, *_ in partition.by_variant:
        own = information[weights]
        information[weights] = own * (1 - own / np.maximum(own.sum(axis=0), 1e-300))
    shares = (np.maximum(measured, 0) + _HARDLY_SEEN) / (information * variance + _HARDLY_SEEN)
    spread: Floats = variance * np.minimum(shares, 1)
    return spread
