"""Rate ratios against the control, and what is concluded from them."""

import numpy as np
import pytest
import statsmodels.api as sm

from stream.experiment.catalog import Catalog
from stream.model.breaches import Breaches, TrialBlock, bounds_of
from stream.model.rate_ratios import Cells, RateRatios
from stream.records.trials import Trials
from tests.support.guarded_site import START_MS, Page


def trials(codes, happened):
    ones = np.ones(len(codes), np.int64)
    bits = {"metrics": happened.astype(np.uint32), "observed": ones.astype(np.uint32)}
    return Trials(START_MS + 3_600 * np.arange(len(codes)), ones, codes.astype(np.uint16), ones, 0 * ones, **bits)


def test_the_fit_agrees_with_statsmodels():
    rng = np.random.default_rng(0)
    period = np.arange(300) // 75
    codes = np.column_stack([1 + rng.binomial(2, (period + 1) / 5), rng.integers(1, 3, 300)]).astype(np.uint16)
    events = rng.poisson(10 * (period + 1) * np.array([0, 1, 3, 0.5])[codes[:, 0]] * codes[:, 1])
    fit = RateRatios(Cells(period, codes, np.full(300, 1_000.0), events.astype(float)), np.array([1, 1], np.uint16))
    design = np.column_stack([codes[:, 0] == 2, codes[:, 0] == 3, codes[:, 1] == 2, np.eye(4)[period]]).astype(float)
    peer = sm.GLM(events, design, sm.families.Poisson()).fit()
    assert [*fit.effects(0, 5), *fit.effects(1, 3)] == pytest.approx(
        [0, 0, *peer.params[:2], 0, 0, 0, peer.params[2]], abs=0.005
    )


def test_on_the_bound_evidence_reaches_twenty_in_under_one_run_of_twenty():
    """Ville's inequality, with 9 variants in each run. That some come near shows that the test is not idle."""
    experiment = Page(sizes=(4, 4, 4)).experiment()
    catalog, highest = Catalog.of(experiment), []
    for seed in range(40):
        rng, breaches, seen = np.random.default_rng(seed), Breaches(*bounds_of(experiment)), []
        breaches.count_from({column: np.zeros(5, np.int64) for column in range(3)})
        for _ in range(8):
            codes = rng.integers(1, 5, (2_000, 3))
            block = TrialBlock.of(trials(codes, rng.random(2_000) < 0.02 * 1.2 ** (codes > 1).sum(axis=1)))
            breaches.learn(block, catalog, catalog.encode(experiment.control))
            seen.append([breaches.evidence(column)[2:] for column in range(3)])
        highest += np.max(seen, axis=0).ravel().tolist()
    assert np.mean(np.array(highest) >= 20) < 0.05 < np.mean(np.array(highest) >= 2)


def test_a_harmful_variant_is_found_among_more_than_can_have_an_effect_each():
    experiment, rng = Page(sizes=(400, 2)).experiment(), np.random.default_rng(0)
    catalog, breaches = Catalog.of(experiment), Breaches(*bounds_of(experiment))
    shown = np.where(rng.random(8_000) < 0.5, rng.choice([1, 300], 8_000), rng.integers(1, 401, 8_000))
    codes = np.column_stack([shown, rng.integers(1, 3, 8_000)])
    breaches.count_from({0: np.zeros(401, np.int64)})
    block = TrialBlock.of(trials(codes, rng.random(8_000) < np.where(shown == 300, 0.15, 0.05)))
    breaches.learn(block, catalog, catalog.encode(experiment.control))
    assert np.flatnonzero(breaches.evidence(0) > 400 * 20).tolist() == [300]
