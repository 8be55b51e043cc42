"""The updates against numerical integration, SciPy and plain linear algebra."""

import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.model.evidence import Evidence, Fit, absorb
from stream.model.information import Information
from stream.model.observations import Level, Observations
from stream.model.partition import WeightBlocks
from stream.model.probit import filter_outcomes, ratios
from stream.model.quadratic import Quadratic
from stream.records.trials import Trials
from stream.simulate.worlds import Effects, World, page


@pytest.mark.parametrize("t", [-1e4, -200, -30.01, -29.99, -8, -1, 0, 0.5, 8, 29.99, 30.01, 1e4])
def test_the_slope_is_right_far_into_both_tails(t):
    expected = [np.sqrt(2 / np.pi) / special.erfcx(-side / np.sqrt(2)) for side in (t, -t)]
    assert ratios(float(t)) == pytest.approx(expected, rel=1e-6, abs=1e-100)


@pytest.mark.parametrize("seed", range(8))
def test_the_papers_update_agrees_with_numerical_integration(seed):
    rng = np.random.default_rng(seed)
    mean, variance, sign = rng.normal(0, 1.5, 3), rng.uniform(0.05, 2, 3), (-1) ** seed
    a, b = (np.linspace(mean[k] - 12 * variance[k] ** 0.5, mean[k] + 12 * variance[k] ** 0.5, 401) for k in (0, 2))
    a, b = a[:, None], b[None, :]
    prior = stats.norm.pdf(a, mean[0], variance[0] ** 0.5) * stats.norm.pdf(b, mean[2], variance[2] ** 0.5)
    density = prior * special.ndtr(sign * (a + b))

    def expect(values):
        return integrate.simpson(integrate.simpson(density * values)) / integrate.simpson(integrate.simpson(density))

    untouched = mean[1], variance[1]
    filter_outcomes(mean, variance, np.array([[0, -1, 2]], np.int32), np.array([sign > 0]))
    assert mean[[0, 2]] == pytest.approx([expect(a), expect(b)], abs=1e-7)
    assert variance[[0, 2]] == pytest.approx([expect(w**2) - expect(w) ** 2 for w in (a, b)], abs=1e-7)
    assert (mean[1], variance[1]) == untouched


def mode(partition, observations, prior):
    zeros = np.zeros(len(prior))
    return absorb(Evidence.none(partition), Quadratic(observations, zeros), zeros, prior, lambda _: prior, 1e-4)[0]


def test_the_batch_update_agrees_with_numerical_integration():
    features = Features(Catalog.of(page(2)), True)
    trials, successes, prior = np.array([3000.0, 2000.0]), np.array([90.0, 95.0]), np.full(3, 0.01)
    observations = Observations(
        features, Trials.counted(np.zeros(2, int), np.array([[1], [2]], np.uint16), trials, successes)
    )
    fit = mode(WeightBlocks.joint(features), observations, prior)

    level, gap = np.linspace(-2.2, -1.4, 401)[:, None], np.linspace(-0.3, 0.7, 401)[None, :]
    rates = special.ndtr(level - gap / 2), special.ndtr(level + gap / 2)
    density = stats.norm.pdf(gap, 0, 0.02**0.5) * np.prod(list(map(stats.binom.pmf, successes, trials, rates)), axis=0)
    mean = (density * gap).sum() / density.sum()
    sd = np.sqrt((density * (gap - mean) ** 2).sum() / density.sum())
    assert fit.mean[2] - fit.mean[1] == pytest.approx(mean, abs=0.02 * sd)
    assert np.linalg.norm(fit.coefficients.root @ [0, -1, 1]) == pytest.approx(sd, rel=0.02)


def table(seed, periods=3):
    """Random rows, some with absent names, and their one-hot matrix."""
    rng = np.random.default_rng(seed)
    world = World.drawn(page(3, 2, devices=2), Effects(0.2, 0.3, 0.2, 0.2, 0.1), seed)
    codes = rng.integers(0, [4, 3, 3], (90, 3)).astype(np.uint16)
    period = np.sort(rng.integers(periods, size=90))
    successes = rng.binomial(200, special.ndtr(special.ndtri(world.rates(codes)) + 0.3 * period))
    rows = np.zeros((90, world.features.size + 1))
    np.put_along_axis(rows, world.features.active(codes), 1, axis=1)
    return world.features, Trials.counted(period, codes, np.full(90, 200), successes), rows[:, 1:-1]


@pytest.mark.parametrize("kept", [WeightBlocks.joint, WeightBlocks.independent])
def test_the_mode_is_scipys_with_a_level_for_each_period(kept):
    features, cells, rows = table(1)
    prior, partition = np.full(features.size, 0.09), kept(features)
    to_weights = partition.basis.times(np.eye(features.size))[1:, 1:]

    def loss(x):
        scores = rows @ to_weights @ x[3:] + x[cells.time_ms]
        fit = cells.conversions @ special.log_ndtr(scores) + (200 - cells.conversions) @ special.log_ndtr(-scores)
        return x[3:] @ x[3:] / 0.18 - fit

    expected = to_weights @ optimize.minimize(loss, np.zeros(features.size + 2)).x[3:]
    assert mode(partition, Observations(features, cells), prior).mean[1:] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_quadratics_forms_are_one_matrix(seed):
    features, cells, _ = table(seed)
    observations, (weights, step) = (
        Observations(features, cells),
        np.random.default_rng(seed).normal(0, 0.1, (2, features.size)),
    )
    observations.before = Observations(features, table(seed + 10)[1]).overall(weights, Level.unknown(features.size))
    quadratic = Quadratic(observations, weights)
    matrix = quadratic.stack(WeightBlocks.joint(features).blocks)[0]
    assert np.linalg.eigvalsh(matrix).min() > -1e-8
    assert quadratic.diagonal() == pytest.approx(matrix.diagonal())
    assert quadratic.rows(np.array([2, 9])) == pytest.approx(matrix[[2, 9]])
    assert quadratic.times(step) == pytest.approx(matrix @ step)
    assert quadratic.square(step) == pytest.approx(step @ matrix @ step)


@pytest.mark.parametrize("shape", [(6, 4), (12, 10)], ids=["by our routine", "by LAPACK"])
def test_the_factor_inverts_the_precision(shape):
    rng, features = np.random.default_rng(0), Features(Catalog.of(page(*shape)), True)
    size = features.size
    rows, shift, prior = rng.normal(size=(20, size)), rng.normal(size=size), rng.uniform(0.01, 1, size)
    information = Information.none(WeightBlocks.joint(features))._replace(blocks=(rows.T @ rows)[None])
    fit = Fit.of(Evidence(information, shift), prior).coefficients
    covariance = np.linalg.inv(rows.T @ rows + np.diag(1 / prior))
    assert fit.root.T @ fit.root == pytest.approx(covariance)
    assert fit.variance == pytest.approx(covariance.diagonal())
    assert fit.mean == pytest.approx(covariance @ shift)
