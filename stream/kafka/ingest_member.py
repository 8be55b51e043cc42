"""Shares the sources' partitions among the instances of `ingest`, and stores their offsets in the consumer group.

Two may both read a partition for a moment. That is safe: the learner skips what is written twice (see markers.py).
"""

import threading
import time
from collections.abc import Collection

from stream.errors import InputError
from stream.kafka.cluster import Cluster
from stream.kafka.election import unlike_member
from stream.kafka.member import SESSION_MS, Member
from stream.kafka.progress import PartitionKey
from stream.kafka.settings import Settings

_CLIENT_ID = "mvt-ingest:"  # then the digest of its rules


class IngestMember(Member):
    def __init__(self, settings: Settings, topics: Collection[str], digest: str) -> None:
        self.partitions: frozenset[PartitionKey] | None = None  # None until the group has taken it in
        self._assigned_so_far: set[PartitionKey] = set()
        more = {"topic.metadata.refresh.interval.ms": 5_000}  # a new partition holds the watermark until it is assigned
        super().__init__(settings, settings.ingest_group, _CLIENT_ID + digest, topics, more)

    def _assigned(self, keys: set[PartitionKey]) -> None:
        self._assigned_so_far |= keys
        self.partitions = frozenset(self._assigned_so_far)

    def _revoked(self, keys: set[PartitionKey]) -> None:
        self._assigned_so_far -= keys
        self.partitions = frozenset(self._assigned_so_far)

    def _session_lost(self, keys: set[PartitionKey]) -> None:
        """Reading goes on until it has joined again."""
        self._assigned_so_far -= keys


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
