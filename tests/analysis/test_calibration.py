"""A small seeded cut of tests/bench/report_calibration.py, and intervals that are looked at every day."""

import numpy as np

from stream.analysis.analysis import analyse
from stream.analysis.lift import holdout_lift
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.records.trials import Trials
from stream.simulate.worlds import page
from tests.bench.report_calibration import CASES, averaged, with_differences, with_no_differences
from tests.support.orders import shop


def test_equal_layouts_seldom_differ_when_looked_at_daily():
    """With the most extreme repeat visitors. At a false-winner rate of 15%, this would pass one time in seventy."""
    case = CASES["Extreme repeat visitors"]._replace(page=page(3, 2))
    runs = [with_no_differences(case, seed, days=8) for seed in range(60)]
    assert sum(run["A winner, or layouts differ, at any look"] for run in runs) <= 3
    assert sum(run["Best rate or value covered"] for run in runs) >= 54


def test_intervals_cover_and_following_the_verdict_loses_little():
    found = averaged([with_differences(CASES["Both"]._replace(page=page(3, 2, 2)), seed) for seed in range(24)])
    assert min(share for name, share in found.items() if "covered" in name) > 0.87
    assert found["A verdict"] > 0.15 and found["Loss from following the verdict"] < 0.015


def test_a_change_on_a_bandits_traffic_is_not_taken_for_a_weekly_pattern():
    """In this run the other weekdays have few trials of some variants, and their noise looks like a pattern."""
    report = CASES["Change of winner"].traffic(7, 3).live(14).report()
    assert "2027-01-10" < report.change.since < "2027-01-12"


def test_the_lift_over_the_control_holds_at_every_look():
    """Intervals for one look would miss at some look in about a quarter of these runs."""
    experiment, rng, missed = shop({"v": ["a", "b"]}, goal={}), np.random.default_rng(0), 0
    shown = np.cumsum(np.geomspace(500, 200_000, 12).astype(np.int64))
    for _ in range(40):
        won = np.cumsum(rng.binomial(np.diff(shown, prepend=0)[:, None], [0.05, 0.055]), axis=0)
        tables = (
            Trials.counted(np.zeros(2, int), np.array([[1], [2]], np.uint16), np.full(2, n), k)
            for n, k in zip(shown, won, strict=True)
        )
        reports = [analyse(experiment, Catalog.of(experiment), table) for table in tables]
        lifts = [report.lift_over_control for report in reports if report.best == {"v": "b"}]
        missed += not all(lift.low <= 0.1 <= lift.high for lift in lifts)
    assert missed <= 2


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
