"""A past test counts once, in whatever form it is imported again."""

import numpy as np
import pytest
from msgspec.structs import replace

from stream import Learner
from stream.errors import InputError
from stream.experiment.durations import DAY_MS
from stream.records.trials import Trials
from tests.support.events import T0, experiment

PAGE = experiment(slots={"title": ["a", "b"], "image": ["x", "y"]}, context={"device": ["mobile", "desktop"]})


def past_test(seed, rows=20_000, days=10, rate=0.05):
    """One row for each visitor."""
    rng = np.random.default_rng(seed)
    time_ms, codes = T0 - DAY_MS * rng.integers(1, 1 + days, rows), rng.integers(1, 3, (rows, 3), np.uint16)
    return Trials.counted(time_ms, codes, np.ones(rows, np.int64), (rng.random(rows) < rate).astype(np.int64))


FIRST = past_test(0)
LATER = replace(past_test(1), time_ms=FIRST.time_ms + 10 * DAY_MS)


@pytest.mark.parametrize(
    ("again", "words"),
    [
        (replace(FIRST, time_ms=0 * FIRST.time_ms), "as many impressions"),
        (past_test(0, rate=0.3), "as many impressions"),
        (FIRST.with_codes(FIRST.codes[:, :2]), "as many impressions"),
        (Trials.concatenated([FIRST[FIRST.time_ms > T0 - 3 * DAY_MS], LATER]), "repeats periods"),
    ],
    ids=["no dates", "another outcome", "no context", "two days in common"],
)
def test_the_same_visitors_in_another_form_are_refused(again, words):
    learner = Learner(PAGE)
    assert learner.warm_start(FIRST)
    with pytest.raises(InputError, match=words):
        learner.warm_start(again)
    assert not learner.warm_start(FIRST)
    assert learner.counts.imported == 20_000


@pytest.mark.parametrize("rows", [10, 100, 1_000, 20_000])
def test_other_visitors_of_the_same_days_are_taken(rows):
    learner = Learner(PAGE)
    assert all(learner.warm_start(past_test(seed, rows)) for seed in range(8))


def test_two_tests_of_the_same_planned_size_are_taken():
    learner, codes = Learner(PAGE), np.array([[1, 1], [1, 2], [2, 1], [2, 2]], np.uint16)
    for conversions in ([251, 148, 103, 37], [262, 161, 94, 45]):
        planned = np.array([5_000, 3_000, 2_000, 1_000])
        assert learner.warm_start(Trials.counted(np.zeros(4, np.int64), codes, planned, np.array(conversions)))
