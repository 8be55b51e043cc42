"""Who gets which layout."""

import copy
import json
import os
import pickle
import subprocess
import sys
import uuid
from collections import Counter

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from stream import InputError, Learner, Policy, Snapshot
from stream.errors import FormatError
from stream.experiment.catalog import Catalog
from stream.records.envelope import seal
from stream.records.secret import Secret
from stream.records.snapshot import Summary
from tests.bench.pages import PAGES
from tests.support.serving import CHECKOUT, LAYOUT, checkout
from tests.support.snapshots import allowed_layouts, scores, snapshot_of

VISITORS = [f"v{number}" for number in range(2000)]


def layouts(policy, **options):
    return [decision.layout for decision in policy.decide_many(VISITORS, **options)]


def test_a_batch_gives_what_single_calls_give():
    policy = Policy(snapshot_of(checkout(holdout={"share": 0.2}), sequence=7))
    contexts = [[None, {"device": "mobile"}, {"device": "tv"}][number % 3] for number in range(len(VISITORS))]
    exclude = {"image": ["people"]}
    many = policy.decide_many(VISITORS, contexts, exclude)
    single = [policy.decide(visitor, context, exclude) for visitor, context in zip(VISITORS, contexts, strict=True)]
    assert [(d.layout, d.arm, d.snapshot) for d in many] == [(d.layout, d.arm, 7) for d in single]
    assert len({decision.id for decision in many + single}) == 2 * len(VISITORS)
    assert list(many[0].layout) == list(single[0].layout) == list(CHECKOUT["slots"])
    assert policy.decide_many([]) == []


def test_other_processes_agree_on_visitors_and_not_on_strangers(tmp_path):
    snapshot = snapshot_of(PAGES["10 slots of 8"])
    (tmp_path / "snapshot").write_bytes(snapshot.to_bytes())
    script = """
import json, os, sys, stream
policy = stream.Policy(stream.Snapshot.from_bytes(open(sys.argv[1], "rb").read()))
policy.decide()
child = os.fork()
os.write(1, json.dumps([policy.decide("v1").layout, policy.decide().layout, policy.decide().id]).encode() + b"\\n")
child and os.wait()
"""
    command = [sys.executable, "-c", script, tmp_path / "snapshot"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "123"})
    known, strangers, ids = zip(*map(json.loads, output.splitlines()), strict=True)
    assert known == (Policy(snapshot).decide("v1").layout,) * 2
    assert strangers[0] != strangers[1] and ids[0] != ids[1]


def test_the_order_in_the_file_changes_nothing():
    experiment = PAGES["10 slots of 8"]
    backwards = {slot: names[::-1] for slot, names in reversed(experiment.slots.items())}
    reordered = msgspec.structs.replace(experiment, slots=backwards)
    assert layouts(Policy(snapshot_of(experiment))) == layouts(Policy(snapshot_of(reordered)))


def test_a_new_variant_moves_only_those_who_take_it():
    slots = CHECKOUT["slots"] | {"button": ["green", "red", "blue"]}
    before, after = (layouts(Policy(snapshot_of(e))) for e in (checkout(), checkout(slots=slots)))
    moved = [new for old, new in zip(before, after, strict=True) if old != new]
    assert moved and all(layout["button"] == "green" for layout in moved)


def test_a_small_change_in_the_posterior_moves_few_visitors():
    snapshot = snapshot_of(PAGES["3 slots of 8, context"])
    nudge = np.random.default_rng(0).normal(0, 0.002, snapshot.features.size).astype(np.float32)
    posterior = msgspec.structs.replace(snapshot.posterior, mean=snapshot.posterior.mean + nudge)
    later = msgspec.structs.replace(snapshot, posterior=posterior)
    moved = np.mean([a != b for a, b in zip(layouts(Policy(snapshot)), layouts(Policy(later)), strict=True)])
    assert 0 < moved < 0.05


@pytest.mark.parametrize("visitors", [VISITORS, range(2000), [None] * 2000, [""] * 2000])
def test_with_no_evidence_every_variant_is_as_likely(visitors):
    policy = Policy(snapshot_of(checkout(forbid=[]), spread=0))
    counts = Counter(tuple(decision.layout.values()) for decision in policy.decide_many(visitors))
    assert len(counts) == 12 and chisquare(list(counts.values())).pvalue > 1e-7


def test_a_key_is_its_text():
    policy, key = Policy(snapshot_of(PAGES["10 slots of 8"])), uuid.uuid4()
    assert policy.decide(17, id=5) == policy.decide("17", id="5") == policy.decide(np.int64(17), id=5)
    assert policy.decide(key, id=key) == policy.decide(str(key), id=str(key))
    assert policy.decide(id="retry") == policy.decide(id="retry")
    for bad in (1.5, True, b"v"):
        with pytest.raises(InputError, match="visitor: must be text or an integer"):
            policy.decide(bad)


def test_retired_names_are_not_served_and_may_still_be_excluded():
    edited = checkout(slots={"image": ["product", "new"], "title": ["plain", "urgent"]}, forbid=[])
    policy = Policy(snapshot_of(edited, spread=0, catalog=Catalog.of(checkout()).extended(edited)))
    served = layouts(policy, exclude={"image": ["people"], "button": ["red"]})
    assert {str(layout) for layout in served} == {str(layout) for layout in allowed_layouts(edited)}


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        ({"imag": ["none"]}, "'imag' is not a slot; did you mean 'image'"),
        ({"image": ["peple"]}, "exclude.image: 'peple' is not a variant; did you mean 'people'"),
        ({"button": ["red", "blue"]}, "no variant is left for slot 'button'"),
        ({"title": ["plain"], "image": ["product", "people"]}, "exclude: no layout"),
    ],
)
def test_a_bad_exclusion_says_why(exclude, message):
    with pytest.raises(InputError, match=message):
        Policy(snapshot_of(checkout())).decide(exclude=exclude)


def test_the_holdout_is_a_steady_share_and_differs_between_experiments():
    def held(share, name="checkout", seed=0):
        policy = Policy(snapshot_of(checkout(name=name, holdout={"share": share, "layout": LAYOUT}), seed))
        decisions = policy.decide_many(range(10_000))
        assert all(decision.layout == LAYOUT for decision in decisions if decision.arm == "holdout")
        return {visitor for visitor, decision in enumerate(decisions) if decision.arm == "holdout"}

    assert len(held(0.1)) == pytest.approx(1000, abs=120)  # four standard errors
    assert held(0.1) == held(0.1, seed=1) < held(0.2)
    assert len(held(0.1) & held(0.1, "other")) == pytest.approx(100, abs=40)
    assert not held(0)


def test_exclude_overrides_the_holdout_and_changes_no_more_than_it_must():
    policy = Policy(snapshot_of(checkout(forbid=[], holdout={"share": 0.5, "layout": LAYOUT}), spread=5))
    held = [d.layout for d in policy.decide_many(VISITORS, exclude={"image": ["people"]}) if d.arm == "holdout"]
    counts = Counter(layout["image"] for layout in held)
    assert all(layout | {"image": "people"} == LAYOUT for layout in held)
    assert counts.keys() == {"none", "product"} and chisquare(list(counts.values())).pvalue > 0.001


def test_shipping_pins_everyone_unless_excluded():
    shipped = {"title": "urgent", "image": "people", "button": "red"}
    policy = Policy(snapshot_of(checkout(holdout={"share": 0.5}), shipped=shipped))
    assert layouts(policy) == layouts(policy, exclude={"button": ["blue"]}) == [shipped] * len(VISITORS)
    assert layouts(policy, exclude={"image": ["people"]}) == [shipped | {"image": "product"}] * len(VISITORS)
    assert policy.decide(exclude={"image": ["people", "product"]}).layout == LAYOUT | {"image": "none"}


@pytest.mark.parametrize("seed", range(8))
def test_best_averages_over_the_contexts_seen(seed):
    seen = Summary(context_seen={"device": {"mobile": 6, "desktop": 3, "": 1}})
    snapshot = snapshot_of(checkout(), seed, summary=seen)
    every = allowed_layouts(snapshot.experiment)
    by_device = [
        scores(snapshot.features, snapshot.posterior.mean, np.array([snapshot.catalog.encode(a, c) for a in every]))[0]
        for c in ({"device": "mobile"}, {"device": "desktop"}, {})
    ]
    assert Policy(snapshot).best() == every[np.argmax(np.dot([6, 3, 1], by_device))]
    assert Policy(snapshot).best({"device": "desktop"}) == every[np.argmax(by_device[1])]


GOOD = Learner(checkout(holdout={"share": 0.3, "layout": LAYOUT})).snapshot().to_bytes()
BODY = msgspec.msgpack.decode(msgspec.msgpack.decode(GOOD)[3])
JUNK = st.sampled_from([None, True, -1, 0, 2**63, 1e300, float("nan"), "", "red", "title", b"", b"\xff" * 8, [], {}])


def decides_or_is_refused(record):
    try:
        policy = Policy(Snapshot.from_bytes(record))
    except InputError:
        return
    for decision in policy.decide_many(range(20), [{"device": "mobile"}] * 20):
        policy.snapshot.experiment.check_layout(decision.layout, "layout")


@settings(max_examples=200)
@given(st.integers(0, len(GOOD) - 1), st.binary(max_size=8), st.integers(1, 8))
def test_damaged_bytes_are_refused(start, patch, length):
    record = GOOD[:start] + patch + GOOD[start + length :]
    if record != GOOD:
        with pytest.raises(FormatError):
            Snapshot.from_bytes(record)


@settings(max_examples=1500)
@given(st.data())
def test_a_well_sealed_snapshot_with_any_one_part_wrong_is_refused_or_safe(data):
    body = msgspec.msgpack.decode(msgspec.msgpack.encode(BODY))
    parent, key = body, "body"
    while isinstance(parent[key], dict | list) and parent[key] and data.draw(st.integers(0, 7)) < 7:
        parent = parent[key]
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
    match data.draw(st.sampled_from(["replace", "remove", "double"])), parent[key]:
        case "remove", _:
            del parent[key]
        case "double", list() | bytes() as value:
            parent[key] = value * 2
        case _:
            parent[key] = data.draw(JUNK)
    decides_or_is_refused(seal("snapshot", 1, body))


def test_a_copy_of_a_policy_in_use_decides_alike():
    policy = Policy(snapshot_of(checkout(propensities=True), secret=Secret(b"a test's secret")), restarts=1, rounds=1)
    asked = [(visitor, {"device": "mobile"}, None, "id") for visitor in range(50)]
    expected = [policy.decide(*each) for each in asked]
    for copied in (copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
        assert [copied.decide(*each) for each in asked] == expected


def test_a_decision_keeps_nothing_of_the_context_before_it():
    snapshot = snapshot_of(checkout(context={"device": ["mobile", "desktop"], "member": ["yes"]}), spread=1)
    policy, contexts = Policy(snapshot), [{"device": "mobile", "member": "yes"}, {"device": "desktop"}, None, {"a": 1}]
    for visitor, context in enumerate(contexts * 10):
        assert policy.decide(visitor, context).layout == Policy(snapshot).decide(visitor, context).layout
