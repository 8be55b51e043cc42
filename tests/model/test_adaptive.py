"""What only the adaptive preset promises."""

import msgspec
import numpy as np
import pytest

from stream.decide.draw import Draws
from stream.decide.search import best_layouts
from stream.experiment.features import Group
from stream.model.presets import new_model
from stream.simulate.worlds import Effects, World, page
from tests.support.outcomes import errors_in_se, outcomes, single_trials, trained


def test_pairs_are_shrunk_away_unless_they_matter():
    sizes = []
    for pair in (0, 0.15):
        world = World.drawn(page(8, 8, 8), Effects(0.1, 0.1, pair), 0)
        mean = trained("adaptive", world, *outcomes(world, 100_000)).posterior().mean
        sizes.append(mean[world.features.group_of == Group.PAIR].std())
    assert sizes[0] < 0.012
    assert sizes[1] == pytest.approx(0.15, rel=0.25)


@pytest.mark.parametrize("shape", [(2, 2), (2, 18, 18)], ids=["joint", "independent"])
@pytest.mark.parametrize("shift", [-0.4, 0.4])
def test_a_shift_in_the_base_rate_does_not_change_the_ranking(shape, shift):
    """The favoured variant gets nine tenths of the traffic just while the shift makes it look worse or better."""
    world = World.drawn(page(*shape), Effects(0.05, 0, 0), 0)
    world.weights[1] = lead = -shift / 4
    codes, _, time_ms = outcomes(world, 200_000)
    rng, during = np.random.default_rng(1), time_ms >= 100_000
    codes[:, 0] = np.where(rng.random(200_000) < np.where(during, 0.9, 0.5), 1, 2)
    converted = rng.random(200_000) < np.where(during, world.rates(codes, shift), world.rates(codes))
    posterior = trained("adaptive", world, codes, converted, time_ms).posterior()
    scores = posterior.mean[world.features.active(world.layouts)].sum(axis=1).reshape(2, -1).mean(axis=1)
    assert scores[0] - scores[1] == pytest.approx(lead, abs=0.04)


@pytest.mark.parametrize("shape", [(2, 3, 2), (12, 12, 12)], ids=["joint", "independent"])
def test_changed_weights_are_relearned_long_before_they_outweigh_the_old(shape):
    old, new = (World.drawn(page(*shape), Effects(0.05, 0.2, 0), seed) for seed in (1, 2))
    model = trained("adaptive", old, *outcomes(old, 500_000))
    model.learn(single_trials(*outcomes(new, 100_000, seed=1)))
    assert np.median(errors_in_se(model, new, 2_000)) < 1.2


@pytest.mark.parametrize("base", [0.002, 0.03, 0.5])
def test_a_steady_world_is_not_forgotten(base):
    world = World.drawn(page(2, 3, 2), Effects(base), 1)
    model, doubts = new_model("adaptive", world.features), []
    for seed in range(20):
        model.learn(single_trials(*outcomes(world, 100_000, seed)))
        first, second = world.features.active(world.layouts[:2])
        factor = model.posterior().factor
        doubts.append(np.linalg.norm(factor[first].sum(axis=0) - factor[second].sum(axis=0)))
    assert (np.diff(np.log(doubts)) < 0.15).all()  # a learned prior may widen a little
    assert doubts[-1] < 0.5 * doubts[0]


def test_draws_have_the_posteriors_covariance():
    world = World.drawn(page(3, 4, 4), Effects(0.1), 0)
    posterior = trained("adaptive", world, *outcomes(world, 50_000)).posterior()
    plain = msgspec.structs.replace(posterior, widths=np.float32([1, 3]), pair_width=1.0)
    draws = Draws(plain, world.features).weights(np.arange(20_000, dtype=np.uint64))
    active = world.features.active(world.layouts)
    scores = draws[:, active].sum(axis=2)  # far tighter than their weights, so the correlations must be right
    assert scores.mean(axis=0) == pytest.approx(posterior.mean[active].sum(axis=1), abs=0.003)
    expected = np.linalg.norm(posterior.factor[active].sum(axis=1), axis=1) * 5**0.5
    assert scores.std(axis=0) == pytest.approx(expected, rel=0.04)


def test_few_visitors_change_layout_between_snapshots_even_across_a_step():
    world = World.drawn(page(2, 3, 2, 2, 2), Effects(), 2)
    columns, seeds = outcomes(world, 24_000), np.arange(1_000, dtype=np.uint64)
    model, seen = trained("adaptive", world, *(column[:20_000] for column in columns)), []
    for start in range(20_000, 24_000, 50):
        model.learn(single_trials(*(column[start : start + 50] for column in columns)))
        weights = Draws(model.posterior(), world.features).weights(seeds)
        seen.append(best_layouts(world.experiment, world.features, weights, restarts=16))
    changed = (np.diff(np.array(seen, int), axis=0) != 0).any(axis=2).mean(axis=1)
    assert changed.mean() < 0.04
    assert changed.max() < 0.15
