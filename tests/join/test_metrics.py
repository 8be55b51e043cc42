"""Metrics, values and ids in the join, against the rules written the slow, obvious way."""

import itertools
import json
import random

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from stream import InputError, Learner
from stream.client.records import parsed, record_of
from stream.events.wire import Conversion
from stream.experiment.actions import Apply
from stream.join import matching
from stream.records.trials import Trials
from tests.support.events import LAYOUT, T0, conversion, experiment, impression
from tests.support.group import Group
from tests.support.join_rules import reference_outcomes

W, G, END = 6, 2, T0 + 10**9
SHOP = {"goal": {"metric": "purchase", "value": True, "signals": ["cart"]}, "control": LAYOUT}
SHOP |= {"guardrails": {"error": {"at_most": "+20%"}}}
GOALS = {"page": SHOP, "rate": {"goal": {"metric": "purchase"}}, "plain": {}}
ORDER = st.fixed_dictionaries(
    {
        "visitor": st.sampled_from("ab"),
        "time": st.integers(0, 20),
        "metric": st.sampled_from(["purchase", "purchase", "cart", "error", "other", None]),
        "value": st.sampled_from([None, 0, 1.5, 1.5, 32, -8]),
        "id": st.sampled_from([None, None, "x", "y"]),
        "experiment": st.sampled_from([None, None, None, "page", "rate"]),
    }
)


def reference(name, shown, orders):
    """Each trial's time, whether it converted, its value, and its bits for cart and error."""
    goal = GOALS[name].get("goal", {})
    rows = []
    for time, own in reference_outcomes(name, [pair[::-1] for pair in shown], orders, [], W, G, ("purchase", None)):
        goals = [
            o for o in own if o["metric"] == goal.get("metric") and (o["value"] is not None or "value" not in goal)
        ]
        happened = {o["metric"] for o in own} if name == "page" else ()
        value = sum(o["value"] for o in goals) if "value" in goal else 0
        bits = ("cart" in happened) + 2 * ("error" in happened)
        rows.append((time, any((o["value"] or 0) >= 0 for o in goals), value, bits))
    return sorted(rows)


def stored(group, name="page"):
    return Trials.concatenated([Trials.empty(2), *(page.trials for page in group.experiments[name].log.pages(0))])


@settings(max_examples=250, phases=[Phase.generate])  # shrinking a failure takes minutes
@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 20)), max_size=8),
    st.lists(ORDER, max_size=14),
    st.randoms(),
)
def test_on_time_events_give_the_outcomes_that_the_rules_say(shown, orders, rng):
    for order in orders:  # copies of an id are dated within a window of each other, and have one value for each sign
        if order["id"]:
            order["time"] = order["time"] % W + 7 * (order["id"] == "y")
            order["value"] = order["value"] if order["value"] in (None, -8) else 32
    timing = {"window": f"{W}ms", "grace": f"{G}ms", "attribution": "visitor"}
    group = Group(*(experiment(name=name, **timing, **fields) for name, fields in GOALS.items()))
    events = [
        (time, [impression(1, T0 + time, visitor=key, experiment=name) for name in GOALS], []) for key, time in shown
    ]
    for order in orders:
        events += [(order["time"], [], [json.dumps(order | {"time": T0 + order["time"]}).encode()])] * rng.randint(1, 2)
    for arrival, impressions, conversions in sorted((time + rng.randint(-3, G), *rest) for time, *rest in events):
        group.advance(T0 + arrival)
        if rng.random() < 0.1:
            assert group.restart()["page"] == group.counts("page")
        group.add_impressions(impressions)
        group.add_conversions(conversions)
    group.advance(END)
    for name in GOALS:
        trials, nothing = stored(group, name), [0] * len(shown)
        columns = [nothing if column is None else column.tolist() for column in (trials.value, trials.metrics)]
        found = zip((trials.time_ms - T0).tolist(), trials.conversions.tolist(), *columns, strict=False)
        assert sorted(found) == reference(name, shown, orders)
    counts = group.counts("page")
    fates = counts.matched, counts.unmatched, counts.duplicate_conversions, counts.unheeded, counts.rejected
    assert (sum(fates), min(fates), counts.late_conversions) == (len(events) - len(shown), min(map(abs, fates)), 0)


def shop(**fields):
    learner = Learner(experiment(**SHOP | fields))
    learner.add([impression("a")])
    return learner


def order(time=T0, **fields):
    return conversion("a", time, **{"metric": "purchase"} | fields)


def test_orders_add_up_copies_count_once_and_a_refund_subtracts():
    learner = shop()
    orders = [
        order(value=59.9, id="o1"),
        order(T0 + 9, value=59.9, id="o1"),
        order(value=10, id=2),
        order(value=-20, id="o1"),
    ]
    assert not learner.add(conversions=[*orders, *[order(T0 + 1, value=5)] * 2, order(T0 + 2, value=5)])
    learner.advance(END)
    counts = learner.counts
    assert (counts.converted, counts.matched, counts.duplicate_conversions) == (1, 5, 2)
    assert counts.value == learner.trials().value[0] == pytest.approx(59.9)


def test_a_refund_an_error_and_a_sign_up_are_no_purchase():
    learner = shop()
    learner.add(
        conversions=[order(value=-20), order(T0 + 4000, metric="error"), order(metric="newsletter"), order(metric=None)]
    )
    learner.advance(END)
    snapshot, trials = learner.snapshot(), learner.trials()
    assert (snapshot.counts.converted, snapshot.counts.value, snapshot.counts.unheeded) == (0, -20, 2)
    assert snapshot.summary.by_metric == {"cart": 0, "error": 1}
    assert snapshot.summary.metrics_seen == {"purchase": 1, "cart": 0, "error": 1, "newsletter": 1, "": 1}
    assert trials.of_metric(1).delay_ms[0] == pytest.approx(4000, abs=1)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (None, "missing"),
        ("59.90", "text"),
        (float("nan"), "not finite"),
        (-np.inf, "not finite"),
        (1e300, "not finite"),
        (True, "not a number"),
        ([1], "not a number"),
    ],
)
def test_a_value_that_the_goal_cannot_use_is_a_dead_letter_but_converts_a_rate(value, cause):
    group = Group(experiment(**SHOP), experiment(name="rate", goal={"metric": "purchase"}))
    group.add_impressions([impression("a"), impression("a", experiment="rate")])
    (error,) = group.add_conversions([order(value=value), order(metric="cart", value=value)]).rejected.values()
    assert (error.reason, str(error).startswith(f"value: {cause}")) == ("invalid_value", True)
    assert (group.counts("page").open_converted, group.counts("rate").open_converted) == (0, 1)


def test_a_producers_own_value_and_id_do_not_trouble_an_experiment_with_no_goal():
    learner = Learner(experiment())
    odd = [conversion("a", value="12 EUR", id={"shop": 1}), conversion("b", value=float("nan"), id=1.5, metric="")]
    assert not learner.add([impression("a"), impression("b")], odd)
    assert learner.counts.open_converted == 2


def test_a_metric_is_observed_only_by_the_trials_that_opened_while_it_was_named():
    group = Group(experiment(goal={"signals": ["old"]}))
    group.add_impressions([impression("before")])
    group.do("page", Apply(experiment(goal={"signals": ["new"]})), T0 + 1)
    group.add_impressions([impression("after", T0 + 1)])
    group.add_conversions(
        [conversion(key, T0 + 2, metric=name) for key in ("before", "after") for name in ("old", "new")]
    )
    group.restart()
    group.advance(END)
    assert (stored(group).metrics.tolist(), stored(group).observed.tolist()) == ([0, 2], [0, 2])


@pytest.mark.parametrize("goal", [{"metric": "other", "value": True}, {"metric": "purchase"}])
def test_the_goal_cannot_change(goal):
    with pytest.raises(InputError, match=r"goal\.\w+: cannot change"):
        shop().apply(experiment(**SHOP | {"goal": goal}))


def test_one_key_holds_a_bounded_number_of_orders():
    learner, rng = shop(), random.Random(0)
    orders = [order(T0 + rng.randrange(9000), value=1, id=n) for n in range(matching.MAX_CONVERSIONS + 500)]
    for part in (orders, [order(T0 + 9500, value=1)]):
        learner.add(conversions=part)
    learner.advance(END)
    assert learner.counts.value == matching.MAX_CONVERSIONS + 1


def test_signals_do_not_crowd_out_orders():
    learner = shop()
    learner.add(conversions=[order(metric="cart", id=n) for n in range(matching.MAX_CONVERSIONS + 5)])
    for value in (10, 20):
        learner.add(conversions=[order(T0 + value, value=value)])
    learner.advance(END)
    assert learner.counts.value == 30


def test_partial_refunds_may_share_their_orders_id_and_equal_orders_in_a_list_are_no_copies():
    learner = shop()
    learner.add(conversions=[order(T0 + n, value=value, id=17) for n, value in enumerate([100, -30, -60, -30])])
    learner.add(conversions=[order(value=100, id=17.0)])
    undated = [
        record_of(parsed(Conversion, {"impression": "a", "metric": "purchase", "value": 1}), None, {}) for _ in "abc"
    ]
    learner.add(conversions=[json.dumps(json.loads(record) | {"time": T0}).encode() for record in undated])
    learner.advance(END)
    assert learner.counts.value == 13


def test_orders_that_lose_money_are_no_outage_and_an_ignored_span_has_no_value():
    learner = Learner(experiment(window="30m", grace="1m", goal={"metric": "purchase", "value": True}))
    learner.add(
        [impression(n, T0 + n * 2000) for n in range(6000)],
        [
            conversion(n, T0 + n * 2000, metric="purchase", value=-8 if 2000 <= n < 5000 else 5)
            for n in range(0, 6000, 10)
        ],
    )
    learner.advance(END)
    assert (learner.counts.value, learner.counts.unknown) == (-900, 0)
    learner.ignore(T0 + 2000 * 2000, T0 + 5000 * 2000)
    assert learner.counts.value == 1500


def test_a_new_misspelt_metric_is_named_and_another_experiments_goal_is_not():
    group = Group(experiment(**SHOP), experiment(name="plain"))
    for letters in itertools.combinations("abcdefghijklmnopqrstuvwxyz", 2):
        group.add_conversions([order(metric="".join(letters))])
    odd = ["purchase ", "checkout.completed", "PurchaseCompleted", "order:paid"]
    group.add_conversions([order(metric=metric, value=1) for metric in [*odd, "purchase", None, "order-188213"] * 3])
    seen = group.snapshot().summary.metrics_seen
    assert {metric for metric, count in seen.items() if count == 3} == {*odd, "purchase", "(not shown)"}


@pytest.mark.parametrize("restart", [False, True])
def test_a_trial_does_not_change_when_a_conversion_from_before_it_expires(restart):
    group = Group(experiment(**SHOP))
    group.add_conversions([order(value=32, id="x", experiment="page"), order(T0 + 3000, value=32, id="x")])
    group.add_impressions([impression("a", T0 + 4000)])
    assert group.counts("page").open_converted == 1
    group.advance(T0 + 15_000)
    if restart:
        group.restart()
    group.add_conversions([order(T0 + 14_000, metric="cart")])
    group.advance(END)
    assert group.counts("page").value == 32
