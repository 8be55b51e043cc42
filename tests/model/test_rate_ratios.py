"""Rate ratios against the control, and what is concluded from them."""

import numpy as np
import pytest
import statsmodels.api as sm

from stream.experiment.catalog import Catalog
from stream.model.breaches import Block, Breaches, bounds_of
from stream.model.guardrails import check_guardrails
from stream.model.rate_ratios import Cells, RateRatios
from stream.records.trials import Trials
from tests.support.guarded_site import START_MS, Page


def trials(codes, happened):
    ones = np.ones(len(codes), np.int64)
    bits = {"metrics": happened.astype(np.uint32), "observed": ones.astype(np.uint32)}
    return Trials(START_MS + 3_600 * np.arange(len(codes)), ones, codes.astype(np.uint16), ones, 0 * ones, **bits)


def test_the_fit_agrees_with_statsmodels():
    rng = np.random.default_rng(0)
    period = rng.integers(4, size=300)
    codes = np.column_stack([1 + rng.binomial(2, (period + 1) / 5), rng.integers(1, 3, 300)]).astype(np.uint16)
    events = rng.poisson(10 * (period + 1) * np.array([0, 1, 3, 0.5])[codes[:, 0]] * codes[:, 1])
    fit = RateRatios(Cells.of(period, codes, np.full(300, 1_000), events), np.array([1, 1], np.uint16))
    design = np.column_stack([codes[:, 0] == 2, codes[:, 0] == 3, codes[:, 1] == 2, np.eye(4)[period]]).astype(float)
    peer = sm.GLM(events, design, sm.families.Poisson()).fit()
    contrast = np.array([1, 0, 1, 0, 0, 0, 0])
    expected = contrast @ peer.params, contrast @ peer.cov_params() @ contrast
    assert fit.of_layout(np.array([2, 2], np.uint16)) == pytest.approx(expected, rel=0.01)


def test_on_the_bound_evidence_reaches_twenty_in_under_one_run_of_twenty():
    """Ville's inequality, with 9 variants in each run. That some come near shows that the test is not idle."""
    experiment = Page(sizes=(4, 4, 4)).experiment()
    catalog, highest = Catalog.of(experiment), []
    for seed in range(40):
        rng, breaches, seen = np.random.default_rng(seed), Breaches(*bounds_of(experiment)), []
        breaches.count_from({column: np.zeros(5, np.int64) for column in range(3)})
        for _ in range(8):
            codes = rng.integers(1, 5, (2_000, 3))
            block = Block.of(trials(codes, rng.random(2_000) < 0.02 * 1.2 ** (codes > 1).sum(axis=1)))
            breaches.learn(block, catalog, catalog.encode(experiment.control))
            seen.append([breaches.evidence(column)[2:] for column in range(3)])
        highest += np.max(seen, axis=0).ravel().tolist()
    assert np.mean(np.array(highest) >= 20) < 0.05 < np.mean(np.array(highest) >= 2)


def test_a_layout_holds_breaks_or_cannot_be_told():
    experiment, rng = Page(sizes=(4, 2)).experiment(), np.random.default_rng(0)
    codes = rng.integers(1, [4, 3], (100_000, 2))
    seen = trials(codes, rng.random(len(codes)) < 0.05 * np.array([0, 1, 3, 1.2])[codes[:, 0]])
    layouts = np.array([[1, 1], [1, 2], [2, 1], [3, 1], [4, 1]], np.uint16)

    def verdicts(rows):
        return [check.verdict for (check,) in check_guardrails(experiment, Catalog.of(experiment), rows, layouts)]

    assert verdicts(seen) == verdicts(Trials.merged([seen])) == ["holds", "holds", "breaks", "unknown", "unknown"]
    assert verdicts(seen[:30]) == verdicts(seen[:0]) == ["holds", *["unknown"] * 4]
