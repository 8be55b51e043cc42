"""The learner's guardrails, where the bandit serves by a number or a text."""

import numpy as np
import pytest
from msgspec.structs import replace

from stream import Learner
from stream.events.arrays import Conversions, Impressions, metric_hashes
from stream.experiment.goal import Guardrail
from tests.support.many_keys import KEYS, Case, Site
from tests.support.tables import START_MS

LIKED = {
    "number": lambda keys: keys["number0"] >= 87.5,
    "band": lambda keys: (keys["number0"] >= 40) & (keys["number0"] < 70),
    "text": lambda keys: keys["text0"] == 1,
}


def withdrawn(liked, keys, harm, seed=0):
    """Nine in ten of the visitors who like the second variant see it, and they have five times as many errors."""
    site, rng = Site(Case(liked, steered=True), seed, 12_000, (2, 2)), np.random.default_rng(seed)
    control = dict.fromkeys(site.page.slots, "v0")
    learner = Learner(
        replace(site.experiment(keys), window="1h", control=control, guardrails={"error": Guardrail(at_most="+20%")})
    )
    trials, ids = site.trials(keys), rng.integers(2**64, size=12_000, dtype=np.uint64)
    failed = rng.random(12_000) < 0.01 * np.where(site.taste, 5, 1) * np.where(site.layouts[:, 0] == 2, harm, 1)
    time_ms = START_MS + 100 * np.arange(12_000)
    errors = Conversions(ids[failed], time_ms[failed], metric=metric_hashes(["error"]).repeat(failed.sum()))
    learner.add_decoded(Impressions(ids, time_ms, trials.codes, readings=trials.readings), errors)
    learner.advance(int(time_ms[-1]))
    return [each.choice for each in learner.snapshot().withdrawn]


@pytest.mark.parametrize("kind", LIKED)
def test_a_variant_is_not_blamed_for_those_it_is_served_to(kind):
    assert withdrawn(LIKED[kind], ("number0", "text0"), harm=1) == []


def test_thirty_keys_do_not_hide_a_harmful_variant():
    assert withdrawn(LIKED["number"], KEYS, harm=4) == ["slot0=v1"]
