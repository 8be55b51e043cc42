"""What a policy serves once variants are withdrawn, and while the guardrails need the control."""

from collections import Counter

import numpy as np
import pytest

from stream import Policy
from stream.errors import InputError
from stream.records.withdrawals import ControlTraffic, Withdrawal
from tests.support.events import LAYOUT, experiment
from tests.support.snapshots import snapshot_of

VISITORS = range(4_000)
GONE = {"title": "urgent", "image": "people"}


def policy(gone=GONE, traffic=None, shipped=None, sd=1.0, seed=0, **fields):
    page = experiment(control=LAYOUT, guardrails={"error": {"at_most": "+20%"}}, **fields)
    withdrawn = tuple(Withdrawal(slot, name, "error", "at most +20%", 3.0, 0) for slot, name in gone.items())
    own = {"withdrawn": withdrawn, "control_traffic": traffic or ControlTraffic(), "shipped": shipped}
    return Policy(snapshot_of(page, seed, sd=sd, **own))


def shown(policy, exclude=None, arm=None):
    decisions = policy.decide_many(VISITORS, exclude=exclude)
    assert [each.layout for each in decisions[:50]] == [policy.decide(n, None, exclude).layout for n in range(50)]
    return Counter(" ".join(each.layout.values()) for each in decisions if arm in (None, each.arm))


def test_no_arm_and_no_best_layout_has_a_withdrawn_variant():
    assert shown(policy(holdout={"share": 0.5})).keys() == {"plain none", "plain product"}
    assert {policy(seed=seed).best()["image"] for seed in range(20)} == {"none", "product"}


def test_a_holdout_takes_the_controls_variant_or_else_the_whole_control():
    holdout, gone = {"share": 0.5, "layout": GONE}, {"image": "people"}
    assert shown(policy(gone, holdout=holdout), arm="holdout").keys() == {"urgent none"}
    forbid = [{"title": "urgent", "image": "none"}]
    assert shown(policy(gone, holdout=holdout, forbid=forbid), arm="holdout").keys() == {"plain none"}


def test_exclusions_bring_back_only_the_variant_without_which_there_is_no_layout():
    assert shown(policy(), {"image": ["people", "none"]}).keys() == {"plain product"}
    assert shown(policy(), {"image": ["product", "none"]}).keys() == {"plain people"}
    ruled = policy(forbid=[{"title": "plain", "image": "product"}])
    assert shown(ruled, {"image": ["none", "people"]}).keys() == {"urgent product"}
    with pytest.raises(InputError, match="no variant is left"):
        policy().decide(exclude={"title": ["plain", "urgent"]})


def test_an_exclusion_does_not_lead_from_a_shipped_layout_to_a_withdrawn_variant():
    for seed in range(8):
        shipped = policy(shipped={"title": "urgent", "image": "none"}, seed=seed)
        assert shown(shipped, {"image": ["none"]}).keys() == {"urgent product"}


def test_the_control_gets_its_shares_and_propensities_include_them():
    seed = next(seed for seed in range(99) if policy({}, seed=seed).best() == GONE)
    traffic = ControlTraffic(0.1, {"title": 0.5, "image": 0.2})
    comparing = policy({}, traffic, sd=0, seed=seed, propensities=True)
    counts = shown(comparing)
    assert counts["urgent people"] / len(VISITORS) == pytest.approx(0.9 * 0.5 * 0.8, abs=0.03)
    assert counts["plain people"] / len(VISITORS) == pytest.approx(0.9 * 0.5 * 0.8, abs=0.03)
    assert counts["plain none"] / len(VISITORS) == pytest.approx(0.1 + 0.9 * 0.5 * 0.2, abs=0.03)
    decisions = comparing.decide_many(VISITORS[:100])
    frequencies = [counts[" ".join(each.layout.values())] / len(VISITORS) for each in decisions]
    assert np.allclose([each.propensity for each in decisions], frequencies, atol=0.04)
    assert not [layout for layout in shown(comparing, {"title": ["plain"]}) if "plain" in layout]


def test_a_swap_that_a_rule_forbids_gives_the_whole_control_or_is_not_made():
    ruled = policy({}, ControlTraffic(0, {"title": 0.5}), forbid=[{"title": "plain", "image": "people"}])
    assert shown(ruled, {"image": ["none", "product"]}).keys() == {"urgent people"}
    assert "plain people" not in shown(ruled)
    unswapped = policy({}, forbid=[{"title": "plain", "image": "people"}])
    pairs = zip(unswapped.decide_many(VISITORS), ruled.decide_many(VISITORS), strict=True)
    assert {tuple(now.layout.values()) for was, now in pairs if was.layout == GONE} == {
        ("urgent", "people"),
        ("plain", "none"),
    }
