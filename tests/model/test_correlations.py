"""What a large page keeps of its correlations, against plain linear algebra on the whole matrix."""

import msgspec
import numpy as np
import pytest
from scipy.special import ndtr

from stream.decide.draw import Draws
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.features import Features, Group
from stream.experiment.readings import number_readings
from stream.model.adaptive import Adaptive
from stream.model.basis import Basis
from stream.model.covariance import Covariance
from stream.model.information import Information
from stream.model.observations import Observations
from stream.model.partition import ALONE, CORE, WeightBlocks
from stream.model.quadratic import Quadratic
from stream.records.posterior import Posterior, scores
from stream.records.trials import Trials
from stream.simulate.worlds import page


def features_of(slots, *keys):
    """A key is a list of so many values, or if negative a number with so many ranges."""
    context = {f"key{k}": "number" if size < 0 else list(map(str, range(size))) for k, size in enumerate(keys)}
    catalog = Catalog.of(msgspec.structs.replace(page(*slots), context=context))
    bins = [
        Column.with_bins(f"key{k}", "number", number_readings(range(1, -size)).tolist())
        for k, size in enumerate(keys)
        if size < 0
    ]
    return Features(catalog.with_bins(bins), True)


def random_codes(features, rng, count):
    return 1 + rng.integers(features.catalog.sizes, size=(count, len(features.catalog.columns)), dtype=np.uint16)


def outcomes(rng, codes, probits):
    converted = rng.random(len(codes)) < ndtr(probits)
    return Trials.counted(np.zeros(len(codes), np.int64), codes, np.ones(len(codes), np.int64), converted)


def whole(information):
    return np.array([information.times(unit) for unit in np.eye(len(information.alone))])


def in_steps(seed):
    """Three steps' information on a small page that is cut up as a large one would be, and their true sum."""
    rng, features = np.random.default_rng(seed), features_of((2, 3), -5, 3, -4)
    _, a, b, _ = features.terms.T
    labels = np.maximum(np.maximum(a, b) - 2, ALONE)[features.term_of]  # a block for each key
    labels[features.group_of == Group.VARIANT] = CORE
    information, true = Information.none(WeightBlocks(features, labels)), 0
    for _ in range(3):
        codes = random_codes(features, rng, 200) * (rng.random((200, 5)) < 0.9)
        step = Quadratic(Observations(features, outcomes(rng, codes, -0.5)), rng.normal(0, 0.1, features.size))
        information, true = information.plus(step), true + step.stack(WeightBlocks.joint(features).blocks)[0]
    return features, information, true


def test_three_ranges_by_hand():
    basis = Basis(ordered=[np.arange(3)])
    slope, step = (12 / 8) ** 0.5, (1.5 * 18 / 8) ** 0.5
    assert basis.times(np.array([1.0, 0, 0])) == pytest.approx(slope * np.array([-1, 0, 1]))
    assert basis.times(np.array([0.0, 0, 1])) == pytest.approx(step * np.array([-1, -1, 2]) / 3)
    assert basis.covariance(np.eye(3)).diagonal().mean() == pytest.approx(1 + 1.5)


def test_the_basis_and_its_transpose_are_one_matrix():
    features = features_of((2, 3), -5, 3, -2)
    basis, eye = WeightBlocks.joint(features).basis, np.eye(features.size)
    matrix, rows = basis.times(eye), np.random.default_rng(0).normal(size=(7, features.size))
    assert basis.transposed_times(eye) == pytest.approx(matrix.T)
    assert basis.information(rows.T @ rows) == pytest.approx(matrix.T @ rows.T @ rows @ matrix)
    assert basis.covariance(rows.T @ rows) == pytest.approx(matrix @ rows.T @ rows @ matrix.T)


@pytest.mark.parametrize("seed", range(3))
def test_the_entries_that_are_kept_stay_true_over_steps(seed):
    _, information, true = in_steps(seed)
    labels, matrix = information.partition.labels, whole(information)
    kept = (labels[:, None] == CORE) | (labels[:, None] == labels) & (labels >= 0) | np.eye(len(labels), dtype=bool)
    assert matrix[kept] == pytest.approx(true[kept], abs=0.01)
    assert np.linalg.eigvalsh(matrix).min() > -1e-6


@pytest.mark.parametrize("seed", range(3))
def test_the_covariance_inverts_what_is_kept(seed):
    features, information, _ = in_steps(seed)
    rng, matrix = np.random.default_rng(seed), whole(information)
    prior, vector = rng.uniform(0.001, 1, (2, features.size))
    to_weights = information.partition.basis.times(np.eye(features.size))
    expected = np.linalg.inv(to_weights.T @ matrix @ to_weights + np.diag(1 / prior))
    covariance, of_weights = Covariance(information, prior), to_weights @ expected @ to_weights.T
    assert covariance.times(vector) == pytest.approx(expected @ vector)
    assert covariance.variance == pytest.approx(expected.diagonal())
    variance, measured = covariance.of_weights()
    assert variance == pytest.approx(of_weights.diagonal())
    assert measured == pytest.approx((of_weights @ matrix).diagonal(), abs=1e-8)


def test_information_outlives_storage_and_a_new_variant():
    features, information, _ = in_steps(0)
    rounded = information.rounded()
    assert np.array_equal(whole(Information.restored(rounded.state(), features)), whole(rounded))
    larger = features_of((2, 4), -5, 3, -4)
    places = larger.places_of(features)
    moved = whole(information.moved(places, WeightBlocks.joint(larger)))
    assert moved[np.ix_(places, places)] == pytest.approx(whole(information), abs=0.01)
    assert not np.delete(moved, places, axis=0).any()


@pytest.mark.parametrize(
    ("slots", "keys"),
    [
        ((2,), [-24] * 64),
        ((3, 4, 4, 4), [-24, 40, 3] * 10),
        ((3, 4, 4, 4), [68] * 30),
        ((99,), [998]),
        ((2,), [1000] * 9),
        ((2,) * 64, []),
    ],
)
def test_the_links_that_are_kept_are_bounded(slots, keys):
    information = Information.none(WeightBlocks.of(features_of(slots, *keys)))
    assert information.shared.nbytes + information.blocks.nbytes < 15e6
    assert len(msgspec.msgpack.encode(information.state())) < 3.5e6


def test_a_large_page_tells_layouts_apart_as_it_would_with_every_correlation(monkeypatch):
    """One layout gets most of the traffic, as it does in a bandit, and is compared with a neighbour."""
    rng, features = np.random.default_rng(0), features_of((4, 4), 12, 12, 12)
    codes = random_codes(features, rng, 30_720)
    codes[:, :2] = np.where(rng.random((len(codes), 2)) < 0.75, 1, codes[:, :2])
    trials = outcomes(rng, codes, scores(rng.normal(0, 0.12, features.size), features.active(codes)) - 1)
    leader, other = (features.active(np.c_[[[first, 1]] * 500, codes[:500, 2:]]) for first in (1, 2))
    gaps, seeds = [], np.arange(200, dtype=np.uint64)
    for kept in (WeightBlocks.joint, WeightBlocks.of):
        monkeypatch.setattr(WeightBlocks, "of", lambda features, _, kept=kept: kept(features))
        model = Adaptive(features)
        model.learn(trials)
        drawn = Draws(posterior := model.posterior(), features).weights(seeds)
        gaps.append([scores(w, leader) - scores(w, other) for w in (posterior.mean, *drawn)])
    (exact_mean, *exact), (mean, *independent) = gaps
    assert not posterior.factor.size
    assert np.std(mean - exact_mean) < 0.2 * np.std(exact - exact_mean)
    assert np.std(independent - mean) == pytest.approx(np.std(exact - exact_mean), rel=0.3)


def test_neighbouring_ranges_lend_each_other_strength():
    errors = []
    for size in (-24, 24):
        rng, features = np.random.default_rng(0), features_of((2,), size)
        codes = random_codes(features, rng, 4_000)
        probits = 0.3 * np.sin(codes[:, 1] / 5) * (-1.0) ** codes[:, 0] - 1
        model = Adaptive(features)
        model.learn(outcomes(rng, codes, probits))
        errors.append(np.std(scores(model.posterior().mean, features.active(codes)) - probits))
    assert errors[0] < 0.7 * errors[1]


def told_by_twelve_keys(right_for, keys_that_tell, trials):
    """Each of those keys names the right variant for most visitors. The variants' probits are ±`right_for`."""
    rng, features = np.random.default_rng(0), features_of((2,), *[4] * 12)
    right, codes = rng.integers(1, 3, trials), random_codes(features, rng, trials)
    tells = (rng.random((trials, 12)) < 0.7) & (np.arange(12) < keys_that_tell)
    codes[:, 1:] = np.where(tells, right[:, None], codes[:, 1:])
    model = Adaptive(features)
    model.learn(outcomes(rng, codes, np.where(codes[:, 0] == right, right_for, -right_for)))
    return features, model


def test_keys_that_say_the_same_do_not_talk_each_other_down():
    features, model = told_by_twelve_keys(9, 12, 300)
    right, wrong = model.posterior().rates(features.active(np.array([[1] * 13, [2] + [1] * 12])))
    assert right > 0.97 and wrong < 0.03 and not model.unconverged


@pytest.mark.parametrize(
    ("right_for", "keys_that_tell", "trials", "width"),
    [(9, 12, 300, 0.2), (0, 12, 300, 1), (1, 1, 600, 1), (1, 12, 8_000, 1)],
)
def test_draws_are_narrowed_only_while_several_keys_explore_for_them(right_for, keys_that_tell, trials, width):
    features, model = told_by_twelve_keys(right_for, keys_that_tell, trials)
    posterior = Posterior.restore(model.posterior().stored(), features.size)
    assert posterior.context_width == pytest.approx(width, abs=0.15)
    plain = Posterior(0 * posterior.sd, posterior.sd, context_width=posterior.context_width)
    spread = Draws(plain, features).weights(np.arange(500, dtype=np.uint64)).std(axis=0) / posterior.sd
    assert spread == pytest.approx(np.where(features.group_of == Group.VARIANT_CONTEXT, width, 1), abs=0.25)
