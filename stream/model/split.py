"""Splitting each amount into a body and a tail, which add up to it exactly.

A few large orders make most of the noise in a mean. The logarithm has far less noise, and shows quickly when a layout
makes all orders larger, but it misses a layout that brings rare large ones. So the body is the best straight-line
prediction of an amount from its asinh (a logarithm that also takes zero and losses), and the tail is the rest. The two
are uncorrelated. Each has priors of its own, so the tail's noise counts only as far as layouts differ in it.
"""

import math
from typing import NamedTuple

import numpy as np

from stream.arrays import Floats, Ints

_KNEE = 0.5  # of the first orders' median; amounts well above it are taken by their logarithm
_MEMORY = 20_000  # orders
# For the body and the tail, as multiples of the mean magnitude: a first guess of the standard deviation, which counts
# as a few orders, and the least that it is taken to be, since with fixed prices it is 0.
_GUESSED_SD, _GUESS_WEIGHT = np.array([1.3, 0.85]), 4
_LEAST_SD = np.array([0.3, 0.1])


class Split(NamedTuple):
    """Amounts are measured in knees, so nothing here depends on the currency."""

    # Fixed by the first orders, since a change would look like a change of the amounts
    knee: float = 0.0  # in the currency; 0 while every amount has been 0
    usual_log: float = 0.0
    usual_amount: float = 0.0

    orders: float = 0.0
    magnitude: float = 0.0  # the mean of the amounts' magnitudes

    # Sums of products about each batch's mean, from single orders, and their degrees of freedom
    freedom: float = 0.0
    log_log: float = 0.0
    log_amount: float = 0.0
    amount_amount: float = 0.0

    @property
    def sds(self) -> Floats:
        """Of one order's body and tail."""
        if not self.magnitude:
            return np.ones(2)
        body = self._slope() * self.log_amount
        squares = np.array([body, max(self.amount_amount - body, 0)])
        guess = _GUESS_WEIGHT * (_GUESSED_SD * self.magnitude) ** 2
        sds: Floats = np.sqrt((squares + guess) / (self.freedom + _GUESS_WEIGHT)).clip(_LEAST_SD * self.magnitude)
        return sds

    def after(self, counts: Ints, values: Floats) -> "Split":
        """Having seen rows that each sum `counts` orders. A count of 0 marks more value for an earlier order."""
        own = self if self.knee else self._started(counts, values)
        amounts, kept = values / (own.knee or 1), min(1.0, _MEMORY / max(self.orders, 1))
        orders = self.orders * kept + float(counts.sum())
        single = amounts[counts == 1]  # a sum of several orders does not show how they varied
        logs, centred = (part - part.sum() / max(len(part), 1) for part in (np.arcsinh(single), single))
        return own._replace(
            orders=orders,
            magnitude=(self.magnitude * self.orders * kept + float(np.abs(amounts).sum())) / orders,
            freedom=self.freedom * kept + max(len(single) - 1, 0),
            log_log=self.log_log * kept + float((logs**2).sum()),
            log_amount=self.log_amount * kept + float((logs * centred).sum()),
            amount_amount=self.amount_amount * kept + float((centred**2).sum() + (amounts[counts == 0] ** 2).sum()),
        )

    def parts(self, counts: Ints, values: Floats) -> Floats:
        """The bodies, then the tails. A sum of several orders is all body."""
        amounts = values / (self.knee or 1)
        bodies = counts * (self.usual_amount + self._slope() * (np.arcsinh(amounts) - self.usual_log))
        bodies = np.where(counts > 1, amounts, bodies)
        return np.array([bodies, amounts - bodies])

    def _started(self, counts: Ints, values: Floats) -> "Split":
        each = values[counts > 0] / counts[counts > 0]
        if not each.any():
            return self
        knee = _KNEE * float(np.quantile(np.abs(each[each != 0]), 0.5, method="lower"))
        return Split(knee, float(np.arcsinh(each / knee).mean()), float((each / knee).mean()))

    def _slope(self) -> float:
        """Of an amount on its asinh. While all have been alike, the small terms give the exact slope there."""
        return (self.log_amount + 1e-3 * math.hypot(1, self.magnitude)) / (self.log_log + 1e-3)
