"""The join's rules as timelines, a tick either side of each edge."""

import numpy as np
import pytest

from stream import Learner
from stream.events.arrays import Conversions, Impressions
from stream.events.ids import hash_ids
from stream.experiment.revisions import Apply, Command, Delete, Reset
from stream.join import join
from stream.learn.engine import Engine
from tests.support.events import T0, conversion, experiment, impression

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


def engine_of(*experiments):
    engine = Engine()
    for each in experiments:
        engine.run(Command(each.name, Apply(each), id="first"))
    return engine


def test_a_visitors_conversion_counts_in_each_experiment_that_they_saw():
    engine = engine_of(
        experiment(name="long", attribution="visitor"),
        experiment(name="short", attribution="visitor", window="1s"),
        experiment(name="other", attribution="visitor"),
        experiment(name="by-id"),
    )
    names = ["long", "short", "other", "by-id"]
    engine.add_impressions([impression(f"{name}{n}", experiment=name, visitor=n) for name in names for n in (1, 2, 3)])
    engine.add_conversions(
        [
            conversion(visitor=1, time=T0 + 5000),
            conversion(visitor="2", experiment="other"),
            conversion("by-id3", visitor=3),
            conversion(visitor=2, experiment="elsewhere"),
        ]
    )
    engine.advance(END)
    assert [engine.counts(name).converted for name in names] == [2, 1, 3, 1]
    assert (engine.counts("long").matched, engine.counts("long").foreign) == (3, 1)


@pytest.mark.parametrize("action", [Reset(), Delete()])
def test_dropping_one_experiment_leaves_the_others_windows_alone(action):
    engine = engine_of(experiment(), experiment(name="kept"))
    engine.add_impressions([impression("a"), impression("a", experiment="kept")])
    engine.run(Command("page", action, id="second"))
    engine.add_conversions([conversion("a")])
    engine.advance(END)
    assert {name: engine.counts(name).converted for name in engine.studies if engine.studies[name].received} == {
        "kept": 1
    }


def test_a_conversion_that_names_its_experiment_waits_only_for_that_one():
    engine = engine_of(experiment(), experiment(name="long", window="30d"))
    engine.add_conversions([conversion("a", experiment="page"), conversion("b")])
    engine.advance(END)
    assert (engine.counts("page").waiting, engine.counts("page").unmatched) == (1, 1)


def test_lost_conversions_leave_out_every_trial_that_they_could_have_converted():
    engine = engine_of(experiment())
    times = {"before": T0 - W - 1, "reaches": T0 - W, "converted": T0, "trails": T0 + 5 + G, "after": T0 + 6 + G}
    engine.add_impressions([impression(*pair) for pair in times.items()])
    engine.add_conversions([conversion("converted", T0 + W)])
    engine.join.lose(T0, T0 + 5)
    engine.advance(END)
    counts = engine.counts("page")
    assert (counts.unknown, counts.converted, counts.unconverted, counts.duplicate) == (3, 0, 2, 0)


def test_a_flood_of_unmatched_conversions_is_a_gap_and_not_failures(monkeypatch):
    monkeypatch.setattr(join, "MAX_WAITING", 100)
    learner = Learner(experiment())
    learner.add([impression("a")], [conversion(f"noise{n}") for n in range(100)])
    learner.add(conversions=[conversion("a")])
    assert learner.counts.waiting == 100
    learner.advance(T0 + 3 * W)
    learner.add([impression("b", T0 + 3 * W)], [conversion("b", T0 + 3 * W)])
    assert outcome(learner) == (1, 0)
    assert learner.counts.unknown == 1


def test_memory_follows_the_window_and_not_the_stream():
    learner = Learner(experiment(model={"preset": "paper"}))
    codes = np.ones((20_000, 2), np.uint16)
    for second in range(60):
        keys = hash_ids(range(second * 20_000, (second + 1) * 20_000))
        keys[::10] = 7  # one id that a broken producer repeats
        times = T0 + second * 1000 + np.arange(20_000) // 20
        learner.add_decoded(Impressions(keys, times, codes), Conversions(keys[::5], times[::5]))
        learner.advance(T0 + second * 1000)
    assert len(learner._engine.join._table.rows) < 1.8 * learner.counts.open
    assert outcome(learner) == (60 * 2000 + 6, 60 * 16_000)
