"""Worlds with order values or a signal. Effects are (variant sd, pair sd), on the logit scale and on log value.

    play(Product, value_world("discount", seed), SHORT, seed).regret()
    play(GOAL_ALONE, signal_world("early", seed, skipped=0.3), SOONER, seed).regret()

Tune on seeds below 10,000 only.
"""

import csv
import math
from functools import partial

import msgspec
import numpy as np
from scipy.special import expit, logit

from stream.experiment.goal import Goal
from stream.simulate.players import Product
from stream.simulate.run import Traffic
from stream.simulate.truth import OrderValues, Signal, log_normal
from stream.simulate.worlds import Effects, World, page, true_features
from tests.bench.regret_worlds import HOUR_MS, SHOP, delayed

GOAL, SIGNAL = "purchase", "add_to_cart"
USUAL, NONE = (0.18, 0.09), (0, 0)
VALUE_WORLDS = {"same": NONE, "discount": (0.05, 0.02), "both": (0.15, 0.06)}  # effects on log value
SIGNAL_WORLDS = {  # effects on the first step and on the second, and the second's slope on the first's effects
    "early": (USUAL, NONE, 0),
    "mostly": (USUAL, (0.06, 0.03), 0),
    "even": ((0.13, 0.065), (0.13, 0.065), 0),
    "late": (NONE, USUAL, 0),
    "bait": (USUAL, (0.1, 0.05), -1.3),
}
LOG_NORMAL = log_normal(math.sqrt(math.e - 1))  # σ = 1

GOAL_ALONE = partial(Product, goal=Goal(GOAL))  # the rate, with no value and no signal
SIGNAL_ALONE = partial(Product, goal=Goal(SIGNAL))

SHORT = Traffic(100_000, growth=0)
LONG = Traffic(1_000_000, stops=(100_000,))
# For worlds with window="24h": purchases take 4 hours on average, and signals 3 minutes.
SOONER = delayed(4)._replace(signal_delay=lambda rng, codes: rng.exponential(HOUR_MS / 20, len(codes)).astype(np.int64))


def value_world(name, seed, amounts=LOG_NORMAL, variants=SHOP, base=0.03, mean_value=50.0, window="1s"):
    """For one seed, the three worlds share their drawn effects on the rate."""
    experiment = msgspec.structs.replace(page(*variants, window=window), goal=Goal(GOAL, value=True))
    features, rng = true_features(experiment), np.random.default_rng([seed, 0])
    rate = _weights(features, rng, USUAL, logit(base))
    value = _weights(features, rng, VALUE_WORLDS[name], math.log(mean_value))
    if name == "discount":
        discounts = features.term_of == 2  # the second slot's variants
        rate[discounts] += np.resize([0, 0.08, 0.15], variants[1])
        value[discounts] += np.resize(np.log([1, 0.85, 0.7]), variants[1])
    return World(experiment, features, rate, link=expit, orders=OrderValues(value, amounts))


def signal_world(name, seed, skipped=0.0, variants=SHOP, rates=(0.15, 0.067), window="1s"):
    """`rates` are the signal's, and the goal's among those who send it. A share `skipped` of buyers send none."""
    experiment = msgspec.structs.replace(page(*variants, window=window), goal=Goal(GOAL, signals=(SIGNAL,)))
    features, rng = true_features(experiment), np.random.default_rng([seed, 0])
    first_effects, second_effects, slope = SIGNAL_WORLDS[name]
    first = _weights(features, rng, first_effects, logit(rates[0]))
    second = _weights(features, rng, second_effects, logit(rates[1]))
    second[1:] += slope * first[1:]
    return World(experiment, features, second, link=expit, signals={SIGNAL: Signal(first, skipped)})


def hillstrom(path):
    """Amounts drawn from what the buyers spent in Kevin Hillstrom's e-mail test (MineThatData)."""
    with open(path, encoding="utf-8", newline="") as file:
        spent = np.array([float(row["spend"]) for row in csv.DictReader(file)])
    amounts = spent[spent > 0] / spent[spent > 0].mean()
    return lambda rng, count: rng.choice(amounts, count)


def _weights(features, rng, effects, intercept):
    return Effects(variant=effects[0], pair=effects[1]).weights(features, rng, intercept)
