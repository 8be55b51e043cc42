"""The report, when visitors keep the pages of earlier days."""

import numpy as np
import pytest
from msgspec.structs import replace

from stream import Experiment
from stream.analysis.analysis import analyse
from stream.analysis.decision_ages import DecisionAges
from stream.experiment.catalog import Catalog
from stream.records.trials import PERIOD_MS, Trials
from tests.support.tables import START_MS


def trials_of(hours, snapshots, codes=None, conversions=None):
    ones = np.ones(len(hours), np.int64)
    codes, conversions = (ones if each is None else each.astype(np.int64) for each in (codes, conversions))
    trials = Trials.counted(START_MS + np.array(hours) * PERIOD_MS, codes[:, None].astype(np.uint16), ones, conversions)
    return replace(trials, snapshot=np.array(snapshots, np.uint32))


@pytest.mark.parametrize("page_rows", [1, 3, 9])
def test_a_decision_ages_from_the_hour_in_which_a_later_snapshot_was_first_seen(page_rows):
    trials, ages = trials_of([0, 9, 10, 11, 12, 33, 34, 106, 106], [5, 5, 7, 5, 5, 0, 5, 5, 7]), DecisionAges()
    pages = [trials[at : at + page_rows] for at in range(0, len(trials), page_rows)]
    found = [np.zeros(len(page)) if (own := ages.of(page)) is None else own for page in pages]
    assert np.concatenate(found).tolist() == [0, 0, 0, 0, 1, 0, 2, 3, 0]


@pytest.mark.parametrize("context", [{}, {"basket": "number"}], ids=["summed", "screened"])
def test_keen_visitors_on_old_pages_do_not_make_those_pages_look_better(context):
    """The two variants are equal. New visitors now mostly get b, while those who return convert twice as often."""
    page = Experiment.from_dict({"name": "p", "window": "1h", "slots": {"s": ["a", "b"]}, "context": context})
    rng = np.random.default_rng(0)
    hours = np.sort(rng.integers(48, size=60_000))
    kept = (hours >= 12) & (rng.random(len(hours)) < 0.4)
    saw_b = rng.random(len(hours)) < np.where(kept | (hours < 6), 0.5, 0.9)
    trials = trials_of(hours, np.where(kept, 1, 1 + hours), 1 + saw_b, rng.random(len(hours)) < 0.05 * (1 + kept))
    catalog = Catalog.of(page)
    trials = trials.with_codes(catalog.padded(trials.codes))
    report = analyse(page, catalog, trials)
    assert not report.layouts_differ
    assert ([each.key for each in report.context_keys], report.impressions) == (list(context), 60_000)
    assert context or "context" not in report.tests
    assert analyse(page, catalog, replace(trials, snapshot=None)).layouts_differ
