"""Listing allowed layouts, against checking every combination."""

import itertools

import msgspec
import numpy as np
import pytest

from stream.experiment.allowed import allowed_layouts, allowed_rows
from stream.experiment.catalog import Catalog
from stream.simulate.worlds import page


@pytest.mark.parametrize("seed", range(5))
def test_the_list_is_every_layout_that_no_rule_forbids(seed):
    rng = np.random.default_rng(seed)
    slots = [rng.permutation(3)[: rng.integers(2, 4)] for _ in range(6)]
    rules = [{f"slot{slot}": f"v{rng.integers(3)}" for slot in rule} for rule in slots]
    edited = msgspec.structs.replace(page(3, 3, 3, devices=2), forbid=rules)
    catalog = Catalog.of(page(4, 2, 3, 2)).extended(edited)  # with a retired variant and a retired slot
    every = (dict(zip(edited.slots, names, strict=True)) for names in itertools.product(*edited.slots.values()))
    expected = [catalog.encode(layout).tolist() for layout in every if not edited.forbids(layout)]
    assert allowed_layouts(edited, catalog).tolist() == expected


def test_only_rows_that_the_rules_leave_count_towards_the_limit():
    equal_neighbours = [{column: value, column + 1: 1 - value} for column in range(39) for value in (0, 1)]
    assert allowed_rows([[0, 1]] * 40, equal_neighbours, most=4).tolist() == [[0] * 40, [1] * 40]
    with pytest.raises(OverflowError):
        allowed_rows([[0, 1]] * 40, most=1_000)
