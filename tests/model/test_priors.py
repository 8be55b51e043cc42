"""The hierarchy of priors: its sums against brute force, and what it is for."""

from itertools import product

import numpy as np
import pytest
from scipy.stats import norm

from stream.experiment.catalog import Catalog
from stream.experiment.features import Features, Group
from stream.experiment.file import Experiment
from stream.model.adaptive import Adaptive
from stream.model.hierarchy import Hierarchy
from stream.model.learned_priors import VARIANT_SD, LearnedPriors
from stream.model.scale_mixture import DENSITIES, FALL, SCALES, TAIL, ScaleLikelihoods
from stream.records.trials import Trials
from stream.simulate.run import Traffic, play
from stream.simulate.worlds import Effects, World, page
from tests.bench.family_pages import drawn_page
from tests.bench.family_players import ModelAlone
from tests.support.outcomes import outcomes, single_trials, trained

STATES = len(DENSITIES) * len(SCALES)


def features_of(variants, keys=()):
    slots = {f"slot{k}": [f"v{v}" for v in range(count)] for k, count in enumerate(variants)}
    context = {f"key{k}": [f"c{v}" for v in range(count)] for k, count in enumerate(keys)}
    return Features(Catalog.of(Experiment(name="priors", window="1s", slots=slots, context=context)), True)


def scales_by_state():
    """For each state of a term, the chance that one of its weights has each scale."""
    effect = np.eye(len(SCALES))
    for k in range(1, len(SCALES) - 1):
        tail = (1 - FALL) * FALL ** np.arange(len(SCALES) - k - 1)
        tail[-1] += 1 - tail.sum()
        effect[k, k:] = [1 - TAIL, *(TAIL * tail)]
    return np.vstack([density * effect + (1 - density) * np.eye(len(SCALES))[0] for density in DENSITIES])


@pytest.mark.parametrize("seed", range(4))
def test_a_terms_likelihood_and_its_weights_means_are_those_of_the_mixture(seed):
    rng = np.random.default_rng(seed)
    errors, prior = 10 ** rng.uniform(-2.3, 0, 5), rng.dirichlet(np.ones(STATES))
    estimates = errors * rng.normal(size=5) * 2.5
    by_scale = norm.pdf(estimates[:, None], scale=np.hypot(errors[:, None], SCALES))
    by_state = by_scale @ scales_by_state().T
    shrunk = (by_scale * SCALES**2 / (SCALES**2 + errors[:, None] ** 2)) @ scales_by_state().T / by_state
    chances = prior * by_state.prod(axis=0)
    chances /= chances.sum()

    found = ScaleLikelihoods.of(np.array([0, 5]), errors**-2, estimates / errors**2)
    assert np.ptp(found.by_term()[0] - np.log(by_state).sum(axis=0)) < 1e-4
    variances = found.variances(chances[None])
    assert variances / (variances + errors**2) == pytest.approx(shrunk @ chances, rel=1e-4)


def test_the_passes_through_the_tree_give_what_summing_over_every_case_gives():
    """Two slots and a key: the variants are two blocks of a term each, and variant × context is one block of two."""
    features = features_of((2, 3), (2,))
    tree = Hierarchy(features, VARIANT_SD)
    logs = np.random.default_rng(0).normal(size=(len(features.terms), STATES)) * 3

    def total(likelihoods):
        by_page = tree.of_page.copy()
        for group in Group:
            blocks, by_state = np.flatnonzero(tree.group_of == group), np.zeros((3, STATES))
            for (row, share), matters in product(enumerate(tree.shares[group]), product([0, 1], repeat=len(blocks))):
                case = np.prod(np.where(matters, share, 1 - share))
                for block, on in zip(blocks, matters, strict=True):
                    for term in np.flatnonzero(tree.block_of == block):
                        own, idle = likelihoods[term], tree.idle[term]
                        case = case * ((1 - idle) * (tree.of_term[np.arange(STATES) * on] @ own) + idle * own[0])
                by_state[row] += case
            by_page *= tree.of_group[group] @ by_state.ravel()
        return by_page.sum()

    assert total(np.ones_like(logs)) == pytest.approx(1)
    likelihoods, found = np.exp(logs * tree.free[:, None]), tree.chances(logs)
    for term, state in np.ndindex(logs.shape):
        only = likelihoods.copy()
        only[term] *= np.arange(STATES) == state
        assert found[term, state] == pytest.approx(total(only) / total(likelihoods), rel=1e-9)


@pytest.mark.parametrize(("variants", "keys"), [((2,), ()), ((30, 30), ()), ((2,) * 40, ()), ((3, 2), (200, 2, 5))])
def test_any_evidence_gives_priors_within_the_scales(variants, keys):
    features, rng = features_of(variants, keys), np.random.default_rng(0)
    tree, bounds = Hierarchy(features, VARIANT_SD), np.r_[features.terms[:, 0], features.size]
    for most, effect in product([-3, 4, 12], [0, 0.01, 5]):
        information = 10 ** rng.uniform(-6, most, features.size) * (rng.random(features.size) < 0.9)
        found = ScaleLikelihoods.of(bounds, information, information * effect * rng.standard_cauchy(features.size))
        chances = tree.chances(found.by_term())
        assert chances.sum(axis=1) == pytest.approx(1)
        sds = np.sqrt(found.variances(chances))
        assert SCALES[0] * 0.999 <= sds.min() <= sds.max() <= SCALES[-1] * 1.001


def test_more_keys_do_not_widen_the_prior_of_a_layouts_score():
    def added_by_keys(count):
        features = features_of((2, 3, 2), (3,) * count)
        firsts = features.terms[:, 0]
        return LearnedPriors(features).start()[firsts][features.group_of[firsts] == Group.VARIANT_CONTEXT].sum()

    assert added_by_keys(20) < 1.5 * added_by_keys(1)


def test_slots_that_do_not_matter_are_shrunk_beside_one_that_does():
    world = World.drawn(page(12, 12, 12), Effects(0.05, 0, 0), 0)
    terms = world.features.term_of
    world.weights[terms == 1] = np.linspace(-0.3, 0.3, 12)
    mean = trained("adaptive", world, *outcomes(world, 40_000)).posterior().mean
    assert mean[terms == 1].std() == pytest.approx(world.weights[terms == 1].std(), rel=0.15)
    assert mean[np.isin(terms, [2, 3])].std() < 0.015  # unshrunk, their errors have an sd of 0.036


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_one_good_variant_among_200_keeps_its_rate(seed, as_table):
    rng, features = np.random.default_rng(seed), features_of((200,))
    codes, conversions = np.arange(1, 201, dtype=np.uint16)[:, None], np.r_[180, rng.binomial(3_000, 0.03, 199)]
    model = Adaptive(features)
    if as_table:
        model.fold(Trials.counted(np.zeros(200, np.int64), codes, np.full(200, 3_000), conversions))
    else:
        order, converted = rng.permutation(600_000), np.arange(3_000) < conversions[:, None]
        model.learn(single_trials(codes.repeat(3_000, axis=0)[order], converted.ravel()[order], np.arange(600_000)))
    rates = model.posterior().rates(features.active(codes))
    assert rates[0] == pytest.approx(0.06, abs=0.004)
    assert rates[1:].std() < 0.001  # the observed rates have an sd of 0.003
    assert model.unconverged == 0


def gain_in_one_context(seed, idle_keys):
    """60,000 random trials at 3%, in which one variant gains 60% for one value of four. Returns the fitted gain."""
    rng, features = np.random.default_rng(seed), features_of((2, 3, 2), (4,) * (1 + idle_keys))
    codes = rng.integers(1, np.array(features.catalog.sizes) + 1, (60_000, 4 + idle_keys)).astype(np.uint16)
    inside, shown = codes[:, 3] == 1, codes[:, 0] == 1
    model = Adaptive(features)
    model.learn(single_trials(codes, rng.random(60_000) < np.where(inside & shown, 0.048, 0.03), np.arange(60_000)))
    rates, inside, shown = model.posterior().rates(features.active(codes[:2_000])), inside[:2_000], shown[:2_000]
    return rates[inside & shown].mean() / rates[inside & ~shown].mean() - 1


@pytest.mark.parametrize(("idle_keys", "least"), [(0, 0.5), (7, 0.38)])
def test_a_gain_in_one_context_is_mostly_kept(idle_keys, least):
    """Beside idle keys it is one of a hundred such comparisons, so some shrinking is right."""
    assert least < np.mean([gain_in_one_context(seed, idle_keys) for seed in range(8)]) < 0.68


@pytest.mark.parametrize("seed", [2, 6])
def test_weights_that_could_explain_the_same_effect_settle(seed):
    """On these pages, undamped priors swung between the variants and their pairs until the fit gave up."""
    world = drawn_page(seed).world
    model = Adaptive(world.features)
    play(lambda _, rng: ModelAlone(world.experiment, rng, model), world, Traffic(60_000, growth=0.3), seed)
    assert model.unconverged == 0
