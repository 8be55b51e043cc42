"""The worlds and traffic of the regret comparison, shared with its small version in the test suite."""

import math
from functools import lru_cache, partial

import numpy as np

from stream.experiment.file import ModelSettings
from stream.simulate.players import PerSlot, Product
from stream.simulate.run import Traffic
from stream.simulate.worlds import Effects, World, page

HOUR_MS = 3_600_000
SHOP, GRID = (2, 3, 2, 2, 2), (8, 8, 8)
UNIT = 7**-0.5
WORLDS = {
    "shop": (page(*SHOP), Effects(0.03, 0.08, 0.04)),
    "grid": (page(*GRID), Effects(0.03, 0.08, 0.04)),
    "tangled": (page(*GRID), Effects(0.03, 0.02, 0.12)),
    "five": (page(*[4] * 5), Effects(0.03, 0.08, 0.03)),
    "wide": (page(*[8] * 10), Effects(0.03, 0.05, 0.012)),
    "strong": (page(*GRID), Effects(0.5, UNIT, UNIT, bias=UNIT)),
}
_SPECIAL = {
    "slow shop": (page(*SHOP, window="24h"), WORLDS["shop"][1]),
    "own effects by device": (page(*SHOP, devices=2), Effects(0.03, 0, 0.04, context=0.1, variant_context=0.08)),
    "half-shared effects": (page(*SHOP, devices=2), Effects(0.03, 0.08, 0.04, context=0.1, variant_context=0.08)),
}
ENTRANTS = {
    "adaptive": Product,
    "paper": partial(Product, model=ModelSettings("paper")),
    "per slot": PerSlot,
    "no context": partial(Product, context=False),
}


@lru_cache(maxsize=8)
def world(name, seed):
    return World.drawn(*{**WORLDS, **_SPECIAL}[name], seed)


def delayed(*mean_hours):
    """Exponential delays cut off at 24 hours. The first slot's variants take the means in turn."""

    def delay(rng, codes):
        mean = np.array(mean_hours)[(codes[:, 0] - 1) % len(mean_hours)]
        return (-mean * np.log1p(rng.random(len(codes)) * np.expm1(-24 / mean)) * HOUR_MS).astype(np.int64)

    return Traffic(100_000, growth=0, delay=delay)


def nights_and_a_sale(visitors):
    """A daily swing of about ±30% in the rate, and from the third day to the fifth a sale that doubles it."""
    return 0.12 * math.sin(2 * math.pi * visitors / 24_000) + 0.3 * (48_000 <= visitors < 120_000)
