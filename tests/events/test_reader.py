import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream import Learner
from tests.support.events import LAYOUT, T0, conversion, experiment, impression
from tests.support.group import Group

PAGE = experiment(context={"device": ["mobile", "desktop"], "member": ["true", "false"]}, model={"preset": "paper"})
MOBILE = {"device": "mobile", "member": "true"}


def learned(impressions, conversions):
    learner = Learner(PAGE)
    assert learner.add(impressions, conversions) == []
    learner.advance(T0 + 13_000)
    assert learner.counts.converted == 1
    return learner.snapshot().posterior.mean.tolist()


@pytest.mark.parametrize(
    "record",
    [
        impression(7, context=MOBILE),
        b"\0\0\0\0\x2a" + impression("7", context=MOBILE),
        b"\xef\xbb\xbf" + impression("7", context=MOBILE),
        impression("7", "2027-01-02T03:05:00Z", context=MOBILE),
        impression("7", "2027-01-02 08:35:00.000+05:30", context=MOBILE),
        impression("7", "2027-01-01T19:05:00.000400-08:00", context=MOBILE),
        impression("7", T0 + 0.5, context=MOBILE),
        impression("7", context=MOBILE, visitor=None, arm=None, extra={"deep": [[1]]}),
        impression(
            "7",
            context={"device": "mobile", "member": True, "other": None, "geo": {"tags": []}},
            visitor=12,
            arm="holdout",
        ),
        impression("7", context=MOBILE, layout={"image": "none", "banner": "x", "title": "plain"}),
    ],
)
def test_ordinary_spellings_give_the_same_posterior(record):
    edge = [conversion("7", T0 + 10_000, visitor=None, experiment=None)]
    unset = [conversion("7", T0 + 10_000, visitor="", experiment="")]
    assert learned([record], unset) == learned([impression("7", context=MOBILE)], edge)


def test_any_name_that_an_experiment_may_have_is_read():
    names = ['27" screen', "a\\b", "été", "c0", "__class__"]
    page = experiment(slots=dict.fromkeys(names[1:], names), context={names[0]: names})
    learner, layout = Learner(page), dict(zip(names[1:], names, strict=False))
    assert learner.add([impression("a", layout=layout, context={names[0]: names[0]})]) == []
    assert (learner.counts.open, learner.counts.without_context) == (1, 0)


def test_an_rfc_3339_time_keeps_its_last_millisecond():
    learner = Learner(PAGE)
    learner.add([impression(ms, f"2027-01-02T03:05:00.{ms:03}Z") for ms in range(1000)])
    for ms in range(1000):
        learner.advance(T0 + 12_001 + ms)
        assert learner.counts.unconverted == ms + 1


@pytest.mark.parametrize("context", [None, {}, {"device": "tv", "member": "true"}, {"device": None, "member": "true"}])
def test_a_missing_or_undeclared_context_value_adds_no_weight_and_is_counted(context):
    learner = Learner(PAGE)
    learner.add([impression("a", context=context), impression("b", context=MOBILE)])
    assert (learner.counts.open, learner.counts.without_context) == (2, 1)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (None, "tombstone"),
        (b"", "not JSON"),
        (b"\0\0\0\0\1\x02a\x08page", "Avro or Protobuf"),
        (b'{"experiment": "page", "id": "\xff"}', "UTF-8"),
        (b'{"x": ' + b"[" * 100_000, "nested too deeply"),
        (b"[]", "Expected `object`"),
        (json.dumps({"id": "a", "time": T0, "layout": LAYOUT}).encode(), "experiment"),
        (impression("a", "2027-01-02T03:05:00"), "no UTC offset"),
        (impression("a", "yesterday"), "not RFC 3339"),
        (impression("a", "0001-01-01T00:00:00Z"), "year 1"),
        (impression("a", None), "time: missing"),
        (impression("a", T0 // 1000), "epoch seconds"),
        (impression("a", T0 * 1000), "epoch microseconds"),
        (impression("", T0), "id: "),
        (impression("a" * 513), "id: "),
        (impression("a", layout={"title": "urgnt", "image": "none"}), "layout.title: unknown variant 'urgnt'"),
        (impression("a", layout={"title": 2, "image": "none"}), "layout.title: unknown variant '2'"),
        (impression("a", layout={"title": "plain"}), "layout.image: missing"),
        (impression("a", arm="control"), "arm: "),
    ],
)
def test_an_unusable_impression_is_counted_with_its_cause_and_spoils_no_other(record, cause):
    learner = Learner(PAGE)
    (reason,) = learner.add([impression("before"), record, impression("after")])
    assert cause in reason
    assert (learner.counts.rejected, learner.counts.open) == (1, 2)


def test_visitor_attribution_needs_a_visitor():
    learner = Learner(experiment(attribution="visitor"))
    shown = [impression("a"), impression("b", visitor=""), impression("c", visitor="v1")]
    reasons = learner.add(shown, [conversion("c", experiment="page"), conversion()])
    assert [reason.split(":")[0] for reason in reasons] == ["visitor", "visitor", "visitor", "impression"]
    assert learner.counts.open == 1


def test_a_mixed_batch_reads_the_same_before_and_after_the_other_experiments_are_known():
    group, frame = Group(PAGE), b"\0\0\0\0\1"
    others = [impression("x", T0 + 1, experiment="other", layout=None), impression("y", 5, experiment="other")]
    records = [
        others[0],
        impression("a"),
        frame + impression("b"),
        None,
        frame + others[1],
        frame + b"\2",
        impression("c"),
    ]
    for _ in range(2):
        reading = group.add_impressions(records)
        assert reading.time_ms.tolist() == [T0 + 1, T0, T0, -1, -1, -1, T0]
        assert (reading.foreign, list(reading.rejected), group.counts("page").open) == (2, [3, 5], 3)


def test_an_event_more_than_the_grace_ahead_of_its_append_time_is_refused():
    group = Group(PAGE)
    for add, event in ((group.add_impressions, impression), (group.add_conversions, conversion)):
        reading = add([event("a", T0 + 2000), event("b", T0 + 2001)], np.array([T0, T0]))
        assert {place: error.reason for place, error in reading.rejected.items()} == {1: "future_time"}
        assert reading.time_ms.tolist() == [T0 + 2000, -1]


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from(["page", T0, "plain"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["title", "image", "device"]), inner),
    max_leaves=4,
)
FIELDS = st.sampled_from(["id", "impression", "experiment", "time", "layout", "visitor", "context", "arm"])


@settings(max_examples=300)
@given(st.lists(st.dictionaries(FIELDS, JSON, max_size=2), max_size=10), st.integers(0, 999))
def test_every_record_ends_in_exactly_one_counter(changes, seed):
    rng = random.Random(seed)
    valid = {"id": "a", "impression": "a", "experiment": "page", "time": T0, "layout": LAYOUT}
    records = [json.dumps(valid | change).encode() for change in changes]
    for record in list(records):
        cut = rng.randrange(len(record))
        records.append(record[:cut] + rng.randbytes(rng.randrange(3)) + record[cut + rng.randrange(3) :])
    learner = Learner(PAGE)
    learner.add(records, records)
    learner.advance(T0 + rng.choice([0, 10**6]))
    c = learner.counts
    fates = [c.open, c.converted, c.unconverted, c.duplicate, c.late, c.unknown, c.rejected, c.foreign]
    fates += [c.waiting, c.matched, c.unmatched, c.late_conversions, c.duplicate_conversions, c.unheeded]
    assert (sum(fates), min(fates)) == (2 * len(records), 0)
