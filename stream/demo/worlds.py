"""The truth behind the demo's visitors: its own shop, or a made-up one for any experiment."""

import math
from collections.abc import Mapping
from pathlib import Path
from statistics import NormalDist

import numpy as np

from stream.arrays import Array, Floats
from stream.experiment.features import Features, Group
from stream.experiment.file import Experiment, Layout
from stream.simulate.truth import OrderValues, Signal, log_normal
from stream.simulate.worlds import Effects, World, harmless_metrics, true_features

SHOP_FILE = Path(__file__).with_name("shop.toml")

_EFFECTS = Effects(base=0.05, variant=0.1, pair=0.05, context=0.1, variant_context=0.05)
_SMALL_EFFECTS = Effects(variant=0.01, pair=0.005)
_SIGNAL_RATE = 0.25  # of the last signal, if there are several
_SKIPPED = 0.1
_AMOUNTS = log_normal(0.5)
_ORDER_VALUE = 40.0
_LARGE_BASKET = 100
_probit = NormalDist().inv_cdf


def shop(experiment: Experiment, seed: int) -> World:
    """An order of 100 has a margin of 40. 20% off converts best but halves the margin, and 10% off earns most.

    The video sells better than any other image, but makes page errors four times as common.
    If it has the context key `basket`, a discount wins over nobody whose basket is large, so there none earns most.
    """
    features, rng = true_features(experiment), np.random.default_rng([seed, 0])

    def weights(
        intercept: float, effects: Mapping[str, Mapping[str, float]], noise: Effects = _SMALL_EFFECTS
    ) -> Floats:
        found = noise.weights(features, rng, intercept)
        for term, column in enumerate(features.catalog.columns, 1):
            found[features.term_of == term] += [effects.get(column.name, {}).get(name, 0) for name in column.values]
        return found

    def step(rate: float, effects: Mapping[str, Mapping[str, float]]) -> Floats:
        """The weights of a step towards buying."""
        found = weights(_probit(rate), effects)
        for variant, effect in effects["discount"].items():
            found[_with_large_basket(features, {"discount": variant})] -= effect
        return found

    cart = {
        "title": {"urgent": 0.2},
        "image": {"product": 0.22, "video": 0.28},
        "discount": {"10%": 0.3, "20%": 0.39},
    }
    purchase = {"button": {"blue": 0.22}, "discount": {"10%": 0.24, "20%": 0.3}}
    margin = {"discount": {"10%": math.log(30 / 40), "20%": math.log(20 / 40)}}
    errors = {"image": {"video": _probit(0.16) - _probit(0.04)}}
    return World(
        experiment,
        features,
        step(0.2, purchase),
        signals={"add_to_cart": Signal(step(0.15, cart), _SKIPPED)},
        orders=OrderValues(weights(math.log(_ORDER_VALUE), margin), _AMOUNTS),
        others={"page_error": weights(_probit(0.04), errors, Effects(variant=0, pair=0))},
    )


def made_up(experiment: Experiment, seed: int) -> World:
    """Layouts differ at each signal's step, at the goal's and in order value. No other metric differs."""
    features, rng = true_features(experiment), np.random.default_rng([seed, 0])
    names = experiment.goal.signals
    weights = _EFFECTS.weights(features, rng, _probit(_EFFECTS.base / (_SIGNAL_RATE if names else 1)))
    signals = {
        name: Signal(_EFFECTS.weights(features, rng, _probit(_SIGNAL_RATE ** (1 / len(names)))), _SKIPPED)
        for name in names
    }
    orders = (
        OrderValues(_EFFECTS.weights(features, rng, math.log(_ORDER_VALUE)), _AMOUNTS)
        if experiment.goal.value
        else None
    )
    others = harmless_metrics(experiment, features)
    return World(experiment, features, weights, signals=signals, orders=orders, others=others)


def _with_large_basket(features: Features, variant: Layout) -> Array:
    """The weight for this variant together with a large basket, or none if the page lacks either."""
    active = features.active(features.catalog.encode(variant, {"basket": _LARGE_BASKET})[None])
    on = active[active >= 0]
    return on.compress(features.group_of[on] == Group.VARIANT_CONTEXT)
