"""Giving a variant the traffic to show whether it brings rare large orders.

Such a variant looks ordinary, or poor, until several have come, and the learned priors say that variants seldom differ
in their tails. It would be dropped before its second large order, and often before its first. So:

- The error that a variant's own large orders put on its mean is added to its prior variance. They are then not shrunk
  away, and they are also added to the spread of the draws.
- Every variant's draws are widened as if it had had one large order more. That order grows with the root of the number
  of orders, so any tail is found in the end, and the share of traffic that the search takes goes to zero.

Both fade as 1 / (the variant's orders) unless large orders keep coming.
"""

from typing import NamedTuple

import numpy as np

from stream.arrays import Codes, Floats, Ints
from stream.experiment.features import Features, Group
from stream.grouping import sums

_ORDINARY = 3.0  # a tail of up to this many mean magnitudes is not large
_UNSEEN = 0.6  # the imagined orders of all variants together, in mean magnitudes, over the root of the number of orders
_WIDENING = 1.4  # makes up for most draws being half as wide as the posterior, since such a tail is far from normal


class LargeOrders(NamedTuple):
    """An entry for each weight, of which only the variants' are used."""

    orders: Floats
    squares: Floats  # the sum of the squares of the large tails

    @classmethod
    def none(cls, size: int) -> "LargeOrders":
        return cls(np.zeros(size), np.zeros(size))

    def after(self, features: Features, codes: Codes, counts: Ints, tails: Floats, magnitude: float) -> "LargeOrders":
        first, column = features.terms[features.group_of[features.terms[:, 0]] == Group.VARIANT, :2].T
        rows, slots = np.nonzero(codes[:, column])
        weights = first[slots] + codes[rows, column[slots]] - 1
        squares = np.maximum(np.abs(tails) - _ORDINARY * magnitude, 0) ** 2
        return LargeOrders(
            self.orders + sums(weights, counts[rows], features.size),
            self.squares + sums(weights, squares[rows], features.size),
        )

    def prior_variances(self) -> Floats:
        """What to add to each weight's, in the square of the tails' unit."""
        variances: Floats = self.squares / np.maximum(self.orders, 1) ** 2
        return variances

    def extra_sds(self, features: Features, magnitude: float) -> Floats:
        """The standard deviation to add to each weight's draws, in mean magnitudes. It is bounded."""
        is_variant = features.group_of == Group.VARIANT
        unseen = _UNSEEN * np.sqrt(sums(features.term_of, self.orders).max() + 1) / is_variant.sum()
        large = np.hypot(unseen, np.sqrt(self.squares) / magnitude)
        sds: Floats = _WIDENING * is_variant * large / (self.orders + large)
        return sds

    def moved(self, places: Ints, size: int) -> "LargeOrders":
        """Over a later revision's weights."""
        return LargeOrders(sums(places, self.orders, size), sums(places, self.squares, size))
