"""Weights as sums of coefficients, so that independent priors for the coefficients let related weights share strength.

There is one coefficient for each weight, in the same term, and most weights are simply their coefficient. Two kinds
are not:

- The weights of a number's ranges, in order. The first coefficient is a slope over all the ranges, and each other one
  is a step between two neighbours. A smooth effect needs only the slope, and a threshold needs only one step.
- The weights of one context value with each variant of a slot. They are their coefficients less the mean, so they
  add up to zero. What the value does to all variants alike is left to its own weight. If that turns out to be nothing,
  a variant that does badly there is evidence for the others.
"""

from collections.abc import Sequence

import numpy as np

from stream.arrays import Floats, Ints
from stream.jit import fast_kernel

# If the coefficients have a variance of 1, the slope and the steps give a typical range's weight these variances.
# They add up to more than 1, because a number's effect usually rests on few of its coefficients.
_SLOPE_VARIANCE, _STEPS_VARIANCE = 1.0, 1.5


class Basis:
    """weights = T @ coefficients. It is given the sets of weights that are `ordered`, and those that are `centred`."""

    def __init__(self, ordered: Sequence[Ints] = (), centred: Sequence[Ints] = ()) -> None:
        self.is_identity = not (ordered or centred)
        self.ordered = np.concatenate([np.zeros(0, np.int64), *ordered])
        self._ordered = self.ordered, np.cumsum([0, *map(len, ordered)])
        self._centred = np.concatenate([np.zeros(0, np.int64), *centred]), np.cumsum([0, *map(len, centred)])
        self._scales = np.array([_SLOPE_VARIANCE, _STEPS_VARIANCE]) ** 0.5

    def times(self, coefficients: Floats) -> Floats:
        """T @ coefficients, for a vector or a matrix."""
        return self._applied(coefficients, transposed=False)

    def transposed_times(self, by_weight: Floats) -> Floats:
        """T.T @ by_weight, which turns a gradient by the weights into one by the coefficients."""
        return self._applied(by_weight, transposed=True)

    def information(self, of_weights: Floats) -> Floats:
        """T.T @ of_weights @ T, for a symmetric matrix or a stack of diagonal blocks."""
        return self._on_both_sides(of_weights, transposed=True)

    def covariance(self, of_coefficients: Floats) -> Floats:
        """T @ of_coefficients @ T.T, likewise."""
        return self._on_both_sides(of_coefficients, transposed=False)

    def _on_both_sides(self, symmetric: Floats, *, transposed: bool) -> Floats:
        half = self._applied(symmetric, transposed=transposed)
        return symmetric if half is symmetric else self._applied(half.mT, transposed=transposed)

    def _applied(self, values: Floats, *, transposed: bool) -> Floats:
        if self.is_identity or not values.size:
            return values
        result = np.array(values, np.float64, order="C")
        rows = result.reshape(-1, result.shape[-1] if result.ndim > 1 else 1)
        _centre(rows, *self._centred)
        (_from_ranges if transposed else _to_ranges)(rows, *self._ordered, self._scales)
        return result


@fast_kernel
def _centre(rows: Floats, members: Ints, bounds: Ints) -> None:
    """Set s has the rows `members[bounds[s]:bounds[s + 1]]`. Takes each set's mean from its rows."""
    mean = np.empty(rows.shape[1])
    for s in range(len(bounds) - 1):
        mean[:] = 0
        share = 1 / (bounds[s + 1] - bounds[s])
        for k in range(bounds[s], bounds[s + 1]):
            row = rows[members[k]]
            for j in range(len(row)):
                mean[j] += share * row[j]
        for k in range(bounds[s], bounds[s + 1]):
            row = rows[members[k]]
            for j in range(len(row)):
                row[j] -= mean[j]


@fast_kernel
def _units(ranges: int, scales: Floats) -> tuple[float, float]:
    """What a slope of 1 adds for each range, and what a step of 1 adds."""
    return scales[0] * (12 / (ranges**2 - 1)) ** 0.5, scales[1] * (6 * ranges / (ranges**2 - 1)) ** 0.5


@fast_kernel
def _to_ranges(rows: Floats, members: Ints, bounds: Ints, scales: Floats) -> None:
    """Turns each set's slope and steps into weights that add up to zero."""
    slope = np.empty(rows.shape[1])
    for s in range(len(bounds) - 1):
        own = members[bounds[s] : bounds[s + 1]]
        by_slope, by_step = _units(len(own), scales)
        first = rows[own[0]]
        for j in range(len(first)):
            slope[j], first[j] = by_slope * first[j], 0
        for k in range(1, len(own)):
            row, before = rows[own[k]], rows[own[k - 1]]
            for j in range(len(row)):
                row[j] = before[j] + slope[j] + by_step * row[j]
    _centre(rows, members, bounds)


@fast_kernel
def _from_ranges(rows: Floats, members: Ints, bounds: Ints, scales: Floats) -> None:
    """The transpose of `_to_ranges`."""
    _centre(rows, members, bounds)
    above = np.empty(rows.shape[1])
    for s in range(len(bounds) - 1):
        own = members[bounds[s] : bounds[s + 1]]
        by_slope, by_step = _units(len(own), scales)
        first = rows[own[0]]
        first[:], above[:] = 0, 0
        for k in range(len(own) - 1, 0, -1):
            row = rows[own[k]]
            for j in range(len(row)):
                above[j] += row[j]
                row[j] = by_step * above[j]
                first[j] += by_slope * above[j]
