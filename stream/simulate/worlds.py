"""Pages whose true conversion rates and order values are known."""

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from stream.arrays import Codes, Flags, Floats, Ints
from stream.decide.search import Search, best_layouts
from stream.experiment.allowed import allowed_layouts, allowed_rows, coded_rules, forbidden
from stream.experiment.catalog import Catalog
from stream.experiment.features import Features, Group
from stream.experiment.file import Declared, Experiment, Layout
from stream.simulate.contexts import with_true_bins
from stream.simulate.truth import Link, OrderValues, Signal

_MOST_LAYOUTS = 8_192  # a larger page is sampled, and its best is found by a long search
_MOST_CONTEXTS = 64
_RESTARTS = 512


class Effects(NamedTuple):
    """The base rate, and the standard deviation of each group of true weights, on the scale of a score."""

    base: float = 0.03
    variant: float = 0.08
    pair: float = 0.04
    context: float = 0.0
    variant_context: float = 0.0
    bias: float = 0.0

    def weights(self, features: Features, rng: np.random.Generator, intercept: float) -> Floats:
        sd = np.array([getattr(self, group.name.lower()) for group in Group])
        weights: Floats = rng.normal(size=features.size) * sd[features.group_of]
        weights[0] += intercept
        return weights


class World:
    """A score is the sum of the true weights that are on. Rows of codes are those of the features' catalog.

    A visitor takes each of `signals` in turn and then converts, and may stop at any step. The last step's chance is
    `link` of the score from `weights`. Each metric in `others` happens by itself, with a chance from its own weights.
    A visitor's reward is the order's value if there are `orders`, and otherwise 1 for a conversion.
    The best layout has the highest expected reward among those that keep the experiment's guardrails.

    Visitors come evenly from `contexts`: every combination of context values, or a sample if there are many.
    Raises InputError if the rules leave no layout.
    """

    def __init__(
        self,
        experiment: Experiment,
        features: Features,
        weights: Floats,
        *,
        link: Link = ndtr,
        signals: Mapping[str, Signal] | None = None,
        orders: OrderValues | None = None,
        others: Mapping[str, Floats] | None = None,
    ) -> None:
        self.experiment, self.features, self.weights, self.link = experiment, features, weights, link
        self.signals, self.orders, self.others = dict(signals or {}), orders, dict(others or {})
        self.contexts = _combinations(features.catalog, False, _MOST_CONTEXTS)
        self._search = Search.of(experiment, features)
        tiled = np.tile(self._search_weights().astype(np.float32), (len(self.contexts), 1))
        climbed = best_layouts(experiment, features, tiled, self.contexts, restarts=_RESTARTS)
        self.layouts = layouts = self._layouts()  # every allowed one, or a sample, with no context
        candidates = np.concatenate([layouts, climbed * ~self.contexts.any(axis=0)])
        rates = np.array([self.rates(candidates + context) for context in self.contexts])
        rewards = rates * np.array([self.order_values(candidates + context) for context in self.contexts])
        safe = self._keeps_guardrails(candidates)
        self.best_rewards: Floats = rewards[:, safe].max(axis=1)  # in each of `contexts`
        self.best_reward = float(self.best_rewards.mean())  # when each context gets its own best
        self.best_rate = float(rates[:, safe].max(axis=1).mean())
        self.random_reward = float(rewards[:, : len(layouts)].mean())
        self.random_rate = float(rates[:, : len(layouts)].mean())
        # Each of these is one layout for all contexts.
        self.best: Layout = self.layout_of(candidates[safe][rewards.mean(axis=0)[safe].argmax()])
        self.best_converting: Layout = self.layout_of(candidates[safe][rates.mean(axis=0)[safe].argmax()])

    @classmethod
    def drawn(cls, experiment: Experiment, effects: Effects, seed: int) -> "World":
        """A world with conversions alone."""
        features = true_features(experiment)
        rng = np.random.default_rng([seed, 0])
        return cls(experiment, features, effects.weights(features, rng, NormalDist().inv_cdf(effects.base)))

    def scores(self, codes: Codes, weights: Floats | None = None) -> Floats:
        """By default those of the last step."""
        weights = self.weights if weights is None else weights
        scores: Floats = np.append(weights, 0.0)[self.features.active(codes)].sum(axis=1)
        return scores

    def reach(self, codes: Codes) -> Floats:
        """Row k has the chance of taking the first k signals' steps, for each row of `codes`."""
        steps = [self.link(self.scores(codes, signal.weights)) for signal in self.signals.values()]
        return np.cumprod([np.ones(len(codes)), *steps], axis=0)

    def rates(self, codes: Codes, shift: float = 0.0) -> Floats:
        """The true conversion rate of each row, with `shift` added to the last step's score."""
        rates: Floats = self.reach(codes)[-1] * self.link(self.scores(codes) + shift)
        return rates

    def order_values(self, codes: Codes) -> Floats:
        """The mean reward for a conversion."""
        return np.ones(len(codes)) if self.orders is None else np.exp(self.scores(codes, self.orders.weights))

    def rewards(self, codes: Codes) -> Floats:
        """The mean reward for a visitor."""
        return self.rates(codes) * self.order_values(codes)

    def metric_rates(self, metric: str, codes: Codes) -> Floats:
        """The true rate of the goal's metric, a signal or another metric."""
        if metric in self.others:
            return self.link(self.scores(codes, self.others[metric]))
        if metric not in self.signals:
            return self.rates(codes)
        reached: Floats = self.reach(codes)[1 + list(self.signals).index(metric)]
        return reached - self.signals[metric].skipped * self.rates(codes)

    def in_every_context(self, layout: Layout) -> Codes:
        return self.contexts + self.features.catalog.encode(layout)

    def arrivals(self, rng: np.random.Generator, count: int) -> Ints:
        """For each of `count` visitors, a row number of `contexts` and `best_rewards`."""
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

    def _search_weights(self) -> Floats:
        """One set of weights that ranks layouts nearly as the reward does: the log reward's slope at the intercepts."""
        if not self.signals and self.orders is None:
            return self.weights
        total = np.zeros(self.features.size) if self.orders is None else self.orders.weights
        for weights in (self.weights, *(signal.weights for signal in self.signals.values())):
            below, above = np.log(self.link(weights[0] + np.array([-0.05, 0.05])))
            total = total + weights * (above - below) / 0.1
        return total

    def _keeps_guardrails(self, layouts: Codes) -> Flags:
        keeps = np.ones(len(layouts), np.bool_)
        control = self.experiment.control_layout or {}
        for metric, guardrail in self.experiment.guardrails.items():
            rates = np.mean([self.metric_rates(metric, layouts + context) for context in self.contexts], axis=0)
            ratios = rates / self.metric_rates(metric, self.in_every_context(control)).mean()
            lowest, highest = guardrail.lowest_ratio or 0.0, guardrail.highest_ratio or math.inf
            keeps &= (lowest - 1e-9 <= ratios) & (ratios <= highest + 1e-9)
        return keeps if keeps.any() else ~keeps  # a sample of a large page may hold none

    def _layouts(self) -> Codes:
        if math.prod(map(len, self.experiment.slots.values())) <= _MOST_LAYOUTS:
            return allowed_layouts(self.experiment, self.features.catalog)
        return self.random_layouts(np.random.default_rng(0), np.zeros_like(self.contexts[[0] * _MOST_LAYOUTS]))


def true_features(experiment: Experiment) -> Features:
    """Pairs matter even if the experiment's model leaves them out, unless there are too many to hold."""
    variants = sum(map(len, experiment.slots.values()))
    return Features(with_true_bins(Catalog.of(experiment)), experiment.model.interactions or variants <= 400)


def harmless_metrics(experiment: Experiment, features: Features) -> dict[str, Floats]:
    """Probit weights for each metric that is only a guardrail's, with one rate for all layouts.

    That is 1% for a metric with an upper bound, such as errors, and 10% for the others, such as sign-ups.
    """
    goal = experiment.goal
    return {
        name: np.r_[NormalDist().inv_cdf(0.01 if guardrail.at_most else 0.1), np.zeros(features.size - 1)]
        for name, guardrail in experiment.guardrails.items()
        if name != goal.metric and name not in goal.signals
    }


def page(*variants: int, devices: int = 0, window: str = "1s") -> Experiment:
    """An experiment with this many variants in each slot."""
    slots = {f"slot{slot}": [f"v{k}" for k in range(count)] for slot, count in enumerate(variants)}
    context: dict[str, Declared] = {"device": [f"d{k}" for k in range(devices)]} if devices else {}
    return Experiment(name="simulated", window=window, grace="0s", slots=slots, context=context)


def _combinations(catalog: Catalog, slots: bool, most: int) -> Codes:
    """Every row that fills just the slots, or just the context; or `most` random ones if there are more."""
    choices = [range(1, len(column.values) + 1) if column.is_slot == slots else [0] for column in catalog.columns]
    if math.prod(map(len, choices)) <= most:
        return allowed_rows(choices).astype(np.uint16)
    rng = np.random.default_rng(0)
    return np.stack([rng.choice(codes, most) for codes in choices], axis=1).astype(np.uint16)
