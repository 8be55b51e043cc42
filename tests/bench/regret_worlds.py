"""The worlds and traffic of the regret comparison, shared with its small version in the test suite."""

import csv
import math
from collections import defaultdict
from functools import lru_cache, partial
from statistics import NormalDist

import numpy as np

from stream.experiment.catalog import Catalog
from stream.experiment.features import Features, Group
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
    "additive": (page(*GRID), Effects(0.03, 0.08, 0)),
    "tangled": (page(*GRID), Effects(0.03, 0.02, 0.12)),
    "five": (page(*[4] * 5), Effects(0.03, 0.08, 0.03)),
    "wide": (page(*[8] * 10), Effects(0.03, 0.05, 0.012)),
    "strong": (page(*GRID), Effects(0.5, UNIT, UNIT, bias=UNIT)),
}
OTHER_WORLDS = {
    "rare": (page(4, 3, 3), Effects(0.002, 0.08, 0.04)),
    "common": (page(5, 4, 3, 2), Effects(0.5, 0.04, 0.02)),
    "lopsided": (page(20, 12, 4, 2), Effects(0.1, 0.06, 0.03)),
}
_SPECIAL = {
    "slow shop": (page(*SHOP, window="24h"), WORLDS["shop"][1]),
    "own effects by device": (page(*SHOP, devices=2), Effects(0.03, 0, 0.04, context=0.1, variant_context=0.08)),
    "half-shared effects": (page(*SHOP, devices=2), Effects(0.03, 0.08, 0.04, context=0.1, variant_context=0.08)),
    "device is irrelevant": (page(*SHOP, devices=2), WORLDS["shop"][1]),
}
ENTRANTS = {
    "adaptive": Product,
    "paper": partial(Product, model=ModelSettings("paper")),
    "per slot": PerSlot,
    "no context": partial(Product, context=False),
}


@lru_cache(maxsize=8)
def world(name, seed):
    return World.drawn(*{**WORLDS, **OTHER_WORLDS, **_SPECIAL}[name], seed)


def delayed(*mean_hours):
    """Exponential delays cut off at 24 hours. The first slot's variants take the means in turn."""

    def delay(rng, codes):
        mean = np.array(mean_hours)[(codes[:, 0] - 1) % len(mean_hours)]
        return (-mean * np.log1p(rng.random(len(codes)) * np.expm1(-24 / mean)) * HOUR_MS).astype(np.int64)

    return Traffic(100_000, growth=0, delay=delay)


def heavy_tailed():
    """Half of the conversions come within 3 minutes, and a tenth take over 4 hours."""

    def delay(rng, codes):
        return np.minimum(rng.lognormal(math.log(180_000), 3.4, len(codes)), 24 * HOUR_MS).astype(np.int64)

    return Traffic(100_000, growth=0, delay=delay)


def nights_and_a_sale(visitors):
    """A daily swing of about ±30% in the rate, and from the third day to the fifth a sale that doubles it."""
    return 0.12 * math.sin(2 * math.pi * visitors / 24_000) + 0.3 * (48_000 <= visitors < 120_000)


def upworthy(path):
    """For each test in the file, a world with its observed click rates, and the impressions it had."""
    tests = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    with open(path, encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            cell = tests[row["clickability_test_id"]][row["headline"], row["eyecatcher_id"]]
            cell += int(row["clicks"]), int(row["impressions"])
    for cells in tests.values():
        headlines, images = (sorted({key[side] for key in cells}) for side in (0, 1))
        experiment = page(len(headlines), len(images))
        features = Features(Catalog.of(experiment), True)
        clicks, shown = np.array([cells[headline, image] for headline in headlines for image in images]).T
        weights = np.zeros(features.size)
        weights[features.group_of == Group.PAIR] = list(map(NormalDist().inv_cdf, (clicks + 0.5) / (shown + 1)))
        yield World(experiment, features, weights), int(shown.sum())
