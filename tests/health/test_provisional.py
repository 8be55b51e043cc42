"""The figures from open windows."""

import pytest
from msgspec.structs import replace

from stream import Experiment, Learner, Policy, Snapshot
from stream.analysis.analysis import analyse
from stream.analysis.provisional import provisional
from stream.analysis.result import OpenArm, OpenVariant
from stream.experiment.file import ModelSettings
from stream.experiment.goal import Goal
from stream.report.page import render_page
from stream.report.terminal import print_report
from tests.support.events import T0, conversion, impression

WEEK = Experiment(name="page", window="7d", slots={"v": ["a", "b", "c"]}, control={"v": "a"})


def first_day(experiment):
    """4% buy for 50 with a, and 8% with b."""
    learner = Learner(experiment)
    learner.add(
        (impression(n, T0 + n, layout={"v": "ab"[n % 2]}, arm=("holdout", "bandit")[n % 2]) for n in range(4_000)),
        (conversion(n, T0 + n + 1_000, value=50) for n in range(4_000) if n // 2 % 25 <= n % 2),
    )
    learner.advance(T0 + 86_400_000)
    return learner


def figures_of(learner):
    snapshot = Snapshot.from_bytes(learner.snapshot().to_bytes())
    return provisional(snapshot, Policy(snapshot).best())


@pytest.mark.parametrize("preset", ["adaptive", "paper"])
def test_open_windows_are_counted_unless_they_are_ignored(preset):
    learner = first_day(replace(WEEK, model=ModelSettings(preset)))
    figures = figures_of(learner)
    assert figures.arms == [OpenArm("bandit", 2_000, 160), OpenArm("holdout", 2_000, 80)]
    counts = {"a": (2_000, 80), "b": (2_000, 160), "c": (0, 0)}
    assert figures.variants == [OpenVariant("v", variant, *own) for variant, own in counts.items()]
    learner.ignore(T0, T0 + 1_000)
    assert (figures_of(learner).impressions, figures_of(learner).conversions) == (3_000, 180)
    learner.advance(T0 + 8 * 86_400_000)
    assert figures_of(learner) is None


def test_the_leader_has_its_value_and_lift():
    figures = figures_of(first_day(replace(WEEK, goal=Goal(value=True), context={"device": ["mobile", "desktop"]})))
    assert figures.leader == {"v": "b"}
    assert (figures.leader_rate, figures.leader_value) == pytest.approx((0.08, 4), rel=0.2)
    assert figures.lift_over_control == pytest.approx(1, abs=0.3)


def test_they_are_shown_as_provisional_and_make_no_verdict(capsys):
    learner = first_day(WEEK)
    report = analyse(WEEK, learner.catalog, learner.trials(), learner.snapshot().summary)
    report = replace(report, provisional=figures_of(learner))
    assert (report.decision, report.winner) == ("keep_going", False)
    print_report(report)
    text = capsys.readouterr().out
    for shown in (" ".join(text.split()), render_page(report)):
        assert all(words in shown for words in ("Provisional", "8.00%", "favours v = b", "is no verdict"))
