import numpy as np
import pytest
from msgspec.structs import replace
from scipy.special import erfcx, log_ndtr

from stream.analysis import factors
from stream.analysis.cell_outcomes import CellOutcomes
from stream.analysis.design import Design
from stream.analysis.likelihood import Likelihood
from stream.analysis.probit_likelihood import log_likelihood
from stream.experiment.catalog import Catalog
from stream.simulate.worlds import page
from tests.support.tables import every_cell, tally


def derivatives(scores, trials, won):
    """Each row's slope and curvature, from the ratio of the normal density to its tail on either side."""
    above, below = (np.sqrt(2 / np.pi) / erfcx(-side / np.sqrt(2)) for side in (scores, -scores))
    lost = trials - won
    return won * above - lost * below, won * above * (above + scores) + lost * below * (below - scores)


def dense(design, codes):
    """X from its definition: a weight is on in the rows that have all of its levels."""
    has = [codes[:, column] == code for column, size in enumerate(design.sizes) for code in range(1, size + 1)]
    return np.array([*has, np.ones(len(codes), bool)])[design.levels].all(axis=1).T.astype(float)


@pytest.mark.parametrize("seed", range(12))
def test_products_equal_those_of_the_dense_matrix(seed):
    rng = np.random.default_rng(seed)
    context = {f"key{key}": ("a", "b", "c") for key in range(seed % 4)}
    catalog = Catalog.of(replace(page(*rng.integers(2, 4, rng.integers(1, 6)).tolist()), context=context))
    rows, design = (40, 600, 9_000)[seed % 3], Design.largest(catalog, 0)
    codes = np.column_stack([rng.integers(rng.integers(2), size + 1, rows) for size in design.sizes]).astype(np.uint16)
    outcomes = CellOutcomes.of(tally(rng, codes, 20, base=0.3, period=-rng.integers(1, 9, rows)))
    free = rng.permutation(design.size)[: rng.integers(design.size + 1) if seed % 2 else None]
    x, matrix = dense(design, outcomes.cells[outcomes.cell])[:, free], Likelihood(outcomes, design, free).matrix
    weights, values = rng.normal(size=len(free)), rng.normal(size=len(x))

    products, by_period = matrix.products(values)

    np.testing.assert_allclose(matrix.times(weights), x @ weights, atol=1e-9)
    np.testing.assert_allclose(matrix.totals(values), values @ x, atol=1e-9)
    np.testing.assert_allclose(products, x.T * values @ x, atol=1e-9)
    np.testing.assert_allclose(by_period, np.eye(len(outcomes.starts))[outcomes.period].T * values @ x, atol=1e-9)
    on = np.append(weights := rng.normal(size=design.size), 0)[design.active(codes)]
    np.testing.assert_allclose(on.sum(axis=1), dense(design, codes) @ weights, atol=1e-9)


@pytest.mark.parametrize("resumed", [False, True])
def test_the_hessian_is_that_of_the_mode_when_one_effect_is_large(resumed):
    experiment = page(6, 2, devices=2)
    cells, design = every_cell(experiment), Design.largest(Catalog.of(experiment), 0)
    outcomes = CellOutcomes.of(tally(np.random.default_rng(0), cells, 5_000, 2.5 * (cells[:, 0] == 1), base=0.005))
    likelihood, precision = Likelihood(outcomes, design, np.arange(design.size)), np.full(design.size, 0.5)
    start = likelihood.start(np.zeros(design.size))

    near = likelihood.maximise(likelihood.maximise(start, 1e4 * precision, 1) if resumed else start, precision, 1e-9)

    x = dense(design, outcomes.cells[outcomes.cell])
    slope, curvature = derivatives(x @ near.point.weights + near.point.base, outcomes.impressions, outcomes.totals)
    x -= curvature @ x / curvature.sum()
    np.testing.assert_allclose(slope @ x, precision * near.point.weights, atol=1e-2)
    np.testing.assert_allclose(near.hessian, x.T * curvature @ x, atol=1e-2)


@pytest.mark.parametrize(("low", "high", "error"), [(-6, 6, 1e-10), (-29, 29, 1e-9), (40, 60, 1e-4), (-60, -40, 1e-4)])
def test_the_probit_likelihood_holds_far_into_the_tails(low, high, error):
    rng = np.random.default_rng(0)
    scores, won = rng.uniform(low, high, 500), rng.integers(4, size=500).astype(float)
    value, *found = log_likelihood(scores, np.full(500, 3.0), won)
    assert value == pytest.approx(won @ log_ndtr(scores) + (3 - won) @ log_ndtr(-scores), rel=error)
    np.testing.assert_allclose(found, derivatives(scores, np.full(500, 3.0), won), rtol=1e-3, atol=1e-12)


def test_factors_that_share_their_largest_group_are_those_of_the_whole(monkeypatch):
    monkeypatch.setattr(factors, "_FEWEST_SHARED", 5)
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=(9, 14)), rng.permutation([0] * 8 + [1] * 4 + [2] * 2)
    made = factors.Factors(x.T @ x, 1.5)
    for sd in rng.choice([0, 0.1, 0.5, 1, 2], (60, 3))[:, group]:
        free, factor = made.under(sd)
        assert sorted(free) == np.flatnonzero(sd).tolist()
        whole = x[:, free].T @ x[:, free] + np.diag(1.5 / sd[free] ** 2)
        np.testing.assert_allclose(np.tril(factor) @ np.tril(factor).T, whole, atol=1e-9)
