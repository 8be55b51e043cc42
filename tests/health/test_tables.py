"""The health checks that a table allows, and the test behind the checks of shares."""

import numpy as np
import pytest

from stream import Experiment, read_table
from stream.analysis.analysis import analyse
from stream.experiment.catalog import Catalog
from stream.experiment.file import Holdout
from stream.health.imbalance import find_imbalance

TWO = Experiment(name="two", window="1h", slots={"v": ["a", "b"]}, holdout=Holdout(0.5, {"v": "a"}))


def report_on(tmp_path, days, period="2027-01-{:02}"):
    """Each day is the holdout's and the bandit's impressions, and the conversions of each."""
    rows = [
        f"{period.format(day)},{arm},{variant},{shown},{min(won, shown)}"
        for day, (held, bandit, won) in enumerate(days, 1)
        for arm, variant, shown in (("holdout", "a", held), ("bandit", "b", bandit))
        if shown
    ]
    (path := tmp_path / "table.csv").write_text("\n".join(["period,arm,v,impressions,conversions", *rows]))
    catalog = Catalog.of(TWO)
    report = analyse(TWO, catalog, read_table(path, catalog))
    return report, {each.check: each for each in report.health if not each.ok}


@pytest.mark.parametrize("period", ["2027-01-{:02}", "week {}"])
def test_an_arm_that_loses_impressions_withholds_the_verdict(tmp_path, period):
    report, failed = report_on(tmp_path, [(10_000, 8_000, 300)] * 14, period)
    assert (report.decision, list(failed)) == ("fix_data", ["holdout_share"])
    assert "has 55.6% of the impressions" in report.verdict and "should have 50.0%" in report.verdict


def test_a_loss_on_a_few_days_is_dated(tmp_path):
    _, failed = report_on(tmp_path, [(5_000, 5_000, 150)] * 9 + [(5_000, 3_500, 150)] * 2 + [(5_000, 5_000, 150)] * 3)
    assert "from 2027-01-10T00:00:00Z to 2027-01-12T00:00:00Z" in failed["holdout_share"].detail


@pytest.mark.parametrize(
    ("days", "warnings"),
    [
        ([(1_000_000, 990_000, 30_000)] * 14, []),  # certain, but too small to matter
        ([(0, 10_000, 300)] * 3 + [(5_000, 5_000, 150)] * 7 + [(0, 10_000, 300)] * 3, []),  # added, then shipped
        ([(1_000, 9_000, 150)] * 4 + [(5_000, 5_000, 150)] * 7, ["holdout_share"]),  # the share was raised
        ([(5_000, 5_000, won) for won in (150, 150, 0, 0, 150)], ["no_conversions"]),
    ],
)
def test_what_a_table_may_have_and_still_get_a_verdict(tmp_path, days, warnings):
    report, failed = report_on(tmp_path, days)
    assert report.decision != "fix_data" and list(failed) == warnings


def test_the_test_holds_at_every_look_and_finds_a_loss():
    rng, information = np.random.default_rng(0), np.full((10, 4), 700.0)

    def ever_found(shift):
        excess = rng.normal(0, information**0.5) + shift * information * [1, 0, 0, 0]
        return any(find_imbalance(excess[:n], information[:n], information[:n]) for n in range(1, 11))

    assert sum(ever_found(0) for _ in range(200)) <= 2
    assert all(ever_found(-0.1) for _ in range(20))
