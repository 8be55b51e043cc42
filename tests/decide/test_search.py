"""The search, against enumeration."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from stream import InputError, Policy
from stream.decide.draw import Draws
from stream.decide.search import best_layouts
from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.records.posterior import Posterior
from tests.bench.pages import page
from tests.support.snapshots import allowed_layouts, scores, snapshot_of

SEEDS = np.arange(1000, dtype=np.uint64)


def rule(**variants):
    return {f"slot{slot[1:]}": f"variant{variant}" for slot, variant in variants.items()}


def matching(*slots, size=8):
    """Rules that make these slots take the same variant, so that no single change leads to another allowed layout."""
    differing = list(itertools.permutations(range(size), 2))
    return [rule(**{f"s{a}": u, f"s{b}": v}) for a, b in itertools.pairwise(slots) for u, v in differing]


def share_best(snapshot, seeds=SEEDS, context=None, layouts=None, **options):
    layouts = layouts or allowed_layouts(snapshot.experiment)
    every = np.array([snapshot.catalog.encode(layout, context) for layout in layouts])
    weights = Draws(snapshot.posterior, snapshot.features).weights(seeds)
    chosen = Policy(snapshot, **options).choose(seeds, every[[0] * len(seeds)])
    places = {row.tobytes(): place for place, row in enumerate(every)}
    table = scores(snapshot.features, weights, every)
    found = table[np.arange(len(seeds)), [places[row.tobytes()] for row in chosen]]  # KeyError: a forbidden layout
    return np.mean(found >= table.max(axis=1) - 1e-4)


@pytest.mark.parametrize("key_first", [False, True])
def test_drawing_only_a_contexts_own_weights_changes_no_decision(key_first):
    context = {f"key{k}": list(map(str, range(size))) for k, size in enumerate((40, 3, 25))}
    experiment, rng = page("many", [3, 4], context=context), np.random.default_rng(0)
    catalog = Catalog.of(page("many", [3], context=context) if key_first else experiment).extended(experiment)
    features = Features(catalog, True)
    posterior = Posterior(*rng.uniform(0, 0.1, (2, features.size)).astype(np.float32), widths=np.float32([1, 3]))
    contexts = rng.integers(np.add(catalog.sizes, 1), size=(len(SEEDS), 5), dtype=np.uint16)
    draws = Draws(posterior, features)
    own, whole = draws.weights(SEEDS, contexts), draws.weights(SEEDS)
    chosen = [best_layouts(experiment, features, weights, contexts) for weights in (whole, own)]
    assert np.array_equal(*chosen) and len(np.unique(chosen[0][:, 0])) == 3


@pytest.mark.parametrize("spread", [0.0, 0.1, 1.0])
def test_three_slots_of_eight_always_get_the_draws_best(spread):
    experiment = page("grid", [8, 8, 8], context={"device": ["mobile", "desktop"]})
    for seed in range(5):
        assert share_best(snapshot_of(experiment, seed, spread), context={"device": "desktop"}) == 1


def test_climbing_nearly_always_find_the_draws_best():
    assert share_best(snapshot_of(page("grid", [8, 8, 8])), restarts=16) >= 0.95
    assert share_best(snapshot_of(page("five", [4, 4, 4, 4, 5]))) >= 0.9


def test_restarts_and_rounds_matter():
    snapshot = snapshot_of(page("grid", [8, 8, 8]), spread=0)
    assert share_best(snapshot, restarts=1, rounds=1) < share_best(snapshot, restarts=1) < 0.6


@st.composite
def ruled_pages(draw):
    sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    choices = {f"slot{s}": st.sampled_from([f"variant{v}" for v in range(n)]) for s, n in enumerate(sizes)}
    rules = draw(st.lists(st.fixed_dictionaries({}, optional=choices).filter(bool), max_size=10))
    exclude = draw(st.fixed_dictionaries({}, optional={slot: st.lists(c, max_size=2) for slot, c in choices.items()}))
    model = {"interactions": draw(st.booleans())}
    return page("ruled", sizes, forbid=rules, model=model, context={"device": ["a", "b"]}), exclude


@settings(max_examples=300)
@given(ruled_pages(), st.integers(0, 9))
def test_any_rules_give_the_best_allowed_layout_or_an_error(ruled, seed):
    experiment, exclude = ruled
    snapshot, context = snapshot_of(experiment, seed, sd=0), {"device": "b"}
    layouts = allowed_layouts(experiment, exclude)
    if not layouts:
        with pytest.raises(InputError, match="exclude: " if allowed_layouts(experiment) else "forbid: "):
            Policy(snapshot).decide(exclude=exclude)
        return
    chosen = Policy(snapshot).decide("v", context, exclude).layout
    every = np.array([snapshot.catalog.encode(layout, context) for layout in layouts])
    table = scores(snapshot.features, snapshot.posterior.mean, every)[0]
    assert table[layouts.index(chosen)] == pytest.approx(table.max(), abs=1e-5)


@pytest.mark.parametrize("sizes", [[8, 8, 8], [8, 8, 8, 8], [4] * 6])
def test_small_pages_with_rules_are_searched_exactly(sizes):
    islands = page("islands", sizes, forbid=matching(0, 1, 2, size=sizes[0]))
    assert share_best(snapshot_of(islands), SEEDS[:300], restarts=1) == 1
    assert share_best(snapshot_of(page("one", sizes, forbid=[rule(s0=0, s1=0)])), SEEDS[:100], restarts=1) == 1


def test_a_large_page_cut_into_islands():
    experiment = page("islands", [8] * 6, forbid=matching(0, 1, 2) + matching(3, 4))
    layouts = [rule(s0=a, s1=a, s2=a, s3=b, s4=b, s5=c) for a, b, c in itertools.product(range(8), repeat=3)]
    assert share_best(snapshot_of(experiment), SEEDS[:500], layouts=layouts) == 1


def test_islands_too_large_to_search_exactly():
    experiment = page("islands", [8] * 6 + [3], forbid=matching(0, 1, 2))
    every = itertools.product(range(8), range(8), range(8), range(8), range(3))
    layouts = [rule(s0=a, s1=a, s2=a, s3=b, s4=c, s5=d, s6=e) for a, b, c, d, e in every]
    assert share_best(snapshot_of(experiment), SEEDS[:100], layouts=layouts) >= 0.9


def test_rules_that_contradict_each_other_far_down_a_large_page_are_refused():
    clash = [rule(s8=u, s9=v) for u in range(8) for v in range(8)]
    with pytest.raises(InputError, match="forbid: no layout"):
        Policy(snapshot_of(page("none", [8] * 10, forbid=clash)))


def test_the_only_allowed_layout_of_a_large_page_is_found():
    only = matching(*range(10)) + [rule(s9=v) for v in range(7)]
    policy = Policy(snapshot_of(page("one", [8] * 10, forbid=only, holdout={"share": 0.5})))
    assert (policy.choose(SEEDS[:40]) == 8).all()


def test_a_random_holdout_is_uniform_over_what_rules_allow():
    lopsided = [rule(s0=0, s1=v) for v in range(3)] + [rule(s0=1, s1=0, s2=0)]
    experiment = page("held", [3, 4, 2], forbid=lopsided, holdout={"share": 0.9})
    snapshot, seeds = snapshot_of(experiment), np.arange(20_000, dtype=np.uint64)
    policy = Policy(snapshot)
    counts = Counter(map(bytes, policy.choose(seeds)[policy.held_out(seeds)]))
    assert set(counts) == {bytes(snapshot.catalog.encode(layout)) for layout in allowed_layouts(experiment)}
    assert chisquare(list(counts.values())).pvalue > 0.001


def test_best_layouts_takes_any_weights():
    snapshot = snapshot_of(page("grid", [4, 3, 5], forbid=[rule(s0=1, s2=2)]))
    weights = np.random.default_rng(0).normal(size=(50, snapshot.features.size))
    every = np.array([snapshot.catalog.encode(layout) for layout in allowed_layouts(snapshot.experiment)])
    found = best_layouts(snapshot.experiment, snapshot.features, weights)
    assert (found == every[scores(snapshot.features, weights, every).argmax(axis=1)]).all()


def test_codes_beyond_the_catalog_never_reach_the_kernel():
    policy = Policy(snapshot_of(page("grid", [2, 2], context={"device": ["a"]})))
    with pytest.raises(InputError, match="seeds: "):
        policy.choose(SEEDS.reshape(10, 10, 10))
    for codes in ([[0, 0, 2]], [[0, 0]], [[0, 0, 1]] * 2):
        with pytest.raises(InputError, match="context codes"):
            policy.choose(SEEDS[:1], np.array(codes, np.uint16))
