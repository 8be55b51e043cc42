import itertools

import numpy as np
import pytest
import statsmodels.api as sm
from msgspec.structs import replace
from scipy.stats import chi2

from stream.analysis.analysis import analyse
from stream.analysis.fits import Fits
from stream.analysis.tallies import Tallies
from stream.experiment.catalog import Catalog
from stream.experiment.goal import Goal
from stream.records.trials import Trials
from stream.simulate.worlds import page
from tests.support.tables import every_cell, tally


def reference(tallies, terms):
    """The deviance and rank of a probit GLM with a column for each period and each combination in `terms`."""
    groups = [tallies.period[:, None], *(tallies.codes[:, term] for term in terms)]
    numbers = [np.unique(group, axis=0, return_inverse=True)[1].ravel() for group in groups]
    dummies = np.hstack([np.eye(number.max() + 1)[number] for number in numbers])
    rank = np.linalg.matrix_rank(dummies)
    outcome = np.column_stack([tallies.conversions, tallies.impressions - tallies.conversions])
    family = sm.families.Binomial(sm.families.links.Probit())
    return sm.GLM(outcome, np.linalg.svd(dummies, full_matrices=False)[0][:, :rank], family).fit().deviance, rank


@pytest.mark.parametrize("design", ["full", "a pair never shown", "a variant with a period to itself", "a pair unsold"])
def test_they_agree_with_statsmodels(design):
    experiment, rng = page(3, 3, 2, devices=2), np.random.default_rng(2)
    cells = np.tile(every_cell(experiment), (3, 1))
    period = np.repeat([-1, -2, -3], len(cells) // 3)
    corner = (cells[:, 0] == 1) & (cells[:, 1] == 1)
    score = 0.1 * period + 0.05 * cells[:, 0] + corner * (-9 if design == "a pair unsold" else 0.1)
    tallies = tally(rng, cells, rng.integers(100, 2_000, len(cells)), score, base=0.1, period=period)
    if design == "a pair never shown":
        tallies = tallies[~corner]
    if design == "a variant with a period to itself":
        tallies = tallies[(cells[:, 0] == 3) == (period == -3)]

    report = analyse(experiment, Catalog.of(experiment), Trials.merged([tallies]))

    mains, by_context = [[0], [1], [2], [3]], [[slot, 3] for slot in range(3)]
    pairs = [list(pair) for pair in itertools.combinations(range(3), 2)]
    whole = mains + pairs + by_context
    models = {"pairs": (mains + by_context, whole), "context": (mains + pairs, whole)}
    for name, terms in (models | {"triples": (whole, [*whole, [0, 1, 2]])}).items():
        (deviance, rank), (less_deviance, more_rank) = (reference(tallies, model) for model in terms)
        test = report.tests[name]
        assert test.degrees_of_freedom == more_rank - rank
        assert test.statistic == pytest.approx(deviance - less_deviance, abs=1e-3)
        assert test.p_value == pytest.approx(chi2.sf(deviance - less_deviance, more_rank - rank), rel=1e-3)
    assert report.interactions_p_value == report.tests["pairs"].p_value


@pytest.mark.parametrize(("rows", "impressions"), [(slice(None), 20), (slice(3), 10_000)])
def test_too_little_data_is_said(rows, impressions):
    experiment = page(2, 2)
    tallies = tally(np.random.default_rng(0), every_cell(experiment)[rows], impressions)
    report = analyse(experiment, Catalog.of(experiment), tallies)
    assert report.interactions_p_value is None
    assert report.tests["pairs"].note.startswith("too little data")


def thin_traffic(seed, visits=1, sigma=0.0, pair=0.0):
    """As a bandit leaves it: a few layouts have most visitors. Returns the tests."""
    experiment, rng = replace(page(3, 3, 2, devices=2), goal=Goal(value=sigma > 0)), np.random.default_rng(seed)
    cells = every_cell(experiment)
    shares = 0.25 ** cells[:, :3].sum(axis=1)
    codes = cells[rng.choice(len(cells), 12_000 // visits, p=shares / shares.sum())]
    score = 0.1 * codes[:, 0] + pair * ((codes[:, 0] == 1) == (codes[:, 1] == 1))
    score = np.repeat(score + (visits > 1) * rng.normal(size=len(codes)), visits)
    trials = tally(rng, np.repeat(codes, visits, axis=0), 1, score, base=0.03)
    value = trials.conversions * rng.lognormal(0, sigma, len(trials))
    trials = replace(trials, visitor=1 + np.arange(len(trials), dtype=np.uint32) // visits, value=value)
    return Fits.of(experiment, Catalog.of(experiment), Tallies.of([trials], 4)).ratio_tests()


@pytest.mark.parametrize("kind", [{}, {"visits": 6}, {"sigma": 1.5}], ids=["rate", "repeat visitors", "heavy tail"])
def test_p_values_of_true_nulls_are_near_uniform_on_thin_traffic(kind):
    p_values = np.array([test.p_value for seed in range(40) for test in thin_traffic(seed, **kind).values()])
    assert (p_values < 0.05).mean() <= 0.075
    assert 0.4 < p_values.mean() < 0.62


@pytest.mark.parametrize("kind", [{}, {"visits": 6}, {"sigma": 1.0}], ids=["rate", "repeat visitors", "heavy tail"])
def test_a_real_pair_is_found_on_thin_traffic(kind):
    assert thin_traffic(0, pair=0.5, **kind)["pairs"].p_value < 0.01


@pytest.mark.parametrize("seed", [*range(24), 1185])  # the last has a Hessian that rounding made indefinite
def test_any_ragged_table_gets_the_rank_of_its_design_and_a_p_value(seed):
    rng = np.random.default_rng(seed)
    experiment = replace(page(*rng.integers(1, 5, 3).tolist(), devices=2), goal=Goal(value=seed % 3 == 0))
    cells = every_cell(experiment)
    codes = cells[rng.integers(len(cells), size=rng.integers(2, 3 * len(cells)))]
    codes[rng.random(len(codes)) < 0.1, 3] = 0
    shown, score = 10 ** rng.integers(0, 8, len(codes)), rng.choice([0, 0, 0.3, -9, 9], 5)[codes[:, 0]]
    rows = tally(rng, codes, shown, score, period=-rng.integers(1, 3, len(codes)))
    rows = replace(rows, value=rows.conversions * rng.normal(5, 9, len(codes)))
    fits = Fits.of(experiment, Catalog.of(experiment), Tallies.of([rows], 4))
    if fits.goal is None:
        assert analyse(experiment, Catalog.of(experiment), rows).tests["pairs"].note == "too little data"
        return

    def rank(terms):
        data = fits.goal.outcomes
        seen = data.cells[data.cell].astype(int)
        numbers = [seen[:, term] @ 5 ** np.arange(len(term)) * seen[:, term].all(axis=1) for term in terms]
        dummies = [number[:, None] == np.unique(number[number > 0]) for number in (data.period + 1, *numbers)]
        return np.linalg.matrix_rank(np.hstack(dummies).astype(float))

    mains, by_context, pairs = [[0], [1], [2], [3]], [[0, 3], [1, 3], [2, 3]], [[0, 1], [0, 2], [1, 2]]
    whole, tests = rank(mains + pairs + by_context), fits.ratio_tests()
    assert {name: test.degrees_of_freedom for name, test in tests.items()} == {
        "pairs": whole - rank(mains + by_context),
        "triples": rank([*mains, *pairs, *by_context, [0, 1, 2]]) - whole,
        "context": whole - rank(mains + pairs),
    }
    assert all(test.note or 0 <= test.p_value <= 1 for test in tests.values())
