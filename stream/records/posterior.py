"""What a snapshot says about the weights."""

import math

import msgspec
import numpy as np

from stream.arrays import Array, Floats, Packed, Singles
from stream.errors import FormatError


class StoredPosterior(msgspec.Struct, frozen=True):
    mean: Packed
    sd: Packed
    factor: Packed  # the upper triangle, row by row
    widths: Packed
    pair_width: float


class Posterior(msgspec.Struct, frozen=True, eq=False):
    """A Gaussian over the weights, in the order of `Features`, and how widely to draw from it.

    With an empty `factor` the weights are independent. Otherwise it is upper triangular, and their covariance is
    `factor @ factor.T`. A draw's spread is multiplied by one of `widths`, each as likely as the next,
    and the noise that belongs to pairs also by `pair_width`.
    """

    mean: Singles
    sd: Singles
    factor: Singles = msgspec.field(default_factory=lambda: np.zeros((0, 0), np.float32))
    widths: Singles = msgspec.field(default_factory=lambda: np.ones(1, np.float32))
    pair_width: float = 1.0

    def rates(self, active: Array) -> Floats:
        """The expected conversion rate for each row of `Features.active`."""
        on = active >= 0
        score = (self.mean[active] * on).sum(axis=1, dtype=np.float64)
        if self.factor.size:
            spread = sum(self.factor[weights] * used[:, None] for weights, used in zip(active.T, on.T, strict=True))
            variance = np.square(spread).sum(axis=1, dtype=np.float64)
        else:
            variance = (self.sd[active] ** 2 * on).sum(axis=1, dtype=np.float64)
        return np.array([math.erfc(-t / math.sqrt(2)) / 2 for t in score / np.sqrt(1 + variance)])

    def stored(self) -> StoredPosterior:
        triangle = self.factor[_upper(len(self.factor))]
        return StoredPosterior(
            Packed.of(self.mean), Packed.of(self.sd), Packed.of(triangle), Packed.of(self.widths), self.pair_width
        )

    @classmethod
    def restore(cls, stored: StoredPosterior, size: int) -> "Posterior":
        """Raises FormatError unless it is a usable posterior over `size` weights."""
        packed = stored.mean, stored.sd, stored.factor, stored.widths
        parts = mean, sd, triangle, widths = [part.unpack(np.float32) for part in packed]
        joint = size if triangle.size else 0
        fits = mean.shape == sd.shape == (size,) and triangle.shape == (joint * (joint + 1) // 2,)
        usable = widths.ndim == 1 and widths.size and (sd >= 0).all() and all(np.isfinite(p).all() for p in parts)
        if not (fits and usable and math.isfinite(stored.pair_width)):
            raise FormatError("not a readable snapshot: its posterior does not fit its experiment")
        factor = np.zeros((joint, joint), np.float32)
        factor[_upper(joint)] = triangle
        return cls(mean, sd, factor, widths, stored.pair_width)


def _upper(size: int) -> Array:
    return ~np.tri(size, k=-1, dtype=np.bool_)
