"""Shipped rules hold their own ranges and texts."""

import math

import numpy as np
import pytest
from msgspec.structs import replace

from stream import InputError, Learner, Policy, Snapshot
from stream.experiment.columns import Column
from stream.experiment.readings import hash_text, number_readings, text_reading
from stream.experiment.shipping import ContextLayout, Range, describe_shipped
from stream.simulate.worlds import page

PAGE = replace(page(6), context={"basket": "number", "device": ["phone", "tv"], "city": "text"})
EVERYONE = {"context": {}, "layout": {"slot0": "v0"}}


def matches(wanted, value):
    if isinstance(wanted, Range):
        low, high = (-math.inf if wanted.at_least is None else wanted.at_least), wanted.below
        return value is not None and low <= value < (math.inf if high is None else high)
    return wanted == (value and value.strip().lower() if isinstance(value, str) else value)


@pytest.mark.parametrize("seed", range(10))
def test_a_visitor_gets_the_first_rule_that_matches_whatever_the_bins_are(seed):
    rng, ends = np.random.default_rng(seed), [-5.5, 0, 0.1, 59.9, 100, 1e9]

    def pick(choices):
        return choices[rng.integers(len(choices))]

    def condition(key):
        low, high = sorted(rng.choice(ends, 2, replace=False).tolist())
        ranges = [Range(low, high), Range(low), Range(None, high), Range(), None]
        return pick({"basket": ranges, "device": ["phone", "tv"], "city": ["oslo", "lima", "(other)", None]}[key])

    contexts = [
        {key: condition(key) for key in rng.permutation(list(PAGE.context))[: 1 + k % 2].tolist()} for k in range(5)
    ]
    rules = [ContextLayout(context, {"slot0": f"v{k}"}) for k, context in enumerate([*contexts, {}])]
    learner = Learner(PAGE)
    learner.ship(rules)
    snapshot = Snapshot.from_bytes(learner.snapshot().to_bytes())
    assert snapshot.shipped_by_context == tuple(rules[:-1])
    values = {
        "basket": [None, *ends, *(end - 0.01 for end in ends[:-1]), 3e9],
        "device": [None, "phone", "tv"],
        "city": [None, " OSLO", "lima", "(other)", "Pune"],
    }
    visitors = [{key: pick(own) for key, own in values.items()} for _ in range(150)]
    expected = [next(r.layout for r in rules if all(matches(w, v[k]) for k, w in r.context.items())) for v in visitors]
    bins = [
        Column.with_bins("basket", "number", number_readings([7, 80]).tolist()),
        Column.with_bins("city", "text", [text_reading("pune")]),
    ]
    for policy in (Policy(snapshot), Policy(with_bins(snapshot, bins))):
        assert [each.layout for each in policy.decide_many(range(150), visitors)] == expected
        assert [policy.decide(k, visitor).layout for k, visitor in enumerate(visitors)] == expected
        assert policy.best(visitors[0]) and policy.best()


def with_bins(snapshot, bins):
    """As if the learner had fitted these."""
    catalog = snapshot.catalog.with_bins(bins)
    listed = replace(PAGE, context={key.name: list(key.values) for key in catalog.context_columns.values()})
    return replace(snapshot, catalog=catalog, posterior=Learner(listed).snapshot().posterior)


def test_a_rule_may_name_a_text_by_its_hash():
    learner = Learner(PAGE)
    learner.ship([{"context": {"city": hash_text(text_reading("Oslo"))}, "layout": {"slot0": "v1"}}, EVERYONE])
    policy = Policy(learner.snapshot())
    assert [policy.decide(1, {"city": city}).layout["slot0"] for city in ("oslo", "Lima")] == ["v1", "v0"]


@pytest.mark.parametrize(
    ("context", "cause"),
    [
        ({"basket": "50"}, "give a range"),
        ({"basket": {"at_least": 50, "below": 50}}, "no number is in that range"),
        ({"basket": {"at_least": math.nan}}, "must be finite"),
        ({"basket": {"above": 50}}, "unknown field `above`"),
        ({"city": {"below": 3}}, "is text"),
        ({"city": "a\nb"}, "control character"),
        ({"device": None}, "lists its values"),
    ],
)
def test_a_bad_rule_is_refused(context, cause):
    with pytest.raises(InputError, match=cause):
        Learner(PAGE).ship([{"context": context, "layout": {"slot0": "v1"}}, EVERYONE])


def test_rules_in_words():
    contexts = {"basket": Range(49.9, 100), "city": "New York"}, {"basket": Range(below=0)}, {"city": None}
    assert describe_shipped({"a": "z"}, [ContextLayout(context, {"a": "b"}) for context in contexts]) == [
        "a=b to basket is 49.9 to under 100 and 'city=New York'",
        "a=b to basket is under 0",
        "a=b to city is missing",
        "a=z to everyone else",
    ]
