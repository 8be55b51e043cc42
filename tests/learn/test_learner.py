"""Edits, shipping, warm starts and the bound on a visitor's weight."""

import random

import numpy as np
import pytest

from stream import InputError, Learner, Policy, Snapshot
from stream.records.trials import Trials
from tests.support.events import LAYOUT, SLOTS, T0, conversion, experiment, impression

PRESETS = pytest.mark.parametrize("preset", ["paper", "adaptive"])
WINNER = {"title": "urgent", "image": "people"}
HOUR = 3_600_000


def traffic(count, start=T0, span=HOUR):
    rng, shown, converted = random.Random(start), [], []
    for n in range(count):
        layout, time, key = (
            {slot: rng.choice(names) for slot, names in SLOTS.items()},
            start + n * span // count,
            f"{start}-{n}",
        )
        shown.append(impression(key, time, layout=layout, visitor=key))
        if rng.random() < 0.05 + 0.04 * len(layout.items() & WINNER.items()):
            converted.append(conversion(key, time, visitor=key))
    return shown, converted


def trained(**fields):
    learner = Learner(experiment(**fields))
    learner.add(*traffic(20_000))
    learner.advance(T0 + 2 * HOUR)
    return learner


@PRESETS
def test_an_edit_keeps_what_was_learned_by_name_and_explores_what_is_new(preset):
    learner = trained(model={"preset": preset})
    before = learner.snapshot()
    slots = {"image": ["video", "people", "product"], "title": ["urgent", "plain"]}
    changes = learner.apply(experiment(slots=slots, model={"preset": preset}))
    assert {"add variant image=video", "remove variant image=none", "reorder slots: image, title"} <= set(changes)
    after = Snapshot.from_bytes(learner.snapshot().to_bytes())
    assert (after.revision, after.sequence) == (2, before.sequence + 1)
    for layout in (WINNER, LAYOUT):
        assert after.probability(layout) == pytest.approx(before.probability(layout), rel=0.05)
    served = [decision.layout["image"] for decision in Policy(after).decide_many(list(range(2000)))]
    assert "none" not in served
    assert served.count("video") > 40


def test_impressions_in_flight_survive_an_edit():
    learner = Learner(experiment())
    learner.add([impression("open")])
    learner.apply(experiment(slots={"image": ["product"], "button": ["red", "blue"]}, context={"device": ["tv"]}))
    new = {"image": "product", "button": "red"}
    assert not learner.add(
        [impression("retired"), impression("new", layout=new)], [conversion("open"), conversion("retired")]
    )
    learner.advance(T0 + HOUR)
    assert (learner.counts.converted, learner.counts.unconverted) == (2, 1)
    assert Policy(learner.snapshot()).decide().layout.keys() == new.keys()


def test_a_slot_can_grow_past_what_one_byte_holds():
    learner = Learner(experiment(model={"preset": "paper"}))
    learner.add([impression("early")])
    learner.apply(experiment(slots=SLOTS | {"image": [f"i{n}" for n in range(300)]}, model={"preset": "paper"}))
    last = {"title": "plain", "image": "i299"}
    learner.add([impression("late", layout=last)], [conversion("late")])
    learner.advance(T0 + HOUR)
    snapshot = learner.snapshot()
    assert snapshot.probability(last) > snapshot.probability(last | {"image": "i43"}) > snapshot.probability(LAYOUT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attribution": "visitor"}, "attribution: cannot change"),
        ({"slots": {"title": ["plain"], "image": ["none"]}}, "the shipped layout"),
        ({"forbid": [WINNER]}, "the shipped layout"),
    ],
)
def test_an_edit_that_cannot_be_handled_is_refused_and_changes_nothing(change, message):
    learner = Learner(experiment())
    learner.ship(WINNER)
    with pytest.raises(InputError, match=message):
        learner.apply(experiment(**change))
    assert learner.snapshot().experiment == experiment()


def test_the_minimum_duration_can_be_edited():
    learner = Learner(experiment())
    assert learner.apply(experiment(min_duration="7d")) == ["set min_duration to 7d"]  # which now holds for tables too
    assert learner.apply(experiment(min_duration="168h")) == []
    assert learner.snapshot().experiment.min_duration_ms(live=False) == 168 * HOUR
    assert learner.apply(experiment()) == ["set min_duration to its default"]


def test_shipping_pins_the_layout_until_it_is_undone():
    learner = Learner(experiment())

    def served():
        return {tuple(d.layout.values()) for d in Policy(learner.snapshot()).decide_many(list(range(300)))}

    learner.ship(WINNER)
    assert served() == {("urgent", "people")}
    learner.ship(None)
    assert len(served()) == 6


@PRESETS
def test_a_table_counts_once_whatever_its_order_and_later_edits(preset):
    learner = Learner(experiment(model={"preset": preset}))
    codes = np.array([learner.catalog.encode(layout) for layout in (WINNER, LAYOUT)])
    table = Trials(np.zeros(2, int), np.ones(2, int), codes, np.array([50_000, 40_000]), np.array([5000, 2000]))
    assert learner.warm_start(table)
    assert not learner.warm_start(table[::-1])
    snapshot = learner.snapshot()
    assert [snapshot.probability(layout) for layout in (WINNER, LAYOUT)] == pytest.approx([0.1, 0.05], rel=0.05)
    learner.apply(experiment(model={"preset": preset}, context={"device": ["tv"]}))
    assert not learner.warm_start(Trials.merged([table, Trials.empty(3)]))
    assert learner.counts.imported == 90_000


@pytest.mark.parametrize("attribution", ["impression", "visitor"])
@pytest.mark.parametrize("converts", [False, True])
@pytest.mark.parametrize("window", ["1s", "24h"])
def test_five_thousand_reloads_an_hour_do_not_change_the_winner(attribution, converts, window):
    learner = Learner(experiment(attribution=attribution, window=window))
    for start in range(T0, T0 + 6 * HOUR, HOUR):
        times = range(start, start + HOUR, HOUR // 5000)
        reloads = [impression(f"bot{t}", t, visitor="bot", layout=LAYOUT if converts else WINNER) for t in times]
        learner.add(reloads, [conversion(f"bot{t}", t, visitor="bot") for t in times if converts])
        learner.add(*traffic(2000, start))
        learner.advance(start + HOUR)
    snapshot = learner.snapshot()
    assert Policy(snapshot).best() == WINNER
    assert snapshot.probability(WINNER) > 1.5 * snapshot.probability(LAYOUT)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda learner: Learner("page.toml"), "Experiment.load"),
        (lambda learner: learner.add([{"id": "a"}]), "json.dumps"),
        (lambda learner: learner.add(impression("a")), "a list of records"),
        (lambda learner: learner.advance(T0 / 1000), "epoch seconds"),
        (lambda learner: learner.warm_start("past.csv"), "read_table"),
        (lambda learner: Policy(learner), "learner.snapshot"),
        (lambda learner: Policy(learner.snapshot()).decide(context="tv"), "values by key"),
        (lambda learner: Policy(learner.snapshot()).decide_many([1], ["tv"]), "values by key"),
        (lambda learner: Policy(learner.snapshot()).decide(exclude=["none"]), "by slot"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named_with_the_fix(call, message):
    with pytest.raises(InputError, match=message):
        call(Learner(experiment(context={"device": ["tv"]})))


def test_a_visitor_has_five_trials_a_day_whatever_their_outcomes():
    learner = Learner(experiment())
    times = [T0 + day * 24 * HOUR + n for day in range(2) for n in range(8)]
    learner.add([impression(t, t, visitor="regular") for t in times], [conversion(t, t) for t in times[::3]])
    learner.add([impression(f"anonymous{t}", t) for t in times])
    learner.advance(T0 + 72 * HOUR)
    assert (learner.counts.capped, learner.counts.converted, learner.counts.unconverted) == (6, 6, 26)
