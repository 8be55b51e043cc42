"""The share, `force` and tokens, as a policy heeds them."""

import os
import re
from collections import Counter

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream import InputError, Learner, Policy, Snapshot
from stream.records.reactions import Fall, Reactions
from stream.records.secret import Secret
from stream.records.withdrawals import Withdrawal
from tests.support.events import LAYOUT, SLOTS, experiment
from tests.support.snapshots import snapshot_of

KEY = bytes(range(65, 81))
URGENT = {"title": "urgent", "image": "people"}
NO_PEOPLE = (Withdrawal("image", "people", "", "", 1.0, 0),)
CROWD = range(200)


def policy(seed=0, key=KEY, state=None, **fields):
    page = experiment(**{"control": LAYOUT} | fields)
    return Policy(snapshot_of(page, seed, sd=1.0, sequence=seed + 1, secret=Secret(key), **state or {}))


def pages(decisions):
    return [(each.layout, each.arm) for each in decisions]


def test_raising_the_share_keeps_those_who_were_in_and_each_share_has_its_holdout():
    before, visitors = {}, range(20_000)
    for share in (0, 0.1, 0.5, 1):
        own = policy(share=share, holdout={"share": 0.2})
        decisions = own.decide_many(visitors)
        assert pages(decisions[:200]) == pages(map(own.decide, CROWD))
        assert all(each.layout == LAYOUT for each in decisions if each.arm == "off")
        inside = {n: (each.layout, each.arm) for n, each in enumerate(decisions) if each.arm != "off"}
        assert len(inside) == pytest.approx(share * len(visitors), rel=0.06)
        assert Counter(arm for _, arm in inside.values())["holdout"] == pytest.approx(0.2 * len(inside), rel=0.12)
        assert before.items() <= inside.items()
        before = inside


def test_a_token_keeps_a_visitor_with_no_id_on_their_side_of_the_share():
    first = policy(share=0.3).decide_many([None] * 200, tokens=[None] * 200)
    again = policy(1, share=0.3).decide_many([None] * 200, tokens=[each.token for each in first])
    assert pages(again) == pages(first)
    assert {each.arm for each in first} == {"off", "bandit"}
    assert "off" not in {each.arm for each in policy(2).decide_many([None] * 200, tokens=[e.token for e in first])}


@pytest.mark.parametrize("state", [{}, {"paused": True}, {"shipped": LAYOUT}, {"withdrawn": NO_PEOPLE}])
def test_force_shows_any_layout_and_does_not_outlast_its_request(state):
    own = policy(state=state, share=0.5, holdout={"share": 0.5})
    for visitor in range(20):
        usual, forced = own.decide(visitor), own.decide(visitor, force={"image": "people"})
        assert (forced.layout, forced.arm) == (usual.layout | {"image": "people"}, "forced")
        assert own.decide(visitor, force=URGENT).layout == URGENT
        assert pages([own.decide(visitor, token=forced.token), own.decide(visitor, force={})]) == pages([usual] * 2)


def test_force_keeps_to_the_rules():
    own = policy(forbid=[URGENT])
    assert {each.layout["title"] for each in own.decide_many(CROWD, force={"image": "people"})} == {"plain"}
    for force, exclude, cause in [
        (URGENT, None, "bans every layout with title=urgent image=people"),
        ({"image": "none"}, {"image": ["none"]}, "bans every layout"),
        ({"image": "peple"}, None, "did you mean 'people'"),
        ({"imag": "none"}, None, "did you mean 'image'"),
        ({"image": ["none"]}, None, "give variants by slot"),
        ("people", None, "give variants by slot"),
    ]:
        with pytest.raises(InputError, match=f"^force.*{cause}"):
            own.decide("v1", exclude=exclude, force=force)


@pytest.mark.parametrize("propensities", [False, True])
@pytest.mark.parametrize("visitors", [CROWD, [None] * 200], ids=["named", "anonymous"])
def test_a_token_holds_through_learning_and_edits(visitors, propensities):
    first = policy(holdout={"share": 0.3}, propensities=propensities).decide_many(visitors, tokens=[None] * 200)
    tokens = [each.token for each in first]
    assert all(re.fullmatch(r"[\w.~-]{1,80}", token, re.ASCII) for token in tokens)
    later = policy(1, slots={"image": ["video", *SLOTS["image"][::-1]], "title": SLOTS["title"]})
    assert pages(later.decide_many(visitors)) != pages(first)
    for old, new in zip(first, later.decide_many(visitors, tokens=tokens), strict=True):
        assert new == msgspec.structs.replace(old, id=new.id, token_status="kept")
        assert new.id != old.id


@pytest.mark.parametrize(
    ("change", "exclude"),
    [
        ({"state": {"withdrawn": NO_PEOPLE}}, None),
        ({"slots": SLOTS | {"image": ["none", "product"]}}, None),
        ({"forbid": [{"image": "people", "title": title} for title in SLOTS["title"]]}, None),
        ({}, {"image": ["people"]}),
    ],
)
def test_a_visitor_who_loses_one_variant_keeps_the_others(change, exclude):
    first, later = policy(), policy(1, **change)
    for old, visitor in zip(map(first.decide, CROWD), CROWD, strict=True):
        new = later.decide(visitor, exclude=exclude, token=old.token)
        assert new.token_status == ("replaced" if old.layout["image"] == "people" else "kept")
        assert (new.layout["title"], new.layout["image"] != "people") == (old.layout["title"], True)
        assert first.decide(visitor, token=new.token).layout == new.layout


def test_a_token_keeps_nobody_on_a_demoted_variant():
    old = policy().decide("v1", exclude={"image": ["none", "product"]})
    later = policy(1, state={"reactions": Reactions(falls=(Fall("variant", "image", "people", 0, 0.0, 0.01),))})
    new = later.decide("v1", token=old.token)
    assert (new.token_status, new.layout["title"]) == ("replaced", old.layout["title"])


def test_a_new_slot_is_drawn_and_the_old_ones_are_kept():
    first, later = policy(), policy(1, slots=SLOTS | {"badge": ["no", "yes"]}, control=None)
    pairs = [(old := first.decide(n), later.decide(n, token=old.token)) for n in CROWD]
    assert all(old.layout.items() < new.layout.items() for old, new in pairs)
    assert {new.layout["badge"] for _, new in pairs} == {"no", "yes"}


@pytest.mark.parametrize("change", [{"state": {"paused": True}}, {"state": {"shipped": LAYOUT}}, {"share": 0}])
def test_a_control_overrules_a_token_which_holds_again_afterwards(change):
    old = policy().decide("v1", exclude={"image": ["none"]})
    during = policy(1, **change).decide("v1", token=old.token)
    assert (during.layout, during.token, during.token_status) == (LAYOUT, old.token, "overruled")
    newcomer = policy(1, **change).decide("v2")
    assert pages([policy(2).decide("v2", token=newcomer.token)]) == pages([policy(2).decide("v2")])


def assert_ignored(own, token, visitor="v1"):
    made = own.decide(visitor, id="i", token=token)
    assert made == msgspec.structs.replace(own.decide(visitor, id="i"), token_status="invalid")


def test_no_one_can_change_a_token_or_use_anothers():
    own = policy(propensities=True)
    token = own.decide("v1").token
    others = [own.decide("v1", exclude={"image": [image]}).token for image in SLOTS["image"]]
    wrong = [token[:at] + new + token[at + 1 :] for at in range(len(token)) for new in ("", "0", "A", ".", "\0", "é")]
    wrong += [other[:-16] + token[-16:] for other in others] + [token[:at] for at in range(1, len(token))]
    wrong += [own.decide("v2").token, own.decide().token, policy(name="cart").decide("v1").token]
    wrong += [policy(key=b"a guess").decide("v1").token, token * 1_000, token.encode(), 7, "\ud800"]
    for each in wrong:
        if each != token:
            assert_ignored(own, each)
    assert_ignored(own, token, visitor=None)
    assert own.decide(17, token=own.decide("17").token).token_status == "kept"


@settings(max_examples=50)
@given(st.text("bhops019af.~-\0é", min_size=1))
def test_any_text_is_an_invalid_token(text):
    assert_ignored(policy(), text)


def test_each_learner_has_its_own_secret_which_only_a_snapshots_bytes_hold():
    one, other = (Learner(experiment()).snapshot() for _ in range(2))
    assert_ignored(Policy(other), token := Policy(one).decide("v1").token)
    assert Policy(Snapshot.from_bytes(one.to_bytes())).decide("v1", token=token).token_status == "kept"
    assert KEY.decode() not in repr(policy().snapshot)
    with pytest.raises(TypeError):
        msgspec.json.encode(one.secret)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_gives_other_ids_than_its_parent():
    own, (reading, writing) = policy(), os.pipe()
    for _ in range(2):  # one of the two leaves spare ids
        own.decide()
        if not (child := os.fork()):
            os.write(writing, own.decide().id.encode())
            os._exit(0)
        os.waitpid(child, 0)
        assert os.read(reading, 32).decode() != own.decide().id
    os.close(reading), os.close(writing)
