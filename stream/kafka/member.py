"""A member of a consumer group that reads nothing: it is there to be assigned partitions, and to store offsets."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress

from confluent_kafka import OFFSET_END, Consumer, KafkaError, KafkaException, TopicPartition

from stream.kafka.connect import client, explain
from stream.kafka.progress import PartitionKey
from stream.kafka.settings import Settings

log = logging.getLogger(__name__)

SESSION_MS = 6_000  # the least that brokers allow by default
_POLL_SECONDS = 0.1


class Member(ABC):
    """Polls on a thread of its own, so that its owner may be busy for long without losing its place.

    That thread calls the methods that a subclass fills in, and it starts with this constructor. So call that last.
    """

    def __init__(
        self, settings: Settings, group: str, client_id: str, topics: Collection[str], more: Mapping[str, object]
    ) -> None:
        self._settings, self._group, self._topics = settings, group, topics
        self._offsets: list[TopicPartition] = []
        self._sent: list[tuple[str, int, int]] = []
        self._stop = threading.Event()
        own = {
            "client.id": client_id,
            "group.id": group,
            "enable.auto.commit": False,
            "partition.assignment.strategy": "cooperative-sticky",  # a new member disturbs the others least
            "session.timeout.ms": settings.properties.get("session.timeout.ms", SESSION_MS),
            "heartbeat.interval.ms": 500,
            "on_commit": self._committed,
        }
        self._consumer = client(Consumer, settings, {**own, **more})
        self._consumer.subscribe(
            list(topics),
            on_assign=self._take,
            on_revoke=lambda _, partitions: self._revoked(_keys(partitions)),
            on_lost=lambda _, partitions: self._session_lost(_keys(partitions)),
        )
        self._thread = threading.Thread(target=self._run, name="mvt-member", daemon=True)
        self._thread.start()

    def store(self, offsets: list[TopicPartition]) -> None:
        """Commits them soon, and again if that fails."""
        self._offsets = offsets

    def leave(self, seconds: float) -> None:
        """Commits the last offsets and hands over at once, if the broker can be told within `seconds`."""
        self._stop.set()
        self._thread.join(seconds)

    @abstractmethod
    def _assigned(self, keys: set[PartitionKey]) -> None:
        """Called after every rebalance, with the partitions that are new to this member."""

    @abstractmethod
    def _revoked(self, keys: set[PartitionKey]) -> None:
        """These partitions are going to another member."""

    @abstractmethod
    def _session_lost(self, keys: set[PartitionKey]) -> None:
        """The group may have given these to another member. Or the coordinator's broker died, and nobody has them."""

    def _run(self) -> None:
        while not self._stop.is_set():
            try:
                self._poll()
            except KafkaException as failure:
                self._report(failure.args[0])
                self._stop.wait(1)
        with suppress(KafkaException):
            self._commit()
        self._consumer.close()  # which waits for that commit

    def _poll(self) -> None:
        message = self._consumer.poll(_POLL_SECONDS)
        self._commit()
        if message is not None and message.error() is not None:
            raise KafkaException(message.error())

    def _report(self, error: KafkaError) -> None:
        about_topic = error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
        right = f"Read on topic {', '.join(self._topics)}" if about_topic else f"Read on group {self._group}"
        cause = explain(self._settings.in_group(self._group), error, right)
        if error.code() == KafkaError.INVALID_SESSION_TIMEOUT:
            cause += "; set session.timeout.ms in --kafka-config to at least the brokers' group.min.session.timeout.ms"
        log.warning("in group %s: %s", self._group, cause)

    def _commit(self) -> None:
        offsets = self._offsets
        wanted = [(each.topic, each.partition, each.offset) for each in offsets]
        if wanted and wanted != self._sent:
            self._sent = wanted
            self._consumer.commit(offsets=offsets, asynchronous=True)

    def _committed(self, error: KafkaError | None, _: list[TopicPartition]) -> None:
        if error is not None:
            self._sent = []  # so that it is tried again

    def _take(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        consumer.incremental_assign([TopicPartition(each.topic, each.partition, OFFSET_END) for each in partitions])
        consumer.pause(partitions)
        self._assigned(_keys(partitions))


def _keys(partitions: list[TopicPartition]) -> set[PartitionKey]:
    return {(each.topic, each.partition) for each in partitions}
