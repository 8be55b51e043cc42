"""Propensities, against how often layouts are really shown."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from estimators.bandits import ips

from stream import Policy, Snapshot
from stream.decide import propensity
from stream.records.reactions import LayoutProbe, Reactions
from stream.records.withdrawals import ControlTraffic
from tests.bench.pages import page
from tests.support.serving import CHECKOUT, LAYOUT, checkout
from tests.support.snapshots import snapshot_of

MOBILE = {"device": "mobile"}


def snapshot(sequence=1, shipped=None, **fields):
    return snapshot_of(checkout(propensities=True, **fields), sd=0.15, sequence=sequence, shipped=shipped)


@pytest.mark.parametrize(
    ("fields", "exclude"),
    [
        ({}, None),
        ({}, {"image": ["product"]}),
        ({"holdout": {"share": 0.3}}, {"button": ["blue"]}),
        ({"holdout": {"share": 0.3, "layout": LAYOUT}}, None),
        ({"holdout": {"share": 0.3, "layout": LAYOUT}}, {"image": ["people"]}),
        ({"slots": {f"s{n}": list("abcd") for n in range(6)}, "forbid": [{"s0": "a", "s1": "b"}]}, {"s2": ["c"]}),
    ],
)
def test_a_propensity_is_how_often_its_layout_is_shown(fields, exclude):
    policy, visitors = Policy(snapshot(**fields)), 30_000
    for context in (MOBILE, {"device": "desktop"}):
        decisions = policy.decide_many(range(visitors), [context] * visitors, exclude)
        shown = Counter((str(decision.layout), decision.propensity) for decision in decisions)
        assert len(shown) == len({layout for layout, _ in shown})  # whatever the arm
        for (_, chance), count in shown.most_common(10):
            hits = min(1_000, chance * policy._propensities.draws)
            assert count / visitors == pytest.approx(chance, rel=4 * np.sqrt((1 - chance) * (1 / hits + 1 / count)))
        assert all(0 < chance <= 1 for _, chance in shown)


def test_what_is_certain_has_a_propensity_of_one():
    shipped = Policy(snapshot(shipped=LAYOUT, holdout={"share": 0.5}))
    assert shipped.decide("v1").propensity == shipped.decide("v1", exclude={"image": ["people"]}).propensity == 1
    one_left = {"title": ["urgent"], "image": ["none", "product"], "button": ["red"]}
    assert Policy(snapshot()).decide("v1", exclude=one_left).propensity == 1


def test_workers_and_threads_agree_whatever_they_were_asked_before():
    original = snapshot(holdout={"share": 0.1})
    asked = [(n, [MOBILE, None][n % 2], [None, None, {"button": ["red"]}][n % 3], "id") for n in range(300)]
    first, second = Policy(original), Policy(Snapshot.from_bytes(original.to_bytes()))
    expected = [first.decide(*each) for each in asked]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda each: second.decide(*each), asked[::-1])) == expected[::-1]
    many = Policy(original).decide_many(range(0, 300, 6), [MOBILE] * 50)
    assert [decision.propensity for decision in many] == [decision.propensity for decision in expected[::6]]


def test_asking_changes_no_layout():
    asking, plain = Policy(snapshot()), Policy(snapshot_of(checkout(), sd=0.15))
    decisions = [plain.decide(visitor) for visitor in range(50)]
    assert [decision.layout for decision in decisions] == [asking.decide(visitor).layout for visitor in range(50)]
    assert b"propensity" not in msgspec.json.encode(decisions)


@pytest.mark.parametrize("options", [{}, {"restarts": 1, "rounds": 1}])
@pytest.mark.parametrize(
    "fields",
    [
        {"holdout": {"share": 0.2}},
        {"model": {"interactions": False}},
        {"forbid": [{"title": "urgent", "image": "people"}]},  # some swaps are forbidden
        {"context": {"device": ["mobile"], "basket": "number", "zone": list(map(str, range(300)))}},
        {"slots": CHECKOUT["slots"] | {f"s{n}": list("abcd") for n in range(5)}, "control": None, "forbid": []},
    ],
)
def test_ruling_out_draws_changes_no_propensity(monkeypatch, fields, options):
    monkeypatch.setattr(propensity, "MOST_DRAWS", 1_500)
    monkeypatch.setattr(propensity, "_FEW_CONTEXTS", 0)
    probe = LayoutProbe("", 0, (("button", "red"),), 0.3)
    traffic = ControlTraffic(0.05, {"image": 0.2, "button": 0.2})
    given = msgspec.structs.replace(
        snapshot(**{"control": LAYOUT} | fields), control_traffic=traffic, reactions=Reactions(probe)
    )
    asked = [
        (n, MOBILE | {"zone": n % 2}, [None, {"image": ["product"]}, {"image": ["people"]}][n % 3]) for n in range(40)
    ]
    found = []
    for common_layouts in (0, len(asked)):
        monkeypatch.setattr(propensity, "_COMMON_LAYOUTS", common_layouts)
        policy = Policy(given, **options)
        found.append([policy.decide(*each).propensity for each in asked])
    assert found[0] == found[1] and len(set(found[0])) > 3


def test_the_inverse_is_unbiased_even_from_few_draws(monkeypatch):
    """Each layout's weights add up to one for each decision, so in all they count the layouts."""
    monkeypatch.setattr(propensity, "MOST_DRAWS", 40)
    monkeypatch.setattr(propensity, "_HITS", 10)
    even = page("even", [2, 2], propensities=True)
    policies = (Policy(snapshot_of(even, spread=0, sequence=sequence)) for sequence in range(1, 601))
    decisions = [each for n, policy in enumerate(policies) for each in policy.decide_many(range(n * 20, n * 20 + 20))]
    assert np.mean([1 / decision.propensity for decision in decisions]) == pytest.approx(4, rel=0.015)


def test_on_a_huge_page_it_stops_at_a_floor_above_zero():
    policy = Policy(snapshot_of(page("huge", [2] * 64, propensities=True), spread=0))
    assert 100 < policy._propensities.draws < 1_000
    assert policy.decide("v1").propensity == 1 / (policy._propensities.draws + 1)


def test_an_inverse_propensity_estimate_recovers_a_layouts_rate():
    rng, estimator, shown = np.random.default_rng(0), ips.Estimator(), 0
    for sequence in range(1, 11):
        policy = Policy(snapshot(sequence, holdout={"share": 0.2}))
        for decision in policy.decide_many(range(sequence * 10_000, (sequence + 1) * 10_000)):
            target = decision.layout == LAYOUT
            shown += target
            estimator.add_example(decision.propensity, float(rng.random() < (0.6 if target else 0.1)), float(target))
    assert 2_000 < shown < 30_000
    assert estimator.get() == pytest.approx(0.6, abs=0.04)
