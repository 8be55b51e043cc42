"""Which records of the snapshot topic count, against a rule that decodes them all."""

import functools
from unittest import mock

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from stream.records import latest
from stream.records.envelope import seal
from stream.records.latest import LatestSnapshots
from stream.records.snapshot import Origin, deletion_record
from tests.support.serving import checkout
from tests.support.snapshots import snapshot_of


@functools.cache
def record(name, sequence, kind="good", started_ms=0):
    origin = Origin(name=name, sequence=sequence, started_ms=started_ms)
    if kind == "deleted":
        return deletion_record(origin)
    if kind == "unknown body":  # its origin can be read, as a later release's may be
        return seal("snapshot", 1, {"origin": origin, "body": {"experiment": 1}})
    if kind == "unknown format":
        return msgspec.msgpack.encode(("snapshot", 99, 0, b""))
    return msgspec.structs.replace(snapshot_of(checkout(name=name)), origin=origin).to_bytes()


def sequences():
    return LatestSnapshots(lambda snapshot: snapshot.sequence)


KINDS = st.sampled_from(["good", "good", "deleted", "unknown body", "unknown format"])
RECORDS = st.tuples(st.sampled_from("abc"), st.integers(1, 6), KINDS, st.integers(0, 1))


@given(st.lists(st.lists(RECORDS, max_size=20), max_size=4), st.sampled_from([0, 3000, 1 << 20]))
def test_it_agrees_with_decoding_every_record_however_little_it_may_hold(batches, limit):
    snapshots, found, best = sequences(), {}, {}
    with mock.patch.object(latest, "MAX_HELD_BYTES", limit):
        for batch in batches:
            for name, sequence, kind, started_ms in batch:
                snapshots.add(record(name, sequence, kind, started_ms))
                assert sum(len(data) for held in snapshots._held.values() for _, data in held) <= limit
                if kind in ("good", "deleted") and (started_ms, sequence) >= best.get(name, (0, 0))[:2]:
                    best[name] = started_ms, sequence, sequence if kind == "good" else None
            found |= snapshots.take().latest
            assert {name: (o.started_ms, o.sequence, kept) for name, (o, kept) in found.items()} == best


def test_a_run_of_newer_snapshots_leaves_its_last_good_one_and_costs_the_others_nothing():
    decoded = []
    snapshots = LatestSnapshots(lambda snapshot: decoded.append((snapshot.origin.name, snapshot.sequence)))
    for sequence in range(1, 101):
        snapshots.add(record("old", sequence))
        snapshots.add(record("new", sequence, "good" if sequence <= 10 else "unknown body"))
    changes = snapshots.take()
    assert {name: origin.sequence for name, (origin, _) in changes.latest.items()} == {"old": 100, "new": 10}
    assert sorted(decoded) == [("new", 10), ("old", 100)]
    ((skip, count),) = changes.skipped.items()
    assert (skip.reason, count) == ("unreadable", 90) and skip.detail.startswith("'new': ")
    assert snapshots.take() == ({}, {})


def test_any_failure_to_prepare_one_snapshot_leaves_the_others():
    snapshots = LatestSnapshots(lambda snapshot: 6 // (snapshot.sequence - 3))
    for name, sequence in [("a", 2), ("a", 3), ("b", 5)]:
        snapshots.add(record(name, sequence))
    assert {name: kept for name, (_, kept) in snapshots.take().latest.items()} == {"a": -6, "b": 3}


def test_a_reader_that_starts_with_a_snapshot_never_goes_back():
    snapshots = LatestSnapshots(lambda snapshot: snapshot, known=[Origin(name="a", sequence=5)])
    snapshots.add(record("a", 4))
    changes = snapshots.take()
    assert not changes.latest and [skip.reason for skip in changes.skipped] == ["older"]
