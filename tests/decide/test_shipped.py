"""Shipping by context."""

import msgspec
import numpy as np
import pytest

from stream import InputError, Learner, Policy, Snapshot
from stream.experiment.actions import Command, Ship
from stream.experiment.shipping import ContextLayout
from stream.records.commands import Queued
from stream.records.definitions import StoredDefinition
from stream.records.envelope import unseal
from stream.records.withdrawals import Withdrawal
from tests.support.serving import checkout
from tests.support.snapshots import allowed_layouts, snapshot_of

CONTEXT = {"device": ["mobile", "desktop", "tv"], "country": ["de", "fr"], "tier": ["free", "paid"]}
SLOTS = {"title": ["plain", "urgent"], "image": ["none", "product", "people"]}
MOBILE, REST = {"title": "urgent", "image": "people"}, {"title": "plain", "image": "none"}
RULES = [{"context": {"device": "mobile"}, "layout": MOBILE}, {"context": {}, "layout": REST}]


def page(**changes):
    return checkout(**{"slots": SLOTS, "context": CONTEXT, "forbid": []} | changes)


@pytest.mark.parametrize("seed", range(12))
def test_every_way_to_decide_gives_the_first_rule_that_matches(seed):
    rng = np.random.default_rng(seed)
    experiment = page(holdout={"share": 0.5}, propensities=True, forbid=[{"title": "urgent", "image": "none"}])
    layouts = allowed_layouts(experiment)

    def some_context(extra=()):
        keys = rng.permutation(list(CONTEXT))[: rng.integers(1, 4)].tolist()
        return {key: str(rng.choice([*CONTEXT[key], *extra])) for key in keys}

    rules = [ContextLayout(some_context(), rng.choice(layouts)) for _ in range(seed)]
    rules.append(ContextLayout({}, rng.choice(layouts)))
    learner = Learner(experiment)
    learner.ship(rules)
    policy = Policy(Snapshot.from_bytes(learner.snapshot().to_bytes()))
    contexts = [{}, *(some_context(["undeclared"]) for _ in range(39))]
    expected = [next(rule.layout for rule in rules if rule.context.items() <= each.items()) for each in contexts]

    for exclude in (None, {"image": ["people"]}):
        many = policy.decide_many(range(40), contexts, exclude)
        single = [policy.decide(visitor, context, exclude) for visitor, context in enumerate(contexts)]
        assert [each.layout for each in many] == [each.layout for each in single]
        assert {(each.arm, each.propensity) for each in many + single} == {("bandit", 1)}
        for decision, layout in zip(many, expected, strict=True):
            if exclude and layout["image"] == "people":
                assert decision.layout["title"] == layout["title"] and decision.layout["image"] != "people"
                assert decision.layout in layouts
            else:
                assert decision.layout == layout
    codes = np.array([learner.catalog.encode({}, context) for context in contexts])
    assert [learner.catalog.decode(row)[0] for row in policy.choose(np.arange(40), codes).tolist()] == expected


@pytest.mark.parametrize("seed", range(6))
def test_a_withdrawn_variant_is_served_only_by_the_rule_that_has_it(seed):
    withdrawn = (Withdrawal("image", "people", "error", "at most +20%", 2.0, 0),)
    shipped = {"shipped": REST, "shipped_by_context": Ship.of(RULES).by_context}
    policy = Policy(snapshot_of(page(control=REST), seed, withdrawn=withdrawn, **shipped))
    found = policy.decide_many(["a", "b"], [{"device": "mobile"}, {"device": "tv"}], {"image": ["none"]})
    assert [each.layout for each in found] == [MOBILE, REST | {"image": "product"}]


def test_only_rules_by_context_need_the_new_formats_and_they_are_stored_whole():
    learner = Learner(page())
    for choice, version in ((RULES, 2), (RULES[1:], 1), (RULES, 2), (None, 1)):
        action = Ship.of(choice)
        assert learner.ship(choice) and not learner.ship(choice)
        command, snapshot = Queued(Command("checkout", action)).to_bytes(), learner.snapshot().to_bytes()
        assert unseal("command", command)[0] == unseal("snapshot", snapshot)[0] == version
        assert Queued.from_bytes(command).command.action == action
        stored = msgspec.msgpack.encode(StoredDefinition.of(learner._live.definition))
        for kept in (Snapshot.from_bytes(snapshot), msgspec.msgpack.decode(stored, type=StoredDefinition).opened()):
            assert Ship(kept.shipped, kept.shipped_by_context) == action
    assert learner.history()[1].what == (
        "ship title=urgent image=people to device=mobile; ship title=plain image=none to everyone else"
    )


@pytest.mark.parametrize(
    "edit",
    [
        {"slots": SLOTS | {"image": ["none", "product"]}},
        {"context": CONTEXT | {"device": ["desktop"]}},
        {"context": {}},
        {"forbid": [MOBILE]},
    ],
)
def test_an_edit_that_a_rule_would_not_survive_is_refused_until_shipping_is_undone(edit):
    learner = Learner(page())
    learner.ship(RULES)
    with pytest.raises(InputError, match=r"the shipped layout for device=mobile.*ship checkout --undo"):
        learner.apply(page(**edit))
    learner.ship(None)
    assert learner.apply(page(**edit))


def test_rules_outlive_an_edit_that_leaves_their_names_alone():
    learner = Learner(page())
    learner.ship(RULES)
    learner.apply(page(context={"age": ["old"], "device": ["watch", "mobile"]}))
    policy = Policy(Snapshot.from_bytes(learner.snapshot().to_bytes()))
    found = policy.decide_many(range(3), [{"device": device} for device in (" Mobile", "watch", "tv")])
    assert [each.layout for each in found] == [MOBILE, REST, REST]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([], "end the rules with one whose context is empty"),
        (RULES[:1], "end the rules with one whose context is empty"),
        (RULES * 2, "so it must be the last"),
        ([RULES[0]] * 256 + RULES[1:], "257 rules by context; keep to 256"),
        ([RULES[0] | {"context": {"devise": "tv"}}, RULES[1]], "did you mean 'device'"),
        ([RULES[0] | {"layout": {"title": "plain"}}, RULES[1]], "for device=mobile: slot 'image' is missing"),
        ("title=plain", "give variants by slot, or rules"),
    ],
)
def test_bad_rules_are_refused(rules, message):
    with pytest.raises(InputError, match=message):
        Learner(page()).ship(rules)
