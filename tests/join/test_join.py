"""The join's rules as timelines, a tick either side of each edge."""

import numpy as np
import pytest

from stream import Learner
from stream.events.arrays import Conversions, Impressions
from stream.events.ids import hash_ids
from stream.experiment.actions import Apply, Delete, Reset
from stream.join import floods
from tests.support.events import T0, conversion, experiment, impression
from tests.support.group import Group

W, G = 10_000, 2_000
END = T0 + 100 * W


def outcome(learner):
    learner.advance(END)
    return learner.counts.converted, learner.counts.unconverted


@pytest.mark.parametrize(("delay", "converted"), [(-G - 1, 0), (-G, 1), (0, 1), (W, 1), (W + 1, 0)])
@pytest.mark.parametrize("conversion_first", [False, True])
def test_the_window_includes_both_ends(delay, converted, conversion_first):
    learner = Learner(experiment())
    steps = [{"impressions": [impression("a")]}, {"conversions": [conversion("a", T0 + delay)]}]
    for step in steps[:: -1 if conversion_first else 1]:
        learner.add(**step)
    assert outcome(learner) == (converted, 1 - converted)
    assert (learner.counts.matched, learner.counts.unmatched) == (converted, 1 - converted)


def test_successes_and_failures_settle_at_the_same_tick():
    learner = Learner(experiment())
    learner.add([impression("a"), impression("b")], [conversion("a")])
    learner.advance(T0 + W + G)
    assert (learner.counts.open, learner.counts.open_converted, learner.counts.converted) == (2, 1, 0)
    learner.advance(T0 + W + G + 1)
    assert (learner.counts.open, learner.counts.converted, learner.counts.unconverted) == (0, 1, 1)


@pytest.mark.parametrize(("watermark", "late"), [(T0 + W + G, 0), (T0 + W + G + 1, 1)])
def test_an_impression_is_late_once_it_would_have_settled(watermark, late):
    learner = Learner(experiment())
    learner.advance(watermark)
    learner.advance(0)
    learner.add([impression("a")])
    assert (learner.counts.late, learner.counts.open) == (late, 1 - late)


def test_a_conversion_waits_while_its_impression_could_still_come():
    learner = Learner(experiment())
    learner.add(conversions=[conversion("a", T0 - G)])
    learner.advance(T0 + W + G)
    assert learner.counts.waiting == 1
    learner.add([impression("a")])
    assert outcome(learner) == (1, 0)


@pytest.mark.parametrize(("gap", "trials"), [(W, 1), (W + 1, 2)])
@pytest.mark.parametrize("settled_between", [False, True])
def test_copies_within_the_window_are_one_trial(gap, trials, settled_between):
    learner = Learner(experiment())
    learner.add([impression("a")])
    if settled_between:
        learner.advance(T0 + 2 * W + G)
    learner.add([impression("a", T0 + gap)])
    assert outcome(learner) == (0, trials)
    assert learner.counts.duplicate == 2 - trials


def test_a_conversion_after_its_trial_settled_is_late():
    learner = Learner(experiment())
    learner.add([impression("a")])
    learner.advance(T0 + W + G + 1)
    learner.add(conversions=[conversion("a", T0 + W), conversion("b", T0 - W)])
    assert outcome(learner) == (0, 1)
    assert (learner.counts.late_conversions, learner.counts.matched, learner.counts.unmatched) == (2, 0, 0)


def test_a_visitors_conversion_counts_in_each_experiment_that_they_saw():
    group = Group(
        experiment(name="long", attribution="visitor"),
        experiment(name="short", attribution="visitor", window="1s"),
        experiment(name="other", attribution="visitor"),
        experiment(name="by-id"),
    )
    names = ["long", "short", "other", "by-id"]
    group.add_impressions([impression(f"{name}{n}", experiment=name, visitor=n) for name in names for n in (1, 2, 3)])
    group.add_conversions(
        [
            conversion(visitor=1, time=T0 + 5000),
            conversion(visitor="2", experiment="other"),
            conversion("by-id3", visitor=3),
            conversion(visitor=2, experiment="elsewhere"),
        ]
    )
    group.advance(END)
    assert [group.counts(name).converted for name in names] == [2, 1, 3, 1]
    assert (group.counts("long").matched, group.counts("long").foreign) == (3, 1)


@pytest.mark.parametrize("action", [Reset(), Delete()])
def test_dropping_one_experiment_leaves_the_others_windows_alone(action):
    group = Group(experiment(), experiment(name="kept"))
    group.add_impressions([impression("a"), impression("a", experiment="kept")])
    group.do("page", action)
    group.add_conversions([conversion("a")])
    group.advance(END)
    assert [group.counts(name).converted for name in sorted(group.experiments)] == [1, 0][: len(group.experiments)]


def test_a_conversion_that_names_its_experiment_waits_only_for_that_one():
    group = Group(experiment(), experiment(name="long", window="30d"))
    group.add_conversions([conversion("a", experiment="page"), conversion("b")])
    group.advance(END)
    assert (group.counts("page").waiting, group.counts("page").unmatched) == (1, 1)


def test_lost_conversions_leave_out_every_trial_that_they_could_have_converted():
    group = Group(experiment(clock_skew="1s"))
    first, last = T0 - G - W, T0 + 5 + 2000
    times = {"before": first - 1, "reaches": first, "converted": T0, "trails": last, "after": last + 1}
    group.add_impressions([impression(*pair) for pair in times.items()])
    group.add_conversions([conversion("converted", T0 + W)])
    group.lose_conversions(T0, T0 + 5)
    group.advance(END)
    counts = group.counts("page")
    assert (counts.unknown, counts.converted, counts.unconverted, counts.duplicate) == (3, 0, 2, 0)


@pytest.mark.parametrize("restarts", [False, True])
def test_conversions_that_wait_for_a_long_experiment_cost_a_short_one_nothing(monkeypatch, restarts):
    monkeypatch.setattr(floods, "MAX_SPARE_ROWS", 800)
    group = Group(experiment(), experiment(name="long", window="7d"))
    group.add_impressions([impression("patient", experiment="long")])
    group.add_conversions([conversion("patient")])
    for second in range(300):
        now = T0 + 1000 * second
        group.add_conversions([conversion(f"noise {second} {n}", now) for n in range(20)])
        group.add_conversions([conversion(f"{second} {n}", now) for n in range(5)])  # before their impressions
        group.add_impressions([impression(f"{second} {n}", now) for n in range(10)])
        group.advance(now)
        if restarts and second % 60 == 59:
            group.restart()
    assert group.counts("page").waiting < 1000
    assert np.count_nonzero(group.pipeline._join._table.rows["state"]) < 1300
    group.add_impressions([impression("patient", T0 + 300_000, experiment="long")])  # a reload, which rematches it
    group.add_impressions([impression("noise 0 0", experiment="long")])  # its conversion has been forgotten
    group.advance(T0 + 10**10)
    short, long = group.counts("page"), group.counts("long")
    assert (short.converted, short.unconverted, short.unknown, short.late) == (1500, 1500, 0, 0)
    assert (long.converted, long.unconverted, long.duplicate, long.late) == (1, 0, 1, 1)


def test_a_flood_dated_in_the_future_makes_no_impression_late(monkeypatch):
    monkeypatch.setattr(floods, "MAX_SPARE_ROWS", 800)
    group = Group(experiment(), experiment(name="nightly", grace="26h"))
    group.advance(T0)
    group.add_conversions([conversion(n, T0 + 25 * 3_600_000) for n in range(5000)])
    group.add_impressions([impression("a", T0 + 1000)])
    assert (group.counts("page").open, group.counts("page").waiting) == (1, 200)


def test_a_loss_reaches_the_trials_that_are_open_under_an_earlier_window():
    group = Group(experiment(window="7d"))
    group.add_impressions([impression("old")])
    group.do("page", Apply(experiment()), T0 + 1)
    group.lose_conversions(T0 + 50 * W, T0 + 51 * W)
    group.advance(T0 + 10**10)
    assert group.counts("page").unknown == 1


@pytest.mark.parametrize(("skew", "converted"), [(None, [0, 0, 1]), ("5m", [0, 1, 1]), ("0s", [0, 0, 0])])
def test_a_long_grace_does_not_credit_a_purchase_made_before_the_impression(skew, converted):
    for early_ms, expected in zip((20 * 3_600_000, 60_001, 60_000), converted, strict=True):
        learner = Learner(experiment(grace="24h", clock_skew=skew))
        learner.add([impression("a")], [conversion("a", T0 - early_ms)])
        learner.advance(T0 + 10**9)
        assert learner.counts.converted == expected


@pytest.mark.parametrize("restarts", [False, True])
def test_a_raised_grace_keeps_open_windows_longer_and_reopens_none(restarts):
    group = Group(experiment())
    group.add_impressions([impression("settled"), impression("open", T0 + 5 * W)])
    group.advance(T0 + 5 * W)
    group.do("page", Apply(experiment(grace="1h")))
    group.advance(T0 + 50 * W)
    if restarts:
        group.restart()
    group.add_impressions([impression("settled"), impression("delayed", T0 + 6 * W)])
    group.add_conversions([conversion("open", T0 + 6 * W)])
    group.advance(T0 + 10**9)
    counts = group.counts("page")
    assert (counts.converted, counts.unconverted, counts.late) == (1, 2, 1)


def test_a_shorter_grace_and_a_new_skew_hold_for_open_trials():
    learner = Learner(experiment(grace="1h", clock_skew="0s"))
    learner.add([impression("a"), impression("b", T0 + 2 * W)], [conversion("b", T0 + 2 * W - 500)])
    learner.advance(T0 + 2 * W)
    learner.apply(experiment(grace="2s", clock_skew="1s"))
    counts = learner.counts
    assert (counts.unconverted, counts.open, counts.open_converted, counts.matched) == (1, 1, 1, 1)


def test_a_trial_keeps_the_snapshot_and_propensity_of_its_decision():
    group, codes = Group(experiment(propensities=True)), np.ones((2, 2), np.uint16)
    group.join_impressions(Impressions(hash_ids("ab"), T0 + np.arange(2), codes))
    decided = {"snapshot": np.array([7, 2**31], np.uint32), "propensity": np.array([0.25, 1], np.float32)}
    group.join_impressions(Impressions(hash_ids("cd"), T0 + 2 + np.arange(2), codes, **decided))
    group.restart()
    group.advance(END)
    (page,) = group.experiments["page"].log.pages(0)
    assert (page.trials.snapshot.tolist(), page.trials.propensity.tolist()) == ([0, 0, 7, 2**31], [0, 0, 0.25, 1])


def test_memory_follows_the_window_and_not_the_stream():
    learner = Learner(experiment(model={"preset": "paper"}))
    codes = np.ones((20_000, 2), np.uint16)
    for second in range(60):
        keys = hash_ids(range(second * 20_000, (second + 1) * 20_000))
        keys[::10] = 7  # one id that a broken producer repeats
        times = T0 + second * 1000 + np.arange(20_000) // 20
        learner.add_decoded(Impressions(keys, times, codes), Conversions(keys[::5], times[::5]))
        learner.advance(T0 + second * 1000)
    assert len(learner._pipeline._join._table.rows) < 1.8 * learner.counts.open
    assert outcome(learner) == (60 * 2000 + 6, 60 * 16_000)
