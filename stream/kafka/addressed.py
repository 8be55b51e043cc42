"""Writes records and learns their offsets, and reads records back by offset without scanning the topic."""

import time
from collections.abc import Iterable
from typing import Self

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

from stream.errors import FormatError, Unavailable
from stream.kafka.connect import answering, client, explain
from stream.kafka.log import SILENCE_SECONDS, key_of, reading
from stream.kafka.settings import Settings

_NEAR = 4  # offsets; reading past this few is quicker than seeking
_GONE = (KafkaError._PARTITION_EOF, KafkaError._AUTO_OFFSET_RESET, KafkaError.UNKNOWN_TOPIC_OR_PART)


class MissingRecord(FormatError):
    """A record is no longer where it was written."""


def append(settings: Settings, topic: str, records: Iterable[tuple[str, bytes]]) -> list[int]:
    """Writes keys and values to the first partition, outside any transaction. Returns their offsets."""
    offsets: list[int] = []

    def delivered(error: KafkaError | None, message: Message) -> None:
        if error is not None:
            raise KafkaException(error)
        offsets.append(message.offset() or 0)

    own = {"enable.idempotence": True, "message.timeout.ms": 15_000, "compression.type": "zstd"}
    producer = client(Producer, settings, own)
    with answering(settings, f"write to {topic}", f"Write on topic {topic}"):
        for key, value in records:
            producer.produce(topic, value, key, partition=0, on_delivery=delivered)
            while len(producer) > 100:  # or a large table would time out in the queue
                producer.poll(0.1)
        producer.flush()
    return offsets


class Fetcher:
    """For a topic's first partition. It sees uncommitted records too, so ask only for those known to be committed."""

    def __init__(self, settings: Settings, topic: str) -> None:
        self._settings, self._topic = settings, topic
        self._consumer: Consumer | None = None
        self._next = -1

    def fetch(self, offset: int, key: str) -> bytes:
        """Raises MissingRecord unless a record with this key is there, and Unavailable if Kafka falls silent."""
        consumer, deadline = self._positioned(offset), time.monotonic() + SILENCE_SECONDS
        while (message := consumer.poll(max(0, deadline - time.monotonic()))) is not None:
            if (error := message.error()) is None:
                self._next = (message.offset() or 0) + 1
                if self._next <= offset:
                    continue
                if self._next == offset + 1 and key_of(message) == key and (value := message.value()):
                    return value
            elif error.code() == KafkaError._PARTITION_EOF and self._next >= 0:
                consumer = self._positioned(offset, afresh=True)  # the notice may be from before it was written
                continue
            elif error.code() not in _GONE:
                cause = explain(self._settings, error, f"Read on topic {self._topic}")
                raise Unavailable(f"cannot read {self._topic}: {cause}")
            self._next = -1
            raise MissingRecord(f"{self._topic} no longer has the record at offset {offset}")
        self._next = -1
        raise Unavailable(f"cannot read {self._topic}: Kafka did not answer")

    def close(self) -> None:
        if self._consumer is not None:
            self._consumer.close()
            self._consumer, self._next = None, -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _positioned(self, offset: int, *, afresh: bool = False) -> Consumer:
        if self._consumer is None:
            own = {
                "isolation.level": "read_uncommitted",
                "auto.offset.reset": "error",
                # Fetch one batch at a time and next to nothing ahead, since what follows is mostly not wanted.
                "max.partition.fetch.bytes": 65_536,
                "queued.min.messages": 1,
                "fetch.queue.backoff.ms": 1,
                "fetch.wait.max.ms": 10,
            }
            self._consumer = client(Consumer, self._settings, reading(self._settings) | own)
        if afresh or not 0 <= self._next <= offset <= self._next + _NEAR:
            self._next = -1
            self._consumer.assign([TopicPartition(self._topic, 0, offset)])
        return self._consumer
