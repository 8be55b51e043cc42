"""Simulated visitors with number and text keys."""

import numpy as np
from msgspec.structs import replace

from stream.simulate.contexts import drawn_contexts
from stream.simulate.planning import Assumptions, plan
from stream.simulate.players import PerSlot, Product
from stream.simulate.run import Traffic, play
from stream.simulate.worlds import Effects, World, page
from tests.support.many_keys import KEYS

PAGE = replace(page(3), context={"basket": "number", "device": ["phone", "tv"], "city": "text"})
WORLD = World.drawn(PAGE, Effects(base=0.3, variant=0.02, variant_context=0.5), 0)


def test_values_differ_and_lie_in_their_true_bins():
    catalog, rows = WORLD.features.catalog, np.tile(WORLD.contexts, (30, 1))
    contexts = drawn_contexts(catalog, rows, np.random.default_rng(0))
    assert (np.array([catalog.encode({}, context) for context in contexts]) == rows).all()
    assert len({each["basket"] for each in contexts}) > 500 and len({each["city"] for each in contexts}) > 50


def test_the_learner_finds_what_they_prefer():
    product, blind = (play(player, WORLD, Traffic(8_000), 0).regret(4_000) for player in (Product, PerSlot))
    assert product < 0.25 * blind


def test_a_plan_can_be_made_with_thirty_keys():
    found = plan(replace(page(2), context=KEYS), Assumptions(1_000, 0.2, 1.0), range(1), lambda steps: steps)
    assert 0 < found.visitors < 2_000
