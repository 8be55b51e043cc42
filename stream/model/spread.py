"""From a fit's covariance to the spread of the draws."""

import numpy as np

from stream.arrays import Floats
from stream.model.evidence import Coefficients, Fit
from stream.model.linear_algebra import gram, upper_factor
from stream.model.partition import Partition

_ROUNDING = 1e-9  # the share of its prior variance that a weight keeps in any case
_HARDLY_SEEN = 0.01  # information, as a share of the weight's precision


def joint_factor(coefficients: Coefficients, partition: Partition) -> Floats:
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
    for weights in partition.by_variant:
        own = information[weights]
        information[weights] = own * (1 - own / np.maximum(own.sum(axis=0), 1e-300))
    shares = (np.maximum(measured, 0) + _HARDLY_SEEN) / (information * variance + _HARDLY_SEEN)
    spread: Floats = variance * np.minimum(shares, 1)
    return spread
