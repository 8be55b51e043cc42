"""A small seeded cut of tests/bench/report_calibration.py, on the hardest of its scenes."""

import numpy as np

from stream.analysis.lift import holdout_lift
from stream.experiment.arm import Arm
from stream.records.trials import Trials
from tests.bench.report_calibration import SCENES, averaged, with_differences, with_no_differences


def test_equal_layouts_seldom_differ_when_looked_at_daily():
    runs = [with_no_differences(SCENES["Both"], seed) for seed in range(16)]
    # At a true rate of 5%, four or more in 16 has a chance below 1%.
    assert sum(run["Layouts differ, at any look"] for run in runs) < 4


def test_intervals_cover_and_real_differences_are_found():
    found = averaged([with_differences(SCENES["Both"], seed) for seed in range(24)])
    # Two and a half standard errors below 95%, were a run's three looks only one.
    assert min(share for name, share in found.items() if name.endswith("covered")) > 0.84
    assert found["A winner by day 14"] > 0.8


def test_the_holdouts_interval_holds_at_every_look():
    rng, days, runs = np.random.default_rng(0), 60, 200
    period, arm = np.repeat(-1 - np.arange(days), 2), np.tile([Arm.BANDIT, Arm.HOLDOUT], days)
    shown, missed = np.tile([9_000, 1_000], days), 0
    for _ in range(runs):
        won = rng.binomial(shown, np.repeat(rng.uniform(0.02, 0.08, days), 2) * np.tile([1.1, 1], days))
        tallies = Trials(period, arm, np.ones((2 * days, 1), np.uint16), shown, won)
        looks = [holdout_lift(tallies[: 2 * day], 1.0).lift for day in range(1, days + 1)]
        missed += not all(look.low <= 0.1 <= look.high for look in looks)
        assert looks[-1].high - looks[-1].low < 0.15
    assert missed <= 0.05 * runs
