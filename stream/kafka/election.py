"""The member of the group that holds the commands topic's partition leads, and the others stand by.

Two may both think they lead for a moment. That is safe: the later one's transactions fence the other's.
"""

import logging
import threading
import time
from contextlib import suppress

from confluent_kafka import OFFSET_END, Consumer, KafkaError, KafkaException, TopicPartition

from stream.errors import InputError
from stream.kafka.cluster import Cluster
from stream.kafka.connect import client, explain
from stream.kafka.settings import Settings

log = logging.getLogger(__name__)

_SESSION_MS = 6_000  # the least that brokers allow by default
_CLIENT_ID = "mvt-learner:"  # then the topic prefix


class Election:
    """Polls on a thread of its own, so that a long restore or compile does not cost the lead."""

    def __init__(self, settings: Settings) -> None:
        self.leading = threading.Event()
        self.joined = False  # whether the group has taken it in, as leader or standby
        self._settings = settings
        self._stop = threading.Event()
        self._offsets: list[TopicPartition] = []
        self._shown: list[tuple[str, int, int]] = []
        own = {
            "client.id": _CLIENT_ID + settings.topic_prefix,
            "group.id": settings.group,
            "enable.auto.commit": False,
            "partition.assignment.strategy": "cooperative-sticky",  # a new standby does not disturb the leader
            "session.timeout.ms": settings.properties.get("session.timeout.ms", _SESSION_MS),
            "heartbeat.interval.ms": 500,
            "on_commit": self._committed,
        }
        self._consumer = client(Consumer, settings, own)
        self._consumer.subscribe([settings.commands], on_assign=self._won, on_revoke=self._lost, on_lost=self._lost)
        self._thread = threading.Thread(target=self._run, name="mvt-election", daemon=True)
        self._thread.start()

    def show_progress(self, offsets: list[TopicPartition]) -> None:
        """Sets the group's offsets, soon. They are only for lag tools: the checkpoint has the ones that count.

        They are not sent with the transaction, because that call can hang for good if the broker goes away.
        """
        self._offsets = offsets

    def resign(self) -> None:
        """Hands over at once, if the broker can be told."""
        self._stop.set()
        self._thread.join(2)

    def _run(self) -> None:
        while not self._stop.is_set():
            try:
                message = self._consumer.poll(0.2)
                error = message.error() if message is not None else None
                self._commit()
            except KafkaException as failure:
                error = failure.args[0]
            if error is not None:
                log.warning("in group %s: %s", self._settings.group, explain(self._settings, error))
                self._stop.wait(1)
        with suppress(KafkaException):
            self._commit()
        self._consumer.close()  # which waits for that commit

    def _commit(self) -> None:
        offsets = self._offsets
        wanted = [(each.topic, each.partition, each.offset) for each in offsets]
        if wanted and wanted != self._shown and self.leading.is_set():
            self._shown = wanted
            self._consumer.commit(offsets=offsets, asynchronous=True)

    def _committed(self, error: KafkaError | None, _: list[TopicPartition]) -> None:
        if error is not None:
            self._shown = []  # so that it is tried again

    def _won(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        consumer.incremental_assign([TopicPartition(each.topic, each.partition, OFFSET_END) for each in partitions])
        consumer.pause(partitions)
        if any(each.partition == 0 for each in partitions):
            self.leading.set()
        self.joined = True

    def _lost(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        if any(each.partition == 0 for each in partitions):
            self.leading.clear()
            self._offsets = []


def has_learner(cluster: Cluster, group: str) -> bool:
    """One that died in the last few seconds may still count."""
    return cluster.settings.topic_prefix in _learner_prefixes(cluster, group)


def check_group_is_free(cluster: Cluster) -> None:
    """Learners on different topics with one transactional id would fence each other for ever."""
    settings = cluster.settings
    deadline = time.monotonic() + 2 * _SESSION_MS / 1000  # a dead one stays listed for a while
    while others := _learner_prefixes(cluster, settings.group) - {settings.topic_prefix}:
        if time.monotonic() > deadline:
            raise InputError(
                f"--group: {settings.group!r} is in use with topic prefix {min(others)!r}; choose another group"
            )
        time.sleep(0.5)


def _learner_prefixes(cluster: Cluster, group: str) -> set[str]:
    """The topic prefixes of the learners in the group."""
    return {name.removeprefix(_CLIENT_ID) for name in cluster.client_ids(group) if name.startswith(_CLIENT_ID)}
