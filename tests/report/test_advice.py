"""Bare `ship` gives the report's answer, or none."""

import shlex

import pytest

from stream import InputError
from stream.analysis.result import ContextPlan, ContextRule, Estimate, Report
from stream.control.advice import advised
from stream.experiment.revisions import Ship
from stream.experiment.shipping import ContextLayout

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
