"""On a page with thousands of context weights, the model forgets after a change and not otherwise."""

import numpy as np
from msgspec.structs import replace

from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.features import Features
from stream.experiment.readings import number_readings
from stream.model.adaptive import Adaptive
from stream.model.amount_model import AmountModel
from stream.records.trials import Trials
from stream.simulate.worlds import page

PAGE = replace(page(3, 4, 2), context={f"key{key}": "number" for key in range(6)})
BINS = [Column.with_bins(key, "number", number_readings(range(40)).tolist()) for key in PAGE.context]
FEATURES = Features(Catalog.of(PAGE).with_bins(BINS), True)


def visitors(rng, count, rate):
    codes = rng.integers(1, np.add(FEATURES.catalog.sizes, 1), (count, 9)).astype(np.uint16)
    return Trials.counted(np.arange(count), codes, np.ones(count, np.int64), 1 * (rng.random(count) < rate(codes)))


def test_keys_that_do_not_matter_are_not_taken_for_a_change():
    model = Adaptive(FEATURES)
    model.learn(visitors(np.random.default_rng(0), 30_000, lambda codes: 0.1))
    assert model.kept == 1


def test_an_effect_of_one_key_that_vanishes_is_noticed():
    model, rng = Adaptive(FEATURES), np.random.default_rng(0)
    model.learn(visitors(rng, 15_000, lambda codes: 0.1 + 0.15 * ((codes[:, 0] == 1) == (codes[:, 3] > 20))))
    assert model.kept == 1
    model.learn(visitors(rng, 10_000, lambda codes: 0.175))
    assert model.kept < 0.1


def test_a_large_order_in_a_rare_context_is_not_told_of_as_a_change():
    model, rng = AmountModel(FEATURES), np.random.default_rng(2)
    model.learn(replace(visitors(rng, 4_000, lambda codes: 1), value=rng.lognormal(4, 1.3, 4_000)))
    assert model.kept == 1
