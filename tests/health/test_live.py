"""The learner's health checks, on traffic that the real policy chose."""

import re
import shlex

import pytest
from msgspec.structs import replace

from stream import Experiment, Learner, Snapshot
from stream.errors import InputError
from stream.experiment.file import Holdout
from tests.support.events import T0, alias, conversion, impression
from tests.support.group import Group
from tests.support.health_site import HELD, PAGE, Faults, Habits, Site
from tests.support.tables import START_MS

BY_VISITOR = replace(PAGE, attribution="visitor")


def failed(findings):
    return {check: each.level for check, each in findings.items() if not each.ok}


def advised_span(detail, now_ms):
    words = shlex.split(re.search("`(mvt-stream ignore .*?)`", detail)[1])
    start, end = words[words.index("--from") + 1], words[words.index("--to") + 1]
    return start, now_ms if end == "TIME_OF_THE_FIX" else end


@pytest.mark.parametrize(
    ("experiment", "faults", "check", "words"),
    [
        (PAGE, Faults(lost_b=0.3), "traffic", "v=b has about [23].% fewer"),
        (HELD, Faults(lost_bandit=0.4), "holdout_share", "should have 10.0%.*the bandit arm"),
        (BY_VISITOR, Faults(login_b=0.6), "unmatched", "traffic of v=b.*`alias`"),
    ],
)
def test_a_fault_withholds_the_verdict_until_the_span_it_names_is_ignored(experiment, faults, check, words):
    site = Site(experiment, per_day=12_000, lift_b=0.0)
    site.faults = faults
    report = site.run(1.5).report()
    (found,) = (each for each in report.health if each.check == check)
    assert (report.decision, found.ok, found.withholds) == ("fix_data", False, True)
    assert re.search(words, found.detail) and found.detail in report.verdict

    site.faults = Faults()
    site.learner.ignore(*advised_span(found.detail, site.now_ms))
    assert not failed(site.run(0.5).findings())


def test_a_loss_that_has_ended_is_dated():
    site = Site(lift_b=0.0, per_day=4_000, rate=0.0005).run(2)
    site.faults = Faults(lost_b=0.5)
    site.run(0.5).faults = Faults()
    detail = site.run(2).findings()["traffic"].detail
    assert "from 2027-01-03T00:00:00Z to 2027-01-03T12:00:00Z" in detail
    assert advised_span(detail, None) == ("2027-01-02T21:00:00Z", "2027-01-03T15:00:00Z")


def test_impressions_that_are_sent_twice_are_caught():
    site = Site(lift_b=0.5, per_day=4_000)
    site.faults = Faults(doubled_b=0.5)
    assert site.run(2).findings()["traffic"].level == "fault"


def test_harmless_habits_and_edits_raise_no_fault():
    habits = Habits(loyal=0.5, monitor=True, sticky=True, stale_steps=1, excluded=0.3)
    site, levels = Site(HELD, habits, per_day=4_000), set()
    for edit in ({}, {"holdout": Holdout(0.4, PAGE.control)}, {"forbid": [{"v": "b", "w": "y"}]}):
        site.apply(replace(site.experiment, **edit))
        levels |= {each.level for each in site.run(1).findings().values()}
    site.learner.ship({"v": "b", "w": "x"})
    levels |= {each.level for each in site.run(1).findings().values()}
    assert levels == {"ok", "warning"}
    assert "bots and monitors" in site.findings()["capped"].detail


def test_a_shop_whose_other_buyers_match_nothing_gets_its_verdict():
    site = Site(replace(HELD, attribution="visitor"), Habits(outsiders=1.0, slow=True), lift_b=0.5, per_day=4_000).run(
        8
    )
    report = site.report()
    assert not failed(site.findings())
    assert re.match(r".* \([45]\d\.\d%\) match nothing", site.findings()["unmatched"].detail)
    assert (report.winner, report.best["v"]) == (True, "b")
    assert not any(each.withholds for each in report.health)


def fixed_split(lost=lambda n, time_ms: conversion(f"user {n}", time_ms)):
    """The site splits its traffic evenly. 10% buy with a and 12% with b, but 40% of those have another id."""
    shown, bought = [], []
    for n in range(8_000):
        time_ms, draw = T0 + n * 100, n // 2 * 37 % 250
        shown.append(impression(n, time_ms, layout={"v": "ab"[n % 2]}))
        if draw < (25, 30)[n % 2]:
            bought.append(lost(n, time_ms) if n % 2 and draw < 12 else conversion(n, time_ms))
    return shown, bought


TWO = Experiment(name="page", window="10s", grace="1s", min_duration="0s", slots={"v": ["a", "b"]})


def findings_of(snapshot):
    return {each.check: each for each in snapshot.summary.health}


def test_with_a_fixed_split_unmatched_conversions_are_a_doubt_that_the_file_can_settle():
    learner = Learner(TWO)
    learner.add(*fixed_split())
    learner.advance(T0 + 10**6)
    found = findings_of(learner.snapshot())["unmatched"]
    assert found.level == "doubt" and "192 of 880 conversions (21.8%) match nothing" in found.detail
    assert (found.withholds(has_verdict=False), found.withholds(has_verdict=True)) == (False, True)

    assert "`expect_unmatched = 0.25`" in found.detail
    assert learner.apply(replace(TWO, expect_unmatched=0.25)) == ["expect up to 25% of conversions to match nothing"]
    stored = Snapshot.from_bytes(learner.snapshot().to_bytes())
    assert findings_of(stored)["unmatched"].ok and stored.experiment.expect_unmatched == 0.25
    with pytest.raises(InputError, match="expect_unmatched: must be a share"):
        Experiment(name="page", window="1h", slots=TWO.slots, expect_unmatched=25)


def test_each_experiment_has_only_its_own_events_and_keeps_them_through_a_restart():
    group = Group(TWO, replace(TWO, name="other", context={"device": ["mobile"], "plan": ["free"]}))
    shown, bought = fixed_split(lost=lambda n, time_ms: conversion(f"user {n}", time_ms, experiment="page"))
    fields = {"experiment": "other", "layout": {"v": "a"}, "context": {"plan": "free"}}
    group.add_impressions([*shown, *(impression(f"o{n}", T0 + n, **fields) for n in range(100))])
    group.add_impressions([impression(f"bad{n}", experiment="other", layout={"v": "c"}) for n in range(20)] + [b"?"])
    group.add_conversions([*bought, conversion("o1", None, experiment="other"), conversion("x", metric="other")])
    group.advance(T0 + 10**6)
    group.add_impressions([impression(f"late{n}", **fields) for n in range(25)])
    for _ in range(2):
        page, other = (findings_of(group.snapshot(name)) for name in ("page", "other"))
        assert failed(page) == {"unmatched": "doubt"}
        assert failed(other) == dict.fromkeys(("late", "rejected", "context"), "warning")
        assert other["late"].detail.startswith("25 of 125 impressions (20.0%) and 0 of 1 conversions were late")
        assert other["rejected"].detail.startswith("20 of 145 impressions (13.8%) and 1 of 1 conversions")
        assert (
            "'device' is missing from 100 of 100" in other["context"].detail and "plan" not in other["context"].detail
        )
        group.restart()


@pytest.mark.parametrize(("named", "level"), [(None, "ok"), ("page", "doubt")])
def test_conversions_that_may_be_another_groups_raise_no_doubt(named, level):
    group = Group(TWO)
    shown, bought = fixed_split(lost=lambda n, time_ms: conversion(f"other {n}", time_ms, experiment=named))
    group.add_impressions([*shown, *(impression(f"other {n}", T0 + n * 100, experiment="o") for n in range(8_000))])
    group.add_conversions(bought)
    group.advance(T0 + 10**6)
    for _ in range(2):
        found = findings_of(group.snapshot())["unmatched"]
        assert (found.level, "other groups'" in found.detail) == (level, not named)
        group.restart()


def test_a_few_foreign_impressions_explain_only_as_many_conversions():
    learner = Learner(TWO)
    shown, bought = fixed_split()
    learner.add([*shown, *(impression(n, T0 + n * 10**5, experiment="misspelt") for n in range(8))], bought)
    learner.advance(T0 + 10**6)
    assert findings_of(learner.snapshot())["unmatched"].level == "doubt"


def test_conversions_that_follow_another_groups_traffic_are_not_blamed_on_a_variant_that_lost_its_own():
    """The other group's experiment ends just as the bandit takes the traffic from v=b."""
    time_ms, shown, bought = T0, [], []
    for minute in range(20):
        for n in range(400):
            id, time_ms, saw_b = f"{minute} {n}", time_ms + 150, n % (2 if minute < 10 else 20) == 1
            shown.append(impression(id, time_ms, layout={"v": "ab"[saw_b]}))
            bought += [conversion(id, time_ms)] * (n // 2 % (11 if saw_b else 7) == 0)
            if minute < 10:
                shown.append(impression(f"other {id}", time_ms, experiment="other"))
                bought += [conversion(f"other {id}", time_ms)] * (n % 10 == 0)
    for impressions, level in ((shown, "ok"), ([each for each in shown if b"other" not in each], "doubt")):
        learner = Learner(TWO)
        learner.add(impressions, bought)
        learner.advance(time_ms + 10**6)
        assert findings_of(learner.snapshot())["unmatched"].level == level


def test_one_variants_rejected_conversions_are_blamed_on_the_dead_letters():
    learner = Learner(TWO)
    shown, bought = fixed_split(lost=lambda n, time_ms: conversion(n, time_ms // 1000))
    learner.add(shown, bought)
    learner.advance(T0 + 10**6)
    found = findings_of(learner.snapshot())["rejected"]
    assert found.level == "doubt" and "dead-letters" in found.detail


def test_a_trial_with_several_layouts_counts_once():
    learner = Learner(replace(TWO, attribution="visitor", context={"device": ["mobile", "desktop"]}))
    for view, variants in enumerate(["a" * 40, "b" * 12 + "a" * 28, "b" * 15]):
        context = {"device": ("mobile", "desktop")[view % 2]}
        learner.add(
            impression(f"{view} {n}", T0 + view, visitor=n, layout={"v": variant}, context=context)
            for n, variant in enumerate(variants)
        )
    learner.add(conversions=[alias("user", 39)])
    learner.add([impression("logged in", T0 + 5, visitor="user", layout={"v": "b"})])
    found = findings_of(learner.snapshot())["several_layouts"]
    assert found.level == "warning" and found.detail.startswith("In 16 of 40 trials (40.0%)")


def test_a_span_with_no_conversions_is_named_until_it_is_ignored():
    site = Site(per_day=4_000).run(1)
    site.rate = 0.0
    site.run(0.5).rate = 0.05
    found = site.run(1).findings()["no_conversions"]
    assert found.level == "warning" and "(they stopped)" in found.detail
    site.learner.ignore(START_MS, site.now_ms)
    assert not failed(site.findings())
