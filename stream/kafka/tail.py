"""Reads a topic from its start and goes on reading, through outages and even if the topic is made again."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, TopicPartition

from stream.errors import Unavailable
from stream.kafka.cluster import Cluster, TopicInfo
from stream.kafka.connect import Denied, client, explain, is_denied
from stream.kafka.log import reading
from stream.kafka.settings import Settings

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0  # between checks of the topic's id and partitions
_POLL_SECONDS = 0.2
_REPEAT_LOG_SECONDS = 60.0


class TailBatch(NamedTuple):
    messages: list[Message]
    caught_up: bool  # every partition has been read to the end of what is committed, at least once
    topic_id: str | None  # None while it is not known


class Tail:
    """A topic that does not exist reads as empty. Other threads may read `connected`, `denied` and `trouble`."""

    def __init__(self, settings: Settings, topic: str, stop: threading.Event, *, committed: bool = True) -> None:
        self.connected = self.denied = False
        self.trouble: str | None = "no answer yet"
        self._settings, self._name, self._stop, self._committed = settings, topic, stop, committed
        self._cluster: Cluster | None = None
        self._consumer: Consumer | None = None
        self._topic: TopicInfo | None = None
        self._unfinished: set[int] = set()
        self._description: Future[TopicInfo] | None = None
        self._check_at = 0.0
        self._warned_at: float | None = None

    def batches(self) -> Iterator[TailBatch]:
        """Gives a batch, often empty, several times a second until `stop` is set. Faults are logged and retried.

        After a fault, or if the topic is made again or gains partitions, it starts from the beginning again.
        """
        while not self._stop.is_set():
            try:
                self._check_topic()
                messages = self._read()
            except Exception as error:  # were the reading to end, the reader's state would grow stale for good
                self._report(error.args[0] if isinstance(error, KafkaException) else error)
                self._topic = None
                self._stop.wait(_CHECK_SECONDS)
            else:
                yield TailBatch(
                    messages, self._topic is not None and not self._unfinished, self._topic and self._topic.id
                )
        self._close_consumer()
        self._cluster = self._description = None

    def _check_topic(self) -> None:
        """Asks what the topic is now, without waiting for the answer."""
        if self._cluster is None:
            self._cluster = Cluster.of(self._settings)
        if self._description is None:
            if time.monotonic() >= self._check_at:
                self._description = self._cluster.describe_later(self._name)
        elif self._description.done():
            answer, self._description, self._check_at = self._description, None, time.monotonic() + _CHECK_SECONDS
            try:
                self._found(answer.result())
            except Unavailable as error:
                self._report(error)

    def _found(self, topic: TopicInfo) -> None:
        if not (self.denied and topic.partitions):  # the right to describe a topic is not the right to read it
            self._recovered()
        if self._topic and (topic.id, topic.partitions) == (self._topic.id, self._topic.partitions):
            return
        # A new consumer each time: an old one would remember the leader epochs of a deleted topic.
        self._close_consumer()
        self._unfinished = set(range(topic.partitions))
        if not topic.partitions:
            log.warning("topic %s does not exist; `mvt-stream apply` creates it", self._name)
        else:
            own = {
                "group.id": f"{self._settings.group}.workers",  # required, though never joined
                "auto.offset.reset": "earliest",
                "queued.max.messages.kbytes": 16_384,
            }
            self._consumer = client(Consumer, self._settings, reading(self._settings, committed=self._committed) | own)
            self._consumer.assign([TopicPartition(self._name, number, OFFSET_BEGINNING) for number in self._unfinished])
        self._topic = topic

    def _read(self) -> list[Message]:
        if self._consumer is None:
            self._stop.wait(0.01 if self._description else _POLL_SECONDS)
            return []
        first = self._consumer.poll(_POLL_SECONDS)
        records = []
        for message in [] if first is None else [first, *self._consumer.consume(100, 0)]:
            if (error := message.error()) is None:
                records.append(message)
            elif error.code() == KafkaError._PARTITION_EOF:
                self._unfinished.discard(message.partition() or 0)
                if self.denied:
                    self._recovered()
            elif error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED or error.fatal():
                raise KafkaException(error)
        return records

    def _recovered(self) -> None:
        if self._warned_at is not None:
            log.info("%s can be read again", self._name)
        self.connected, self.denied, self.trouble, self._warned_at = True, False, None, None

    def _close_consumer(self) -> None:
        if self._consumer is not None:
            self._consumer.close()
            self._consumer = None

    def _report(self, error: object) -> None:
        self.connected, self.trouble = False, explain(self._settings, error, f"Read on topic {self._name}")
        self.denied = isinstance(error, Denied) or is_denied(error)
        if self._warned_at is None or time.monotonic() > self._warned_at + _REPEAT_LOG_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("cannot read %s, and will keep trying: %s", self._name, self.trouble)
