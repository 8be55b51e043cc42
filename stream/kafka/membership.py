"""Shares the sources' partitions among the instances of `ingest`, and stores their offsets in the consumer group.

Two may both read a partition for a moment. That is safe: the learner skips what is written twice (see markers.py).
"""

import logging
import threading
import time
from collections.abc import Collection
from contextlib import suppress

from confluent_kafka import OFFSET_END, Consumer, KafkaError, KafkaException, TopicPartition

from stream.errors import InputError
from stream.kafka.cluster import Cluster
from stream.kafka.connect import client, explain
from stream.kafka.election import SESSION_MS, member_of_group, unlike_member
from stream.kafka.progress import PartitionKey
from stream.kafka.settings import Settings

log = logging.getLogger(__name__)

_CLIENT_ID = "mvt-ingest:"  # then the digest of its rules


class Membership:
    """Reads nothing itself. It polls on a thread of its own, so that a wait for a registry does not cost its place."""

    def __init__(self, settings: Settings, topics: Collection[str], digest: str) -> None:
        self.partitions: frozenset[PartitionKey] | None = None  # None until the group has taken it in
        self._settings, self._topics = settings.in_group(settings.ingest_group), topics
        self._assigned_so_far: set[PartitionKey] = set()
        self._offsets: list[TopicPartition] = []
        self._committing: list[TopicPartition] | None = None
        self._stop = threading.Event()
        own = member_of_group(settings, settings.ingest_group, _CLIENT_ID + digest)
        own["topic.metadata.refresh.interval.ms"] = 5_000  # a new partition holds the watermark until it is assigned
        self._consumer = client(Consumer, settings, own)
        self._consumer.subscribe(list(topics), on_assign=self._assigned, on_revoke=self._revoked, on_lost=self._lost)
        self._thread = threading.Thread(target=self._run, name="mvt-membership", daemon=True)
        self._thread.start()

    def store(self, offsets: list[TopicPartition]) -> None:
        """Commits them soon. If that fails, the next call mends it."""
        self._offsets = offsets

    def leave(self) -> None:
        """Commits the last offsets and hands over at once, if the broker can be told."""
        self._stop.set()
        self._thread.join(5)

    def _run(self) -> None:
        while not self._stop.is_set():
            try:
                message = self._consumer.poll(0.1)
                error = message.error() if message is not None else None
                self._commit()
            except KafkaException as failure:
                error = failure.args[0]
            if error is not None:
                about_topic = error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
                group = self._settings.group
                right = f"Read on topic {', '.join(self._topics)}" if about_topic else f"Read on group {group}"
                log.warning("in group %s: %s", group, explain(self._settings, error, right))
                self._stop.wait(1)
        with suppress(KafkaException):
            self._commit()
        self._consumer.close()  # which waits for that commit

    def _commit(self) -> None:
        if (offsets := self._offsets) and offsets is not self._committing:
            self._committing = offsets
            self._consumer.commit(offsets=offsets, asynchronous=True)

    def _assigned(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        """Called after every rebalance, with the partitions that are new to this member."""
        consumer.incremental_assign([TopicPartition(each.topic, each.partition, OFFSET_END) for each in partitions])
        consumer.pause(partitions)
        self._assigned_so_far |= _keys(partitions)
        self.partitions = frozenset(self._assigned_so_far)

    def _revoked(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        self._assigned_so_far -= _keys(partitions)
        self.partitions = frozenset(self._assigned_so_far)

    def _lost(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        """The session also runs out when the coordinator's broker dies. So reading goes on until it has rejoined."""
        self._assigned_so_far -= _keys(partitions)


def check_same_rules(cluster: Cluster, digest: str, stop: threading.Event) -> None:
    """Raises InputError if the group has other rules at work. Each file would then see only some of the partitions."""
    if unlike_member(cluster, group := cluster.settings.ingest_group, _CLIENT_ID, digest, stop):
        raise InputError(
            f"group {group} is running another sources file, or other options; "
            "stop those instances first, and keep all rules in one file"
        )


def is_being_read(cluster: Cluster, topic: str) -> bool:
    """Whether an instance has a partition of it. One that was killed stays listed for a while, so this waits."""
    deadline = time.monotonic() + 2 * SESSION_MS / 1000
    while topic in cluster.assigned_topics(cluster.settings.ingest_group):
        if time.monotonic() > deadline:
            return True
        time.sleep(0.5)
    return False


def _keys(partitions: list[TopicPartition]) -> set[PartitionKey]:
    return {(each.topic, each.partition) for each in partitions}
