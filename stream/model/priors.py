"""Learning how large each group of weights tends to be (empirical Bayes)."""

import numpy as np

from stream.arrays import Floats, Ints
from stream.experiment.features import Features, Group
from stream.model.evidence import Fit

# Starting guesses, in probits. At a base rate of 3%, 0.1 is about a quarter more conversions.
_VARIANT_SD = 0.1
_PAIR_SHARE = 0.3  # of a variant's own variance, spread over all its pairs
_CONTEXT_SD = 0.2
_VARIANT_CONTEXT_SHARE = 0.2
_STRENGTH = 2.0  # the starting guess counts as this many well-measured weights
_COMMON_STRENGTH, _NESTED_STRENGTH = 0.5, 6.0  # likewise, for `NestedPriors`
_LARGEST_VARIANCE = 4.0


class Priors:
    """One learned variance for each `Group`. A weight with a positive entry in `own` keeps that variance instead."""

    variant_sd = _VARIANT_SD

    def __init__(self, features: Features, own: Floats) -> None:
        self._features, self.own = features, own
        slots = sum(column.is_slot for column in features.catalog.columns)
        keys = len(features.catalog.columns) - slots
        self._start = np.ones(len(Group))
        self._start[Group.VARIANT] = self.variant_sd**2
        self._start[Group.PAIR] = self.variant_sd**2 * _PAIR_SHARE / max(slots - 1, 1)
        self._start[Group.CONTEXT] = _CONTEXT_SD**2
        self._start[Group.VARIANT_CONTEXT] = self.variant_sd**2 * _VARIANT_CONTEXT_SHARE / max(keys, 1)

    def start(self) -> Floats:
        """Each weight's prior variance before any outcome."""
        return self._by_weight(self._start)

    def learn(self, fit: Fit) -> Floats:
        """Each weight's next prior variance: one step of MacKay's fixed point, shrunk towards the starting guess."""
        groups, shared = self._features.group_of, self.own == 0
        squares = np.bincount(groups, shared * fit.mean**2, len(Group))
        measured = np.bincount(groups, shared * (1 - fit.variance / fit.prior), len(Group))
        variances = (squares + _STRENGTH * self._start) / (measured + _STRENGTH)
        return self._by_weight(np.minimum(variances, _LARGEST_VARIANCE))

    def grown(self, features: Features, mean: Floats) -> "Priors":
        """For a later revision, over whose weights `mean` is given.

        Under its group's prior a new variant would hardly ever beat a leader that is known to be good. So it gets
        a prior of its own, whose standard deviation is twice the largest lead that a variant of its slot can have.
        """
        places = features.places_of(self._features)
        _, first, second, _ = features.terms.T
        highest = np.maximum.reduceat(np.maximum(mean, 0), features.terms[:, 0])
        lead = np.array([highest[(first == column) | (second == column)].sum() for column in first])
        own = (2 * np.maximum(lead, _VARIANT_SD))[features.term_of] ** 2 * (features.group_of == Group.VARIANT)
        own[places] = self.own
        return type(self)(features, own)

    def _by_weight(self, variances: Floats) -> Floats:
        return np.where(self.own > 0, self.own, variances[self._features.group_of])


class NestedPriors(Priors):
    """For amounts, which often differ in no slot, or in just one such as the price.

    One scale is learned for all of the layouts' weights. Each group's variance is shrunk towards that scale, and each
    slot's towards its group's, where `Priors` shrinks each group towards a fixed guess.
    """

    variant_sd = 0.055

    def learn(self, fit: Fit) -> Floats:
        groups, terms, shared = self._features.group_of, self._features.term_of, self.own == 0
        squares, measured = shared * fit.mean**2, shared * (1 - fit.variance / fit.prior)

        def shrunk(labels: Ints, guess: Floats, strength: float) -> Floats:
            scales = (np.bincount(labels, squares / guess) + strength) / (np.bincount(labels, measured) + strength)
            variances: Floats = guess * scales[labels]
            return variances

        common = shrunk((groups == Group.CONTEXT).astype(np.int64), self._start[groups], _COMMON_STRENGTH)
        by_group = shrunk(groups, common, _NESTED_STRENGTH)
        variances = np.where(groups == Group.VARIANT, shrunk(terms, by_group, _STRENGTH), by_group)
        return np.where(shared, np.minimum(variances, _LARGEST_VARIANCE), self.own)


class NarrowPriors(NestedPriors):
    """For the tail of amounts, in which layouts seldom differ."""

    variant_sd = 0.02
