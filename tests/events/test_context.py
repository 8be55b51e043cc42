"""Which context values match, and what is said of those that do not."""

import json

import msgspec
import numpy as np
import pytest

from stream import Policy
from stream.client.records import impression_of
from stream.events.dropped import HIDDEN
from tests.support.events import T0, experiment, impression, reader_of
from tests.support.snapshots import snapshot_of

PAGE = experiment(context={"device": ["mobile", "desktop"], "member": ["true", "false"]})
FINE = {"device": "mobile", "member": True}


def recorded(snapshot, context):
    """What `record` sends."""
    event = impression_of(Policy(snapshot).decide("v1", context), snapshot, "v1", context)
    event.time = T0
    return msgspec.json.encode(event)


def dropped(contexts, page=PAGE):
    records = [impression(f"i{n}", context=context, visitor="alice") for n, context in enumerate(contexts)]
    return reader_of(page).impressions(records, None)[1].dropped_context


@pytest.mark.parametrize(
    ("names", "value", "match"),
    [
        (["2", "3"], 3.0, "3"),
        (["2", "3.0"], 3.0, "3.0"),
        (["2", "3.0"], 3, "3.0"),
        (["3", "3.0"], 3.0, "3.0"),
        (["3.0", "3"], 3, "3"),
        (["2.50", "3"], 2.5, "2.50"),
        (["2", "3"], 3.5, None),
        (["3.1", "4"], "3.10", None),
        (["007", "8"], 7, None),
        (["1", "0"], True, None),
        (["True", "False"], True, "True"),
        (["desktop", "mobile"], " Mobile ", "mobile"),
        (["Straße", "Weg"], "STRASSE", "Straße"),
        (["mobile", "Mobile"], "Mobile", "Mobile"),
        (["mobile", "Mobile"], "MOBILE", None),
        (["mobile", "desktop"], ["mobile"], None),
        (["mobile", "desktop"], "mobile\ud83d", None),
    ],
)
def test_a_value_matches_alike_in_decisions_and_events(names, value, match):
    page = experiment(context={"key": names})
    snapshot, code = snapshot_of(page, spread=1), names.index(match) + 1 if match else 0
    direct = impression("a", context={"key": value})
    batch, reading = reader_of(page).impressions(
        [direct, b"\xef\xbb\xbf" + direct, recorded(snapshot, {"key": value})], None
    )
    assert batch.codes[:, -1].tolist() == [code] * 3
    assert reading.dropped_context.total() == (0 if match else 3)
    policy = Policy(snapshot)
    for visitor in range(20):
        expected = policy.decide(visitor, {"key": match}).layout
        assert policy.decide(visitor, {"key": value}).layout == expected
        assert policy.decide_many([visitor], [{"key": value}])[0].layout == expected


def test_numpys_scalars_match_as_pythons_do():
    (column,) = snapshot_of(experiment(context={"key": ["3", "true"]})).catalog.context_columns.values()
    assert [column.code_of(value) for value in (np.int64(3), np.float32(3), np.True_)] == [1, 1, 2]


def test_dropped_values_are_counted_and_other_keys_matter_only_when_one_is_missing():
    contexts = [FINE | {"device": "tv", "page": "home"}] * 700 + [FINE | {"page": "home"}] * 500
    contexts += [None, {}, FINE | {"device": None}, FINE | {"device": "iOS 17", "member": 2}]
    assert dropped(contexts) == {(1, "device", "tv"): 700, (1, "device", "iOS 17"): 1, (1, "member", "2"): 1}


@pytest.mark.parametrize("crowd", [FINE, None, {}, {"member": True}, FINE | {"device": "tv"}])
def test_a_lone_misspelt_key_is_found(crowd):
    contexts = [crowd] * 3210 + [{"devce": "mobile", "member": True}] + [crowd] * 1789
    assert dropped(contexts)[1, "devce", None] == 1


def test_a_common_misspelt_key_is_counted_from_a_sample():
    assert dropped([{"devce": "mobile", "member": True}] * 5000) == {(1, "devce", None): 5000}


@pytest.mark.parametrize(
    "secret",
    [
        "ann@example.com",
        "6f9619ff-8b86-d011-b42d-00c04fc964ff",
        "deadbeefdeadbeefdeadbeefdeadbeef",
        "10.0.0.1",
        "fe80::1",
        "+44 20 7946 0958",
        "221 Baker Street",
        "https://example.com/ann",
        "user-4711",
        4711234,
    ],
)
def test_what_could_name_a_person_is_never_named(secret):
    context = {"device": secret, str(secret): 1}
    assert dropped([context]) == {(1, "device", HIDDEN): 1}
    assert str(secret).encode() not in recorded(snapshot_of(PAGE), context)


def test_nor_is_the_records_own_visitor():
    assert dropped([FINE | {"device": "alice"}]) == {(1, "device", HIDDEN): 1}


def test_what_is_named_is_bounded_in_size():
    words = [str(n).translate(str.maketrans("0123456789", "abcdefghij")) for n in range(3000)]
    many_keys = [{f"{word} {'long ' * 6}{letter * 20}": 1 for letter in "abcdefghijklm"} for word in words]
    found = dropped([FINE | {"device": f"{word}{' longer' * 5}"} for word in words] + many_keys)
    assert 30 < len(found) < 100
    assert max(len(value or key) for _, key, value in found) == 40


def test_a_retired_key_is_not_missed():
    before = snapshot_of(PAGE).catalog
    page = experiment(context={"device": ["mobile", "desktop"]})
    event = json.loads(recorded(snapshot_of(page, catalog=before.extended(page)), {"device": "mobile", "page": "a"}))
    assert event["context"] == {"device": "mobile"}


def test_record_names_a_misspelt_key_without_its_value():
    record = recorded(snapshot_of(PAGE), {"devce": "mobile", "member": True, "email": "ann@example.com"})
    assert json.loads(record)["context"] == {"member": "true", "devce": None, "email": None}
    assert reader_of(PAGE).impressions([record], None)[1].dropped_context.keys() == {
        (1, "devce", None),
        (1, "email", None),
    }
