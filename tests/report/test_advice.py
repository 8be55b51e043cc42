"""Bare `ship` gives the report's answer, or none."""

import shlex

import numpy as np
import pytest
from msgspec.structs import replace

from stream import Experiment, InputError, Learner
from stream.analysis.analysis import analyse
from stream.analysis.result import ContextPlan, ContextRule, Estimate, Report
from stream.control.advice import advised
from stream.experiment.actions import Ship
from stream.experiment.shipping import ContextLayout
from stream.records.trials import Trials
from tests.support.tables import DAY_MS, START_MS, every_cell, tally

BEST, CONTROL, MOBILE = ({"title": name} for name in ("it's new", "plain", "short"))
PLAN = ContextPlan([ContextRule({"device": "mobile"}, MOBILE, 0.4), ContextRule({}, BEST, 0.6)], Estimate(1, 0, 2), 0)
BY_CONTEXT = Ship(BEST, (ContextLayout({"device": "mobile"}, MOBILE),))


def report(decision, plan=PLAN):
    fields = {"best": BEST, "control": CONTROL, "expected_loss": 0.02, "verdict": "Its reason."}
    return Report(experiment="page", impressions=9, conversions=1, decision=decision, context_plan=plan, **fields)


@pytest.mark.parametrize(
    ("decision", "action"), [("ship", Ship(BEST)), ("ship_by_context", BY_CONTEXT), ("keep_control", Ship(CONTROL))]
)
def test_it_ships_what_the_report_advises(decision, action):
    assert advised(report(decision)) == (action, [])


@pytest.mark.parametrize(
    ("decision", "named"), [("keep_going", "it's new"), ("no_difference", "plain"), ("fix_data", "plain")]
)
def test_otherwise_it_gives_the_reason_and_a_command(decision, named):
    with pytest.raises(InputError, match="Its reason") as refusal:
        advised(report(decision))
    assert shlex.split(str(refusal.value).rpartition(": ")[2]) == ["mvt-stream", "ship", "page", f"title={named}"]


def test_by_context_needs_a_plan_from_sound_data_but_no_verdict():
    action, (note,) = advised(report("keep_going"), by_context=True)
    assert action == BY_CONTEXT and "Its reason" in note
    for unfit, message in ((report("fix_data"), "Its reason"), (report("ship", None), "has no plan, since")):
        with pytest.raises(InputError, match=message):
            advised(unfit, by_context=True)


DEVICES = Experiment(name="page", window="1h", slots={"v": ["a", "b"]}, context={"device": ["phone", "desk", "tv"]})
CELLS = every_cell(DEVICES)
PREFERRED = (CELLS[:, 0] == 2) == (CELLS[:, 1] == 1)  # phones prefer b, and the others a


def days(first, end, cells=slice(None), drift=0.0):
    rng, score = np.random.default_rng(first), (0.2 * PREFERRED + drift * (CELLS[:, 1] == 1))[cells]
    return [tally(rng, CELLS[cells], 9_000, score, period=START_MS + day * DAY_MS) for day in range(first, end)]


def report_of(learner, parts):
    snapshot = learner.snapshot()
    return analyse(snapshot.experiment, snapshot.catalog, Trials.merged(parts), snapshot.summary)


@pytest.mark.parametrize(("ran", "decision"), [(8, "ship_by_context"), (1, "keep_going")])
def test_trials_while_shipped_are_counted_and_move_no_verdict(ran, decision):
    learner = Learner(DEVICES)
    before = report_of(learner, days(0, ran))
    learner.advance(START_MS + ran * DAY_MS)
    learner.ship(before.context_plan.rules)
    parts = days(0, ran) + days(ran, 30, PREFERRED, drift=-0.3)
    learner.advance(START_MS + 30 * DAY_MS)
    for _ in ("shipped", "undone"):
        after = report_of(learner, parts)
        assert (after.decision, after.change, after.context_plan) == (decision, None, before.context_plan)
        assert after.impressions == sum(each.impressions for each in after.variants) > before.impressions
        learner.ship(None)
    assert report_of(learner, parts + days(30, 38)).decision == "ship_by_context"


@pytest.mark.parametrize("context", [{"device": ["phone"]}, {}])
def test_what_it_advises_can_be_shipped_after_context_values_are_removed(context):
    learner = Learner(DEVICES)
    learner.apply(replace(DEVICES, context=context))
    plan = report_of(learner, days(0, 8)).context_plan
    assert learner.ship(plan.rules) if context else plan is None
