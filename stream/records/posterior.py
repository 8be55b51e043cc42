"""What a snapshot says about the weights."""

import math

import msgspec
import numpy as np

from stream.arrays import Array, Floats, Packed, Singles
from stream.errors import FormatError
from stream.records.counts import CappedValues


class StoredValueParts(msgspec.Struct, frozen=True):
    conversions: Packed
    orders: Packed | None  # None if the same as `conversions`
    amounts: Packed
    unit: float


class ValueParts(msgspec.Struct, frozen=True, eq=False):
    """For a goal with a value: the weights from which a layout's rate and value are read. Decisions do not use them."""

    conversions: Singles  # their sum is the probit of the conversion rate
    orders: Singles  # likewise for the rate of orders, which include those that only lost money
    amounts: Singles  # their sum is an order's mean amount, in `unit`s
    unit: float
    capped: CappedValues = CappedValues()  # stored in the snapshot's summary, and not here

    def values(self, active: Array) -> Floats:
        """The expected value for each trial, for each row of `Features.active`."""
        return normal_cdf(scores(self.orders, active)) * scores(self.amounts, active) * self.unit

    def stored(self) -> StoredValueParts:
        orders = None if np.array_equal(self.orders, self.conversions) else Packed.of(self.orders)
        return StoredValueParts(Packed.of(self.conversions), orders, Packed.of(self.amounts), self.unit)

    @classmethod
    def restore(cls, stored: StoredValueParts, size: int) -> "ValueParts":
        packed = stored.conversions, stored.orders or stored.conversions, stored.amounts
        parts = conversions, orders, amounts = [part.unpack(np.float32) for part in packed]
        if not (math.isfinite(stored.unit) and all(p.shape == (size,) and np.isfinite(p).all() for p in parts)):
            raise FormatError("not a readable snapshot: its values do not fit its experiment")
        return cls(conversions, orders, amounts, stored.unit)


class StoredPosterior(msgspec.Struct, frozen=True, omit_defaults=True):
    mean: Packed
    sd: Packed
    factor: Packed  # the upper triangle, row by row
    widths: Packed
    pair_width: float
    value: StoredValueParts | None = None
    context_width: float = 1.0


class Posterior(msgspec.Struct, frozen=True, eq=False):
    """A Gaussian over the weights, in the order of `Features`, and how widely to draw from it.

    With an empty `triangle` the weights are independent. Otherwise their covariance is `factor @ factor.T`.
    A draw's spread is multiplied by one of `widths`, each as likely as the next.
    The noise that belongs to pairs is also multiplied by `pair_width`, and that of variant × context weights by
    `context_width`.

    The weights add up to the probit of the conversion rate. With `value`, their sum only ranks layouts by value.
    """

    mean: Singles
    sd: Singles
    triangle: Singles = msgspec.field(default_factory=lambda: np.zeros(0, np.float32))  # see `triangle_of`
    widths: Singles = msgspec.field(default_factory=lambda: np.ones(1, np.float32))
    pair_width: float = 1.0
    value: ValueParts | None = None
    context_width: float = 1.0

    @property
    def factor(self) -> Singles:
        """Upper triangular, or empty. It is made at each call: a worker keeps a posterior for every experiment."""
        size = len(self.mean) if self.triangle.size else 0
        factor = np.zeros((size, size), np.float32)
        factor[_upper(size)] = self.triangle
        return factor

    @property
    def rate_weights(self) -> Singles:
        """The means whose sum is the probit of the conversion rate, whatever the goal."""
        return self.mean if self.value is None else self.value.conversions

    def rates(self, active: Array) -> Floats:
        """The expected conversion rate for each row of `Features.active`."""
        if self.value is not None:
            return normal_cdf(scores(self.value.conversions, active))
        return normal_cdf(scores(self.mean, active) / np.sqrt(1 + self.variances(active)))

    def scaled(self, factor: float) -> "Posterior":
        """Of the weights times a positive factor."""
        by = np.float32(factor)
        return msgspec.structs.replace(self, mean=self.mean * by, sd=self.sd * by, triangle=self.triangle * by)

    def variances(self, active: Array) -> Floats:
        """Of the score, for each row of `Features.active`."""
        on = active >= 0
        if (factor := self.factor).size:
            spread = sum(factor[weights] * used[:, None] for weights, used in zip(active.T, on.T, strict=True))
            variances: Floats = np.square(spread).sum(axis=1, dtype=np.float64)
            return variances
        return scores(self.sd**2, active)

    def stored(self) -> StoredPosterior:
        mean, sd, triangle, widths = map(Packed.of, (self.mean, self.sd, self.triangle, self.widths))
        value = self.value.stored() if self.value else None
        return StoredPosterior(mean, sd, triangle, widths, self.pair_width, value, self.context_width)

    @classmethod
    def restore(cls, stored: StoredPosterior, size: int) -> "Posterior":
        """Raises FormatError unless it is a usable posterior over `size` weights."""
        packed = stored.mean, stored.sd, stored.factor, stored.widths
        parts = mean, sd, triangle, widths = [part.unpack(np.float32) for part in packed]
        joint = size if triangle.size else 0
        fits = mean.shape == sd.shape == (size,) and triangle.shape == (joint * (joint + 1) // 2,)
        usable = widths.ndim == 1 and widths.size and (sd >= 0).all() and all(np.isfinite(p).all() for p in parts)
        if not (fits and usable and abs(stored.pair_width) + abs(stored.context_width) < 1e6):
            raise FormatError("not a readable snapshot: its posterior does not fit its experiment")
        value = ValueParts.restore(stored.value, size) if stored.value else None
        return cls(mean, sd, triangle, widths, stored.pair_width, value, stored.context_width)


def triangle_of(factor: Array) -> Singles:
    """The upper triangle, row by row."""
    return factor[_upper(len(factor))].astype(np.float32)


def scores(weights: Singles, active: Array) -> Floats:
    """The sum of the weights that are on, for each row of `Features.active`."""
    sums: Floats = (weights[active] * (active >= 0)).sum(axis=1, dtype=np.float64)
    return sums


def normal_cdf(probits: Floats) -> Floats:
    """Not SciPy's, which a worker or a `Client` would have to import for this alone."""
    return np.array([math.erfc(-t / math.sqrt(2)) / 2 for t in probits.tolist()])


def _upper(size: int) -> Array:
    return ~np.tri(size, k=-1, dtype=np.bool_)
