"""Placeholders and UUIDs, in events and in decisions."""

import uuid
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from stream import Learner, Policy
from stream.events.arrays import VISITOR_SALT
from stream.events.ids import PLACEHOLDERS, canonical, hash_ids
from tests.support.events import T0, conversion, experiment, impression, reader_of
from tests.support.snapshots import snapshot_of

UUID = "6f9619ff-8b86-d011-b42d-00c04fc964ff"
NOBODY = ["", "undefined", "null", "NULL", "None", "NaN", "[object Object]", str(uuid.UUID(int=0))]
NEARLY_UUIDS = st.text("09afAFgG-{}\0é", min_size=30, max_size=40) | st.text("09afAF", min_size=31, max_size=33)
UUIDS = st.builds(lambda id, spell: spell(str(id)), st.uuids(), st.sampled_from([str, str.upper, "{{{}}}".format]))


@given(st.lists(st.none() | st.integers() | st.text() | st.sampled_from(sorted(PLACEHOLDERS)) | NEARLY_UUIDS | UUIDS))
def test_a_batch_is_hashed_as_each_id_is_spelled_alone(ids):
    expected = [xxh3_64_intdigest(canonical("" if id is None else str(id)).encode()) for id in ids]
    assert hash_ids(ids).tolist() == expected
    assert hash_ids(ids * 200).tolist() == expected * 200


@pytest.mark.parametrize("text", ["Alice", "0", "AB12", "NULLS", UUID.upper() + "0", "G" + UUID.upper()[1:]])
def test_any_other_id_keeps_its_spelling(text):
    assert canonical(text) == text


@pytest.mark.parametrize("attribution", ["impression", "visitor"])
@pytest.mark.parametrize("id", [UUID, UUID.replace("-", ""), f"{{{UUID}}}"])
def test_a_uuid_is_the_same_in_either_case(attribution, id):
    learner = Learner(experiment(attribution=attribution))
    shown = [impression(id.upper(), visitor=id.upper()), impression(id, T0 + 1, visitor=id)]
    assert learner.add(shown, [conversion(id.title(), visitor=id.title())]) == []
    learner.advance(T0 + 60_000)
    assert (learner.counts.converted, learner.counts.unconverted, learner.counts.duplicate) == (1, 0, 1)


def test_placeholder_visitors_are_not_one_person():
    learner = Learner(experiment())
    learner.add([impression(n, visitor=NOBODY[n % len(NOBODY)]) for n in range(1000)])
    learner.add([impression(f"own-{n}", visitor="v1") for n in range(8)])
    learner.advance(T0 + 60_000)
    assert (learner.counts.unconverted, learner.counts.capped) == (1008, 3)


@pytest.mark.parametrize("nobody", NOBODY[1:])
def test_a_placeholder_is_refused_only_where_it_is_the_key(nobody):
    by_id, by_visitor = Learner(experiment()), Learner(experiment(attribution="visitor"))
    shown = [impression(nobody, visitor="v1"), impression("a", visitor=nobody)]
    bought = [conversion(nobody, visitor=nobody), conversion(nobody, visitor="v1"), conversion("a", visitor=nobody)]
    for learner, field in ((by_id, "id"), (by_visitor, "visitor")):
        reasons = [reason.partition(": missing or a placeholder")[0] for reason in learner.add(shown, bought)]
        assert reasons == [field, "impression"]
        assert (learner.counts.open, learner.counts.open_converted) == (1, 1)


def test_a_conversion_also_gives_the_hash_of_its_own_spelling_until_old_windows_have_closed():
    pages = experiment(), experiment(name="cart", attribution="visitor")
    records = [conversion(UUID.upper(), T0), conversion(UUID.upper(), T0 + 1), conversion(UUID, T0)]
    records += [conversion(None, T0, visitor=UUID.upper())]
    batch, _ = reader_of(*pages, exact_ids_until_ms=T0).conversions(records, None)
    new, old = xxh3_64_intdigest(UUID.encode()), xxh3_64_intdigest(UUID.upper().encode())
    salt = int(VISITOR_SALT)
    assert Counter(zip(batch.key.tolist(), batch.time_ms.tolist(), batch.second_key.tolist(), strict=True)) == {
        (new, T0, False): 2,
        (new, T0 + 1, False): 1,
        (old, T0, True): 1,
        (new ^ salt, T0, False): 1,
        (old ^ salt, T0, True): 1,
    }
    assert not np.any(reader_of(*pages).conversions(records, None)[0].second_key)


def test_decisions_follow_the_same_rules():
    policy = Policy(snapshot_of(experiment(holdout={"share": 0.3}), spread=0))
    for id in (uuid.UUID(int=n * 0xABCDEF0123456789ABCDEF) for n in range(1, 40)):
        upper = str(id).upper()
        decisions = [policy.decide(id), policy.decide(upper), policy.decide(id=upper), *policy.decide_many([upper])]
        assert len({(str(decision.layout), decision.arm) for decision in decisions}) == 1
        assert decisions[2].id == upper
    for nobody in NOBODY:
        assert all(policy.decide(nobody, id=n) == policy.decide(id=n) for n in range(20))
        assert len({str(decision.layout) for decision in policy.decide_many([nobody] * 200)}) > 3
        assert policy.decide(id=nobody).id != policy.decide(id=nobody).id
