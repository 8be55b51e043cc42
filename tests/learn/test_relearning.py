"""The posterior is a function of the trials and the commands, so the past can be changed."""

import random
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream import InputError, Learner
from stream.analysis.analysis import analyse
from stream.experiment.actions import Apply, Ignore, Relearn, Ship
from stream.experiment.spans import parse_span, union, without
from stream.learn.selection import within
from stream.model.adaptive import Adaptive
from stream.records.trials import Trials
from tests.support.events import LAYOUT, SLOTS, T0, conversion, experiment, impression
from tests.support.group import Group

BAD = T0 + 4_000_000, T0 + 7_001_000
LATER = T0 + 10**9
WIDER = SLOTS | {"image": [*SLOTS["image"], "video"]}


def visits(first, last, slots=SLOTS, skipping=(0, 0)):
    """One a second. Some come from a monitor, so that the cap on a visitor's weight depends on what is ignored."""
    rng, shown, converted = random.Random(first), [], []
    for n in range(first, last):
        layout, time = {slot: rng.choice(names) for slot, names in slots.items()}, T0 + 1000 * n
        visitor = "monitor" if n > 5000 and n % 50 == 0 else n
        arm, buys = rng.choice(["bandit", "holdout"]), rng.random() < 0.1 + 0.05 * (layout["image"] == "people")
        if not skipping[0] <= time < skipping[1]:
            shown.append(impression(n, time, layout=layout, visitor=visitor, arm=arm))
            converted += [conversion(n, time + 5000)] * buys
    return shown, converted


def lived(preset, skipping=(0, 0), interactions=True):
    """Traffic, an import, an edit, and more traffic of which the last is still open."""
    model = {"preset": preset, "interactions": interactions}
    learner = Learner(experiment(model=model))
    learner.add(*visits(0, 9000, skipping=skipping))
    learner.advance(T0 + 9_100_000)
    learner.warm_start(
        Trials.counted(np.zeros(2, int), np.array([[1, 1], [2, 3]], np.uint16), *np.array([[900, 800], [90, 99]]))
    )
    learner.apply(experiment(slots=WIDER, model=model))
    learner.add(*visits(9100, 12_000, WIDER))
    learner.advance(T0 + 11_999_000)
    return learner


def same(one, other):
    first, second = one.snapshot(), other.snapshot()
    reports = [analyse(first.experiment, first.catalog, Trials.merged([each.trials()])) for each in (one, other)]
    return np.array_equal(first.posterior.mean, second.posterior.mean) and reports[0] == reports[1]


@pytest.mark.parametrize("preset", ["adaptive", "paper"])
def test_ignoring_is_as_if_the_trials_had_never_been_and_undoing_as_if_never_ignored(preset):
    learner = lived(preset)
    before = learner.counts
    assert learner.ignore(*BAD) == ["ignore the trials from 2027-01-02T04:11:40Z to 2027-01-02T05:01:41Z"]
    assert same(learner, lived(preset, skipping=BAD))
    assert (learner.counts.ignored, learner.counts.open) == (3001, before.open)
    assert learner.ignore(BAD[0] + 1, BAD[1]) == []
    learner.ignore(*BAD, undo=True)
    assert same(learner, lived(preset))
    assert learner.counts == before


@pytest.mark.parametrize("model", [{"preset": "paper"}, {"interactions": False}])
def test_another_model_is_as_if_it_had_run_from_the_start(model):
    learner = lived("adaptive")
    learner.apply(experiment(slots=WIDER, model=model))
    assert same(learner, lived(**{"preset": "adaptive"} | model))


def test_open_and_future_trials_in_an_ignored_span_are_left_out_too():
    learner, prior = Learner(experiment()), Learner(experiment()).snapshot().posterior.mean
    learner.ignore(T0, T0 + 500_000)
    learner.add(*visits(0, 500))
    for watermark_ms in (T0 + 499_000, LATER):
        learner.advance(watermark_ms)
        assert np.array_equal(learner.snapshot().posterior.mean, prior)
    assert (learner.counts.ignored, len(learner.trials())) == (500, 0)


def test_undoing_one_span_leaves_another_that_overlaps_it_whole():
    learner = Learner(experiment())
    for span in ((T0, T0 + 20), (T0 + 10, T0 + 30)):
        learner.ignore(*span)
    learner.ignore(T0, T0 + 20, undo=True)
    learner.ignore(T0 + 15, T0 + 16, undo=True)
    assert learner.snapshot().trials.ignored == ((T0 + 10, T0 + 15), (T0 + 16, T0 + 30))


SPANS = st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9)).map(lambda pair: (pair[0], sum(pair))), max_size=5)


@given(SPANS, SPANS)
def test_spans_behave_as_sets(spans, cuts):
    def members(given):
        return {time for start, end in given for time in range(start, end)}

    assert members(union(spans)) == members(spans) == set(np.flatnonzero(within(np.arange(40), spans)).tolist())
    assert members(without(spans, cuts)) == members(spans) - members(cuts)


@pytest.mark.parametrize(
    "start",
    [T0, str(T0), "2027-01-02T03:05:00Z", " 2027-01-02 05:05+02:00", "2027-01-02t03:05z", "2027-01-02 03:05 UTC"],
)
def test_a_time_is_read_as_people_write_it(start):
    end = datetime(2027, 1, 2, 4, 5, 1, tzinfo=timezone(timedelta(hours=1)))
    assert parse_span(start, end) == (T0, T0 + 1000)


@pytest.mark.parametrize(
    ("start", "message"),
    [("2027-01-02 03:05", "no UTC offset"), (T0 // 1000, "not a plausible"), ("noon", "not a time"), (LATER, "later")],
)
def test_a_time_that_could_mean_two_things_is_refused(start, message):
    with pytest.raises(InputError, match=message):
        parse_span(start, datetime(2027, 1, 3, tzinfo=UTC))


def settled_group():
    group = Group(experiment(), experiment(name="other"))
    shown, converted = visits(0, 3000)
    group.add_impressions([*shown, *(record.replace(b'"page"', b'"other"') for record in shown)])
    group.add_conversions(converted)
    group.advance(T0 + 2_000_000)
    return group


def test_while_it_relearns_the_old_posterior_is_served_and_goes_on_learning(monkeypatch):
    monkeypatch.setattr("stream.learn.trainer.most_rows", lambda features: 900)
    group, twin = settled_group(), settled_group()
    for each in (group, twin):
        each.catch_up()
        each.do("page", Ignore((T0, T0 + 500_000)))
    for watermark_ms in range(T0 + 2_100_000, T0 + 3_200_000, 100_000):
        group.advance(watermark_ms)
        (during,) = group.snapshots(["page"])
        assert during.summary.relearned is not None
        assert during.counts.ignored == 0
        group.restart()
    twin.advance(LATER)
    assert group.model() == twin.model()
    assert group.snapshot().summary.relearned is None


@pytest.mark.parametrize("fault", ["raises", "not finite"])
def test_a_model_that_fails_is_set_aside_and_relearning_brings_it_back(monkeypatch, fault):
    group, twin = settled_group(), settled_group()
    good, model = group.snapshot(), group.experiments["page"].training.trainer.model
    if fault == "raises":
        monkeypatch.setattr(model, "learn", lambda trials: 1 / 0)
    else:
        model._regression._belief.evidence.shift[1] = np.nan
    for each in (group, twin):
        each.advance(T0 + 2_500_000)
        each.do("page", Ship(LAYOUT))
    held = group.snapshot()
    assert ("ZeroDivisionError" if fault == "raises" else "not finite") in held.summary.set_aside
    assert np.array_equal(held.posterior.mean, good.posterior.mean)
    assert held.shipped == LAYOUT

    group.restart()
    for each in (group, twin):
        each.advance(LATER)
        each.do("page", Apply(experiment(slots=WIDER)))
    assert group.snapshot().probability(LAYOUT) == pytest.approx(good.probability(LAYOUT), rel=0.1)
    assert group.model("other") == twin.model("other")
    group.do("page", Relearn())
    assert (group.model(), group.counts("page")) == (twin.model(), twin.counts("page"))
    assert group.snapshot().summary.set_aside is None


def test_a_python_caller_gets_the_models_exception(monkeypatch):
    monkeypatch.setattr(Adaptive, "learn", lambda *_: 1 / 0)
    learner = Learner(experiment())
    learner.add([impression("a")])
    with pytest.raises(ZeroDivisionError):
        learner.advance(LATER)


def test_a_fit_that_does_not_converge_is_counted(monkeypatch):
    monkeypatch.setattr("stream.model.evidence._MOST_STEPS", 1)
    learner = lived("adaptive")
    assert learner.snapshot().summary.unconverged > 0


def test_dropped_context_is_named():
    learner = Learner(experiment(context={"device": ["mobile"]}))
    learner.add([impression(1, context={"device": "tablet"}), impression(2, context={"devce": "mobile"})])
    assert {entry[:2] for entry in learner.snapshot().summary.dropped_context} == {
        ("device", "tablet"),
        ("devce", None),
    }
