"""Writes records and learns their offsets, and reads records back by offset without scanning the topic."""

from collections.abc import Iterable
from typing import Self

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

from stream.errors import FormatError
from stream.kafka.cluster import reach
from stream.kafka.connect import cannot_read, client, translating_errors
from stream.kafka.log import SILENCE_SECONDS, key_of, reading
from stream.kafka.settings import Settings

_NEAR = 4  # offsets; reading past this few is quicker than seeking
_END_SECONDS = 10.0  # notice of the topic's end may be old, or come from a broker that has only just taken over
_GONE = (KafkaError._AUTO_OFFSET_RESET, KafkaError.UNKNOWN_TOPIC_OR_PART)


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
    with translating_errors(settings, f"write to {topic}", f"Write on topic {topic}"):
        # A new producer asks for its id when metadata comes while a broker is connected, or else after half a second.
        for _ in range(2):
            producer.list_topics(topic, SILENCE_SECONDS)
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
        consumer, seconds = self._positioned(offset), SILENCE_SECONDS
        while (message := consumer.poll(seconds)) is not None:
            if (error := message.error()) is None:
                self._next = (message.offset() or 0) + 1
                if self._next == offset + 1 and key_of(message) == key and (value := message.value()):
                    return value
                if self._next > offset:
                    break
            elif error.code() == KafkaError._PARTITION_EOF:
                seconds = _END_SECONDS
            elif error.code() in _GONE:
                break
            else:
                raise cannot_read(self._settings, self._topic, error)
        self._next = -1
        if message is None and offset < reach(self._settings).end_offsets([(self._topic, 0)])[self._topic, 0]:
            raise cannot_read(self._settings, self._topic)
        raise MissingRecord(f"{self._topic} no longer has the record at offset {offset}")

    def close(self) -> None:
        if self._consumer is not None:
            self._consumer.close()
            self._consumer, self._next = None, -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _positioned(self, offset: int) -> Consumer:
        if self._consumer is None:
            if not reach(self._settings).describe([self._topic])[self._topic].partitions:
                raise MissingRecord(f"{self._topic} does not exist")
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
        if not 0 <= self._next <= offset <= self._next + _NEAR:
            self._consumer.assign([TopicPartition(self._topic, 0, offset)])
        return self._consumer
