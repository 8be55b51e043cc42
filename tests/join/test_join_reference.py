"""The join against the brute-force rules, over shuffles, repeats, batch splits, restarts and the window's edges."""

import json
import random

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream.experiment.actions import Apply
from stream.join import aliases
from stream.records.counts import Counts
from stream.records.trials import Trials
from tests.support.events import (
    SLOTS,
    T0,
    alias,
    conversion,
    experiment,
    impression,
    reference_counts,
    reference_trials,
)
from tests.support.group import Group
from tests.support.join_rules import is_refund, reference_links, reference_outcomes

W, G = 6, 2
EVENTS = st.lists(
    st.tuples(st.booleans(), st.sampled_from("abc"), st.integers(0, 30), st.sampled_from(SLOTS["image"])), max_size=40
)


class Run(Group):
    def __init__(self, attribution, preset="paper", window=W, grace=G, skew=G):
        self.fields = {"attribution": attribution, "model": {"preset": preset}}
        super().__init__(self.page(window, grace, skew))

    def page(self, window, grace, skew):
        return experiment(window=f"{window}ms", grace=f"{grace}ms", clock_skew=f"{skew}ms", **self.fields)

    def add(self, events):
        layouts = {image: {"title": "plain", "image": image} for image in SLOTS["image"]}
        shown = [
            impression(k, T0 + t, visitor=k, layout=layouts[image]) for is_shown, k, t, image in events if is_shown
        ]
        self.add_impressions(shown)
        self.add_conversions([conversion(k, T0 + t, visitor=k) for is_shown, k, t, _ in events if not is_shown])

    def restart(self):
        before, after = super().restart()["page"], self.counts()
        if self.head.group.join.keep_journal_until_ms:  # under a raised grace, conversions that had given up wait again
            after.waiting, after.unmatched = before.waiting, after.unmatched + after.waiting - before.waiting
        assert after == before

    def counts(self, name="page"):
        return self.pipeline.counts(name)

    def finish(self):
        self.advance(T0 + 10**9)
        model = self.model()
        return self.counts(), model


def pairs(events, shown):
    return [(key, time) for is_shown, key, time, _ in events if is_shown == shown]


@settings(max_examples=400)
@given(
    EVENTS,
    st.sampled_from(["impression", "visitor"]),
    st.sampled_from(["paper", "adaptive"]),
    st.sampled_from([0, G, 2 * G]),
    st.integers(0, 999),
)
def test_on_time_events_give_one_result_however_they_come(events, attribution, preset, skew, seed):
    at_once = Run(attribution, preset, skew=skew)
    at_once.add(events)
    assert at_once.counts().open == len(reference_trials(pairs(events, True), [], W, G))
    counts, model = at_once.finish()
    expected = reference_counts(pairs(events, True), pairs(events, False), W, skew)
    assert {name: getattr(counts, name) for name in expected} == expected

    rng = random.Random(seed)
    arrivals = sorted((event[2] + rng.randint(-8, G), rng.random(), event) for event in events)
    run = Run(attribution, preset, skew=skew)
    while arrivals:
        size = rng.randint(1, 5)
        batch, arrivals = arrivals[:size], arrivals[size:]
        run.advance(T0 + batch[0][0])
        if rng.random() < 0.2:
            run.restart()
        run.add([event for _, _, event in batch])
    assert run.finish() == (counts, model)


@settings(max_examples=400)
@given(EVENTS, st.integers(0, 999))
def test_stragglers_are_late_or_learned_once(events, seed):
    rng = random.Random(seed)
    run = Run("visitor")
    accepted, conversions, outcomes, late = [], [], {}, 0

    def settle(watermark):
        for (key, time), converted in reference_trials(accepted, conversions, W, G).items():
            if time + W + G < watermark:
                outcomes.setdefault((key, time), converted)

    for arrival, _, event in sorted((event[2] + rng.randint(0, 2 * W), rng.random(), event) for event in events):
        run.advance(T0 + arrival)
        settle(arrival)
        if rng.random() < 0.15:
            run.restart()
        run.add([event])
        is_shown, key, time, _ = event
        if is_shown and time + W + G < arrival:
            late += 1
        else:
            (accepted if is_shown else conversions).append((key, time))
        assert run.counts().open == len(reference_trials(accepted, [], W, G)) - len(outcomes)
    settle(10_000)
    counts, _ = run.finish()
    assert (counts.converted + counts.unconverted, counts.converted) == (len(outcomes), sum(outcomes.values()))
    assert (counts.late, counts.duplicate) == (late, len(accepted) - len(outcomes))
    assert min(msgspec.structs.astuple(counts)) >= 0


@settings(max_examples=30)
@given(st.integers(0, 999))
def test_a_key_with_hundreds_of_conversions_converts_the_same_trials(seed):
    rng = random.Random(seed)
    busy = [time for start in range(0, 900, 30) for time in rng.choices(range(start, start + rng.randint(1, 25)), k=12)]
    events = [(False, "a", time, "none") for time in busy]
    shown = [(True, "a", rng.randrange(900), "none") for _ in range(80)]
    run = Run("visitor")
    run.add(events)
    run.add(shown)
    counts, _ = run.finish()
    assert counts.converted == reference_counts(pairs(shown, True), pairs(events, False), W, G)["converted"]


@settings(max_examples=300)
@given(EVENTS, st.sampled_from([2, W, 15]), st.sampled_from([G, 9]), st.sampled_from([0, G, 5]), st.integers(0, 999))
def test_an_edit_to_window_and_grace_holds_from_then_on(events, window, grace, skew, seed):
    rng, run, edit_ms, edited = random.Random(seed), Run("visitor", skew=skew), 12, False
    arrivals = [(e[2] + rng.randint(0, G if e[2] < edit_ms else grace), rng.random(), e) for e in events]
    for arrival, _, event in sorted(arrivals):
        if arrival >= edit_ms and not edited:
            run.advance(T0 + edit_ms - 1)
            edited = run.do("page", Apply(run.page(window, grace, skew)), T0 + edit_ms) or True
        run.advance(T0 + arrival)
        if rng.random() < 0.2:
            run.restart()
        run.add([event])
    counts, _ = run.finish()
    expected = reference_counts(pairs(events, True), pairs(events, False), lambda t: W if t < edit_ms else window, skew)
    assert {name: getattr(counts, name) for name in expected} == expected


@pytest.mark.parametrize(("attribution", "preset"), [("impression", "adaptive"), ("visitor", "paper")])
def test_enough_events_to_fill_tables_and_take_model_steps_give_one_result(attribution, preset):
    rng, window, grace, events = random.Random(3), 4_000, 1_000, []
    for number in range(120_000):
        key, time, image = rng.randrange(number // 2, number + 1), number // 4, rng.choice(SLOTS["image"])
        events.append((True, key, time, image))
        if rng.random() < 0.05 + 0.05 * (image == "people"):
            events.append((False, key, time + rng.randint(-grace - 1, window + 1), image))
    at_once = Run(attribution, preset, window, grace, grace)
    at_once.add(events)
    counts, model = at_once.finish()
    expected = reference_counts(pairs(events, True), pairs(events, False), window, grace)
    assert {name: getattr(counts, name) for name in expected} == expected

    arrival_ms = np.array([event[2] + rng.randint(-300, grace) for event in events])
    order, run = np.argsort(arrival_ms), Run(attribution, preset, window, grace, grace)
    for part in np.split(order, sorted(rng.sample(range(1, len(order)), 60))):
        run.advance(T0 + int(arrival_ms[part[0]]))
        if rng.random() < 0.1:
            run.restart()
        run.add([events[index] for index in part])
    assert run.finish() == (counts, model)
    assert counts.converted + counts.unconverted > 8 * 8192


TICK = 3 * 86_400_000  # so that links and orders grow too old within a few windows
WINDOWS = {"page": W * TICK, "rate": 2 * TICK}


def shop_events(rng):
    """Aliases, impressions and conversions of a few ids."""
    ids, span = "abcdefg"[: rng.randint(2, 7)], rng.choice([12, 30, 70])

    def moment():
        return T0 + rng.randrange(span) * TICK

    logins = [(moment(), rng.choice(ids), rng.choice(ids)) for _ in range(rng.randint(1, 12))]
    shown = [(moment(), rng.choice(ids)) for _ in range(rng.randint(1, 25))]
    bought = []
    for number in range(rng.randint(1, 20)):
        id, metric = rng.choice([None, "x", "y", "z"]), rng.choice(["purchase", "purchase", "purchase", "cart"])
        value = rng.choice([-1, -2, *[ord(id) if id else 1000 + number] * 3])
        time = moment() + (0 if id == "x" else 1 + number)  # nothing says which of two orders in one instant is later
        named = rng.choice([None, None, None, None, "page", "rate"])
        fields = {"visitor": rng.choice(ids), "time": time, "metric": metric, "value": value, "experiment": named}
        bought.append(fields | {"id": id if metric == "purchase" else f"cart {number}"})
        if metric == "cart":
            bought.append(bought[-1] | {"visitor": rng.choice(ids)})
    return logins + rng.choices(logins, k=3), shown, bought


def run_shop(logins, shown, bought, rng=None):
    """With `rng`, events come shuffled within their grace, and the learner restarts now and then."""
    timing = {"attribution": "visitor", "grace": f"{G * TICK}ms", "clock_skew": f"{TICK}ms"}
    goals = {"page": {"metric": "purchase", "value": True, "signals": ["cart"]}, "rate": {"metric": "purchase"}}
    group = Group(*(experiment(name=n, window=f"{WINDOWS[n]}ms", goal=goal, **timing) for n, goal in goals.items()))
    events = [(time, [impression(1, time, visitor=id, experiment=name) for name in goals], []) for time, id in shown]
    events += [(time, [], [alias(*ids, time)]) for time, *ids in logins]
    events += [(each["time"], [], [json.dumps(each).encode()]) for each in bought]
    if rng is None:
        events = [(0, *([record for event in events for record in event[topic]] for topic in (1, 2)))]
    else:
        events = sorted((time + rng.randint(-12, G) * TICK, *records) for time, *records in events)
    trials = {name: [] for name in goals}
    for name, live in group.experiments.items():
        live.settle = trials[name].append
    for arrival, impressions, conversions in events:
        group.advance(arrival)
        if rng and rng.random() < 0.05:
            before = group.group_counts(Counts())
            group.restart()
            assert group.group_counts(Counts()) == before
            for name, live in group.experiments.items():
                live.settle = trials[name].append
        for add, records in ((group.add_impressions, impressions), (group.add_conversions, conversions)):
            if records:
                add(records)
    group.advance(T0 + 1000 * TICK)
    outcomes = {}
    for name, parts in trials.items():
        found = Trials.concatenated(parts)
        more = [found.value.tolist(), (found.metrics == 1).tolist()] if name == "page" else []
        outcomes[name] = sorted(zip(found.time_ms.tolist(), found.conversions.tolist(), *more, strict=True))
    return outcomes, group.group_counts(Counts())


@pytest.mark.parametrize("most_ids", [aliases.MAX_IDS, 3])
def test_aliases_copies_and_refunds_give_what_the_rules_say_however_they_come(monkeypatch, most_ids):
    monkeypatch.setattr(aliases, "MAX_IDS", most_ids)
    for seed in range(most_ids, 400, 20):
        rng = random.Random(seed)
        logins, shown, bought = events = shop_events(rng)
        links, fates = reference_links(logins, most_ids)
        expected = {name: [] for name in WINDOWS}
        for name, window in WINDOWS.items():
            for time, counted in reference_outcomes(name, shown, bought, links, window, TICK):
                orders = [each for each in counted if each["metric"] == "purchase"]
                more = (sum(order["value"] for order in orders), len(orders) < len(counted)) if name == "page" else ()
                expected[name].append((time, not all(map(is_refund, orders)), *more))
        outcomes, counts = run_shop(*events)
        assert outcomes == {name: sorted(rows) for name, rows in expected.items()}, seed
        assert {fate: getattr(counts, fate) for fate in fates} == fates, seed
        assert counts.matched + counts.unmatched + counts.duplicate_conversions + counts.unheeded == len(bought)
        assert min(msgspec.structs.astuple(counts)) == 0
        assert run_shop(*events, rng) == (outcomes, counts), seed


def test_with_stragglers_and_aliases_every_record_has_one_count_and_no_order_counts_twice(monkeypatch):
    monkeypatch.setattr(aliases, "MAX_IDS", 4)
    timing = {"window": f"{W * TICK}ms", "grace": f"{G * TICK}ms", "clock_skew": f"{TICK}ms"}
    for seed in range(12):
        rng = random.Random(seed)
        logins, shown, bought = shop_events(rng)
        group = Group(experiment(attribution="visitor", goal={"metric": "purchase", "value": True}, **timing))
        orders = [
            conversion(None, each["time"], visitor=each["visitor"], metric="purchase", value=2**n)
            for n, each in enumerate(bought)
        ]
        events = [(time, "add_impressions", impression(1, time, visitor=id)) for time, id in shown]
        events += [(time, "add_conversions", alias(*ids, time)) for time, *ids in logins]
        events += [(each["time"], "add_conversions", order) for each, order in zip(bought, orders, strict=True)]
        for arrival, add, record in sorted((time + rng.randint(0, 2 * W) * TICK, *rest) for time, *rest in events):
            group.advance(arrival)
            if rng.random() < 0.05:
                before, after = group.restart()["page"], group.counts("page")
                assert (after.open, after.open_converted) == (before.open, before.open_converted), seed
            getattr(group, add)([record])
        group.advance(T0 + 1000 * TICK)
        counts = group.counts("page")
        assert min(msgspec.structs.astuple(counts)) == 0, seed
        assert counts.aliases + counts.duplicate_aliases + counts.refused_aliases == len(logins), seed
        values = [page.trials.value for page in group.experiments["page"].log.pages(0) if page.trials.value is not None]
        bits = np.concatenate([[], *values]).astype(np.int64)  # each order has a bit of its own
        assert bits.sum() == np.bitwise_or.reduce(bits), seed
