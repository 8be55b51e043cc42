"""The true behaviour of simulated visitors. Each part is a function of the sum of the weights that a layout has on."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from stream.arrays import Floats

Link: TypeAlias = Callable[[Floats], Floats]  # from a score to a chance
DrawAmounts: TypeAlias = Callable[[np.random.Generator, int], Floats]  # draws that many amounts whose mean is 1


class OrderValues(NamedTuple):
    """An order is worth exp(score) on average."""

    weights: Floats
    amounts: DrawAmounts


class Signal(NamedTuple):
    """A step on the way to the goal. Its score gives the chance that a visitor who took the earlier steps takes it."""

    weights: Floats
    skipped: float = 0.0  # the share of buyers who send no event for it


def log_normal(variation: float) -> DrawAmounts:
    """Amounts whose standard deviation is `variation` times their mean."""
    sigma = float(np.sqrt(np.log1p(variation**2)))
    return lambda rng, count: rng.lognormal(-(sigma**2) / 2, sigma, count)
