"""Number and text keys, from events to decisions."""

import json

import numpy as np
import pytest

from stream import Experiment, Learner, Policy, Snapshot
from stream.analysis.analysis import analyse
from stream.client.records import impression_of
from stream.events.arrays import Conversions, Impressions
from stream.experiment.actions import Apply, Command
from stream.experiment.readings import hash_text, number_readings, text_reading
from stream.hashing import hash_rows
from stream.join.journal import Journal, read_entries
from stream.learn.host import Host
from stream.learn.pipeline import Pipeline
from stream.learn.trial_log import MemoryLog
from stream.records.checkpoint import ExperimentState, GroupState, TrainerState, checkpoint_record, read_checkpoint

START = 1_800_000_000_000
END = START + 10**10
CONTEXT = {"basket": "number", "device": ["mobile", "desktop"], "country": "text"}


def shop(context=CONTEXT, variants=("a", "b", "c"), **more):
    fields = {"name": "shop", "window": "1m", "slots": {"offer": list(variants)}, "context": context}
    return Experiment.from_dict(fields | more)


def best(context):
    """No straight line: "b" wins only for middling baskets. "c" wins in one country, and with no basket."""
    if context["country"] == "DE" or context["basket"] is None:
        return "c"
    return "b" if 20 <= context["basket"] < 80 else "a"


def traffic(count, seed=0):
    rng = np.random.default_rng(seed)
    impressions, conversions = [], []
    for n in range(count):
        country = rng.choice(["DE", "FR", "US", f"person-{n}@example.org"], p=[0.15, 0.15, 0.3, 0.4])
        basket = None if rng.random() < 0.1 else round(rng.lognormal(3.7, 1.3), 2)
        context, offer = {"basket": basket, "device": "mobile", "country": country}, "abc"[rng.integers(3)]
        shown = {"id": f"{seed}-{n}", "experiment": "shop", "time": START + n, "visitor": f"v{seed}-{n}"}
        impressions.append(json.dumps(shown | {"layout": {"offer": offer}, "context": context}).encode())
        if rng.random() < (0.6 if offer == best(context) else 0.1):
            conversions.append(json.dumps({"impression": shown["id"], "time": START + n}).encode())
    return impressions, conversions


@pytest.fixture(scope="module")
def events():
    return traffic(6_000)


def learned(events, experiment=None, watermark_ms=END):
    learner = Learner(experiment or shop())
    assert learner.add(*events) == []
    learner.advance(watermark_ms)
    return learner


def assert_personalised(snapshot):
    policy = Policy(Snapshot.from_bytes(snapshot.to_bytes()))
    cases = [(5, "US"), (40, "US"), ("40", "elsewhere"), (1e9, "fr"), (None, "US"), (40, " de"), (300, "DE")]
    contexts = [{"basket": basket, "country": country} for basket, country in cases]
    assert [policy.best(context)["offer"] for context in contexts] == list("abbaccc")
    many = policy.decide_many(range(len(cases)), contexts)
    assert [each.layout for each in many] == [policy.decide(n, each).layout for n, each in enumerate(contexts)]


def test_each_context_gets_its_own_best(events):
    snapshot = learned(events).snapshot()
    assert_personalised(snapshot)
    assert snapshot.summary.context_seen["country"].keys() == {"DE", "FR", "US", "(other)"}
    assert sum(snapshot.summary.context_seen["basket"].values()) == 6_000


def test_it_personalises_before_the_first_window_has_closed(events):
    learner = learned(events, shop(window="7d"), START + 3_600_000)
    assert learner.counts.open == 6_000
    assert_personalised(learner.snapshot())


def test_batches_order_and_snapshots_on_the_way_leave_no_trace(events):
    impressions, conversions = events
    learner = Learner(shop())
    learner.add(conversions=conversions[::-1])
    for start in range(0, 6_000, 700):
        learner.add(impressions[start : start + 700][::-1])
        learner.advance(START + start)
        learner.snapshot()
    for watermark_ms in (START + 120_100, START + 123_000, END):
        learner.advance(watermark_ms)
        ours = learner.snapshot()
    theirs = learned(events).snapshot()
    assert ours.catalog == theirs.catalog and np.array_equal(ours.posterior.mean, theirs.posterior.mean)


def test_a_restart_keeps_open_readings_bins_and_spellings_and_stores_no_rare_text(events):
    journal, log, state = Journal(), MemoryLog(), GroupState()
    first = Pipeline(state, lambda _: log, Host(), journal)
    first.run(Command("shop", Apply(shop())), 0)
    first.add_impressions(events[0])
    first.add_conversions(events[1])

    def snapshot(pipeline, watermark_ms):
        pipeline.advance(watermark_ms)
        while pipeline.experiments["shop"].has_work:
            pipeline.work("shop")
        return next(pipeline.snapshots(["shop"]))

    published = snapshot(first, START + 124_000).to_bytes()
    stored = checkpoint_record(first.state_of("shop")), checkpoint_record(first.experiments["shop"].trainer_state())
    entries = [value for value, _ in journal.drain()]
    everything = b"".join([published, *stored, *entries, *(page.to_bytes() for page in log.pages(0))])
    assert b"example.org" not in everything and b"DE" in published

    second = Pipeline(state, lambda _: log, Host(), None)
    trainer = read_checkpoint(stored[1], TrainerState)
    second.restore([read_checkpoint(stored[0], ExperimentState)], lambda _: trainer, lambda: read_entries(entries))
    assert not second.experiments["shop"].has_work
    ours, theirs = snapshot(second, END), learned(events).snapshot()
    assert ours.catalog == theirs.catalog and np.array_equal(ours.posterior.mean, theirs.posterior.mean)


@pytest.mark.parametrize("watermark_ms", [START, END])
def test_keys_that_are_added_late_get_their_bins_at_once(events, watermark_ms):
    learner = Learner(shop({"device": CONTEXT["device"], "age": "number"}))
    earlier = np.arange(1, 50_000)
    codes = np.c_[1 + earlier % 3, np.ones((len(earlier), 2))].astype(np.uint16)
    learner.add_decoded(
        Impressions(hash_rows([earlier]), START - 10**6 + earlier, codes, readings=number_readings(earlier)[:, None])
    )
    learner.advance(START)
    assert len(learner.apply(shop({"age": "number"} | CONTEXT))) == 3
    learner.add(events[0][:500])
    learner.advance(watermark_ms)
    _, basket, country = learner.snapshot().catalog.bins
    assert len(basket.edges) >= 4 and set(country.spellings.values()) == {"DE", "FR", "US"}


def test_an_edit_that_leaves_room_for_fewer_bins_still_gives_a_snapshot_that_fits(events):
    keys = CONTEXT | {f"list{n}": [str(value) for value in range(35)] for n in range(2)}
    learner = learned(events, shop(keys))
    assert len(learner.snapshot().catalog.bins[0].values) > 10
    learner.apply(shop(keys, variants=["a", "b", "c", *map(str, range(997))]))
    snapshot = learner.snapshot()
    assert [len(column.values) for column in snapshot.catalog.bins] == [4, 4] and len(snapshot.to_bytes()) < 10**6


def test_trials_keep_readings_and_unusable_values_are_counted():
    contexts = [{"basket": "many", "country": ["DE"]}, {"basket": 59.9, "country": "DE"}, {"country": 3}, None]
    shown = {"experiment": "shop", "layout": {"offer": "a"}}
    records = [
        json.dumps(shown | {"id": f"i{n}", "time": START + n, "context": c}).encode() for n, c in enumerate(contexts)
    ]
    learner = learned((records, []), shop({"basket": "number", "country": "text"}))
    expected = [[0, 0], [number_readings([59.9])[0], text_reading("DE")], [0, text_reading("3")], [0, 0]]
    assert learner.trials().readings.tolist() == expected
    assert learner.counts.without_context == 3
    assert ("basket", "many", 1) in learner.snapshot().summary.dropped_context


def test_a_recorded_impression_has_the_values_and_not_their_bins(events):
    snapshot = learned(events).snapshot()
    decision = Policy(snapshot).decide("v")
    for given, recorded in (
        (
            {"basket": np.float32(2.5), "country": "Chad", "email": "x"},
            {"basket": 2.5, "country": "Chad", "email": None},
        ),
        ({"basket": "12", "country": "x" * 10**5}, {"basket": 12, "country": hash_text(text_reading("x" * 10**5))}),
    ):
        assert impression_of(decision, snapshot, "v", given).context == recorded


def test_a_batch_with_no_contexts_takes_every_key_as_missing(events):
    policy = Policy(learned(events).snapshot())
    layouts = [each.layout for each in policy.decide_many(range(100))]
    assert layouts == [policy.decide(n).layout for n in range(100)]
    assert layouts.count({"offer": "c"}) > 90


@pytest.mark.parametrize("kept", [{}, {"country": "text"}])
def test_a_key_that_was_removed_steers_no_decision_and_is_not_stored(events, kept):
    learner = learned(events)
    learner.apply(shop(kept))
    policy, context = Policy(learner.snapshot()), {"basket": 40, "device": "mobile", "country": "US"}
    declared = {key: context[key] for key in kept}
    assert policy.best(context) == policy.best(declared)
    for decided in (policy.decide_many(range(50), [context] * 50), [policy.decide(n, context) for n in range(50)]):
        assert [each.layout for each in decided] == [policy.decide(n, declared).layout for n in range(50)]

    shown = {"id": "later", "experiment": "shop", "time": END, "layout": {"offer": "a"}, "context": context}
    learner.add([json.dumps(shown).encode()])
    learner.advance(2 * END)
    last = learner.trials()[-1:]
    assert np.count_nonzero(last.codes) == 1 + len(kept)
    assert np.count_nonzero(last.readings) == len(kept)


@pytest.mark.parametrize(("reloads", "is_spelled"), [(30, False), (300, True)])
def test_a_text_of_impressions_with_no_visitor_is_spelled_only_if_they_are_many(reloads, is_spelled):
    def shown(n):
        context = {"country": "someone@example.org" if n < reloads else f"other-{n}"}
        return {"id": n, "experiment": "shop", "time": START + n, "layout": {"offer": "a"}, "context": context}

    snapshot = learned(([json.dumps(shown(n)).encode() for n in range(3_000)], [])).snapshot()
    assert text_reading("someone@example.org") in snapshot.catalog.context_columns["country"].edges
    assert (b"someone@example.org" in snapshot.to_bytes()) == is_spelled


def test_the_report_plans_by_no_key_that_was_removed():
    rng, learner = np.random.default_rng(0), Learner(before := shop({"device": ["mobile", "desktop"]}))
    codes = rng.integers(1, 3, (4_000, 2)).astype(np.uint16)
    keys, time_ms = np.arange(1, 4_001, dtype=np.uint64) << np.uint64(40), START + np.arange(4_000)
    converted = rng.random(4_000) < np.where(codes[:, 0] == codes[:, 1], 0.5, 0.1)
    learner.add_decoded(Impressions(keys, time_ms, codes), Conversions(keys[converted], time_ms[converted]))
    learner.advance(END)
    assert analyse(before, learner.catalog, learner.trials()).context_plan
    learner.apply(after := shop({}))
    assert not analyse(after, learner.catalog, learner.trials()).context_plan
