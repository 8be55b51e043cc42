"""Which snapshot is served, on Apache Kafka."""

import time
from collections import Counter

import msgspec
import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewPartitions

from stream.client.follow import Follower
from stream.control.read import read_published
from stream.records import latest
from stream.records.envelope import seal
from stream.records.snapshot import Origin, deletion_record
from tests.support.processes import until
from tests.support.serving import Topics, checkout
from tests.support.snapshots import snapshot_of

FIRST = snapshot_of(checkout())


def numbered(sequence, name="checkout", **origin):
    experiment, origin = checkout(name=name), Origin(name=name, sequence=sequence, **origin)
    return msgspec.structs.replace(FIRST, experiment=experiment, origin=origin)


def hollow(sequence):
    """Its checksum and origin are good, so only a full parse finds it out."""
    return seal("snapshot", 1, {"origin": Origin(name="checkout", sequence=sequence), "body": {"experiment": 1}})


class Reader:
    def __init__(self, settings):
        self.skipped = Counter()
        self.follower = Follower(settings, lambda reason, count: self.skipped.update({reason: count}))
        self.follower.wait(20)
        assert self.follower.ready

    def serving(self):
        return {name: policy.snapshot.sequence for name, policy in self.follower.policies.items()}

    def comes_to(self, **sequences):
        until(lambda: self.serving() == sequences, 30, self.serving)


@pytest.fixture
def watch(site):
    watches = []
    yield lambda: watches.append(Reader(site.settings)) or watches[-1]
    for each in watches:
        each.follower.close()


def test_of_a_long_backlog_only_the_latest_are_parsed(site, watch, monkeypatch):
    Topics(site.settings).create().publish(*(numbered(n, name) for n in range(1, 1001) for name in ("a", "b", "c")))
    parsed, read_record = [], latest.read_record
    monkeypatch.setattr(latest, "read_record", lambda record: parsed.append(1) or read_record(record))
    assert watch().serving() == {"a": 1000, "b": 1000, "c": 1000}
    assert len(parsed) == 3


def test_bad_and_older_snapshots_are_skipped_and_counted_live_and_at_start(site, watch):
    topics = Topics(site.settings).create().publish(numbered(5))
    live = watch()
    newer_format = msgspec.msgpack.encode(("snapshot", 99, 0, b""))
    no_layout = snapshot_of(checkout(forbid=[{"button": "red"}, {"button": "blue"}]), sequence=8)
    topics.publish(b"junk", None, numbered(7).to_bytes()[:-1], newer_format, no_layout, hollow(9), numbered(4))
    until(lambda: live.skipped == {"unreadable": 6, "older": 1}, 20, lambda: live.skipped)
    fresh = watch()
    assert live.serving() == fresh.serving() == {"checkout": 5}
    assert fresh.skipped == live.skipped
    assert read_published(site.settings)["checkout"][1].sequence == 8  # readable, though no policy can serve it
    topics.publish(numbered(6))
    live.comes_to(checkout=6)


def test_a_deleted_experiment_stays_deleted_until_a_later_snapshot(site, watch):
    topics = Topics(site.settings).create().publish(numbered(1), numbered(1, "other"))
    live = watch()
    topics.publish(deletion_record(Origin(name="checkout", sequence=3)), numbered(2))
    until(lambda: live.skipped["older"])
    live.comes_to(other=1)
    assert watch().serving() == {"other": 1}
    topics.publish(numbered(4))
    live.comes_to(checkout=4, other=1)


def test_only_committed_snapshots_count_and_an_open_transaction_does_not_delay_readiness(site, watch):
    topics = Topics(site.settings).create()
    learner = Producer(topics.config | {"transactional.id": site.settings.group})
    learner.init_transactions(30)
    for sequence, end in [(1, learner.commit_transaction), (2, learner.abort_transaction), (3, lambda: None)]:
        learner.begin_transaction()
        topics.publish(numbered(sequence), producer=learner)
        end()
    live = watch()  # gives up long before the transaction's minute is over
    assert live.serving() == {"checkout": 1}
    learner.commit_transaction()
    live.comes_to(checkout=3)


def test_the_topic_may_come_late_grow_and_be_made_again(site, watch):
    live, topics, name = watch(), Topics(site.settings), site.settings.snapshots
    assert live.serving() == {}
    topics.create(name, partitions=1).publish(numbered(1), numbered(2))
    live.comes_to(checkout=2)

    topics.admin.create_partitions([NewPartitions(name, 8)])[name].result()
    until(lambda: len(topics.admin.list_topics(timeout=10).topics[name].partitions) == 8)
    topics.publish(*(numbered(1, other) for other in "abcd"))
    live.comes_to(checkout=2, a=1, b=1, c=1, d=1)

    topics.delete(name)
    time.sleep(1.5)
    assert live.serving()["checkout"] == 2
    # The new topic is longer than the old one, so its offsets alone would not give it away.
    topics.create(name, partitions=8).publish(numbered(1, started_ms=1), *[b"junk"] * 5)
    live.comes_to(checkout=1, a=1, b=1, c=1, d=1)
    assert not live.skipped["older"]
