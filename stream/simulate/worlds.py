"""Pages whose true conversion rates are known."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from stream.arrays import Codes, Floats, Ints
from stream.decide.search import Search, best_layouts
from stream.experiment.allowed import allowed_layouts, allowed_rows, coded_rules, forbidden
from stream.experiment.catalog import Catalog
from stream.experiment.features import Features, Group
from stream.experiment.file import Experiment, Layout

_MOST_LAYOUTS = 8_192  # a larger page is sampled, and its best is found by a long search
_MOST_CONTEXTS = 64
_RESTARTS = 512


class Effects(NamedTuple):
    """The base rate, and the standard deviation of each group of true weights, in probits."""

    base: float = 0.03
    variant: float = 0.08
    pair: float = 0.04
    context: float = 0.0
    variant_context: float = 0.0
    bias: float = 0.0


class World:
    """P(convert) = Φ(the sum of the true weights that are on). Rows of codes are `Catalog.of(experiment)`'s.

    Visitors come evenly from `contexts`: every combination of context values, or a sample if there are many.
    Raises InputError if the rules leave no layout.
    """

    def __init__(self, experiment: Experiment, features: Features, weights: Floats) -> None:
        self.experiment, self.features, self.weights = experiment, features, weights
        self.contexts = _combinations(features.catalog, False, _MOST_CONTEXTS)
        self._search = Search.of(experiment, features)
        climbed = best_layouts(
            experiment, features, np.tile(weights, (len(self.contexts), 1)), self.contexts, restarts=_RESTARTS
        )
        self.layouts = layouts = self._layouts()  # every allowed one, or a sample, with no context
        candidates = np.concatenate([layouts, climbed * ~self.contexts.any(axis=0)])
        rates = np.array([self.rates(candidates + context) for context in self.contexts])
        self.best_rates: Floats = rates.max(axis=1)  # in each of `contexts`
        self.best_rate = float(self.best_rates.mean())  # when each context gets its own best
        self.random_rate = float(rates[:, : len(layouts)].mean())
        self.best: Layout = self.layout_of(candidates[rates.mean(axis=0).argmax()])  # the one best for all contexts

    @classmethod
    def drawn(cls, experiment: Experiment, effects: Effects, seed: int) -> "World":
        """Pairs matter even if the experiment's model leaves them out, unless there are too many to hold."""
        variants = sum(map(len, experiment.slots.values()))
        features = Features(Catalog.of(experiment), experiment.model.interactions or variants <= 400)
        sd = np.array([getattr(effects, group.name.lower()) for group in Group])
        weights = np.random.default_rng([seed, 0]).normal(size=features.size) * sd[features.group_of]
        weights[0] += NormalDist().inv_cdf(effects.base)
        return cls(experiment, features, weights)

    def scores(self, codes: Codes) -> Floats:
        scores: Floats = np.append(self.weights, 0.0)[self.features.active(codes)].sum(axis=1)
        return scores

    def rates(self, codes: Codes, shift: float = 0.0) -> Floats:
        """The true rate of each row, with `shift` added to every score."""
        rates: Floats = ndtr(self.scores(codes) + shift)
        return rates

    def arrivals(self, rng: np.random.Generator, count: int) -> Ints:
        """For each of `count` visitors, a row number of `contexts` and `best_rates`."""
        return rng.integers(len(self.contexts), size=count)

    def random_layouts(self, rng: np.random.Generator, contexts: Codes) -> Codes:
        """An allowed layout in each of these contexts."""
        seeds = rng.integers(2**64, size=len(contexts), dtype=np.uint64)
        return self._search.codes(self._search.uniform(seeds, self._search.everything), contexts)

    def layout_of(self, row: Codes) -> Layout:
        columns = self.features.catalog.columns
        return {c.name: c.values[code - 1] for c, code in zip(columns, row.tolist(), strict=True) if c.is_slot}

    def layout_count(self) -> int:
        """How many layouts the rules allow: exact on a small page, and from a sample on a large one."""
        rows = _combinations(self.features.catalog, True, _MOST_LAYOUTS)
        allowed = int(np.count_nonzero(~forbidden(rows, coded_rules(self.experiment, self.features.catalog))))
        return math.prod(map(len, self.experiment.slots.values())) * allowed // len(rows)

    def _layouts(self) -> Codes:
        if math.prod(map(len, self.experiment.slots.values())) <= _MOST_LAYOUTS:
            return allowed_layouts(self.experiment, self.features.catalog)
        return self.random_layouts(np.random.default_rng(0), np.zeros_like(self.contexts[[0] * _MOST_LAYOUTS]))


def page(*variants: int, devices: int = 0, window: str = "1s") -> Experiment:
    """An experiment with this many variants in each slot."""
    slots = {f"slot{slot}": [f"v{k}" for k in range(count)] for slot, count in enumerate(variants)}
    context = {"device": [f"d{k}" for k in range(devices)]} if devices else {}
    return Experiment(name="simulated", window=window, grace="0s", slots=slots, context=context)


def _combinations(catalog: Catalog, slots: bool, most: int) -> Codes:
    """Every row that fills just the slots, or just the context; or `most` random ones if there are more."""
    choices = [range(1, len(column.values) + 1) if column.is_slot == slots else [0] for column in catalog.columns]
    if math.prod(map(len, choices)) <= most:
        return allowed_rows(choices).astype(np.uint16)
    rng = np.random.default_rng(0)
    return np.stack([rng.choice(codes, most) for codes in choices], axis=1).astype(np.uint16)
