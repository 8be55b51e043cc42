"""Reads a topic of the product's own, outside any consumer group."""

import time
from collections.abc import Iterable, Iterator
from typing import Self

from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, Consumer, KafkaError, Message, TopicPartition

from stream.errors import Unavailable
from stream.kafka.connect import cannot_read, client, translating_errors
from stream.kafka.settings import Settings

__all__ = ["OFFSET_END", "SILENCE_SECONDS", "Log", "Message", "entries", "key_of", "latest", "reading"]

SILENCE_SECONDS = 15.0


def reading(settings: Settings, *, committed: bool = True) -> dict[str, object]:
    """What every consumer with assigned partitions is set to."""
    return {
        "group.id": settings.group,  # required, though never joined
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "isolation.level": "read_committed" if committed else "read_uncommitted",
        "fetch.queue.backoff.ms": 10,
    }


class Log:
    """A topic that does not exist reads as empty. Raises Unavailable if Kafka falls silent."""

    def __init__(
        self,
        settings: Settings,
        topic: str,
        start: int = OFFSET_BEGINNING,
        *,
        committed: bool = True,
        kept: bool = False,
    ) -> None:
        """A log that is `kept` open asks less often. It hears of records as soon, but of the topic's end later."""
        self._settings, self._topic = settings, topic
        wait_ms = 250 if kept else 20
        own = {"auto.offset.reset": "earliest", "fetch.wait.max.ms": wait_ms, "queued.max.messages.kbytes": 16_384}
        self._consumer = client(Consumer, settings, reading(settings, committed=committed) | own)
        try:
            with translating_errors(settings, f"read {topic}"):
                found = self._consumer.list_topics(topic, SILENCE_SECONDS / 3).topics[topic]
            if found.error and found.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                raise cannot_read(settings, topic, found.error)
        except Unavailable:
            self.close()
            raise
        self._unfinished = set(found.partitions)
        self._consumer.assign(
            [TopicPartition(topic, p, start if p == 0 else OFFSET_BEGINNING) for p in found.partitions]
        )

    def to_end(self) -> Iterator[Message]:
        """Every committed record, and perhaps a few that come while it reads."""
        heard = time.monotonic()
        while self._unfinished:
            if messages := self._consumer.consume(1000, 0.01):
                yield from self._records(messages)
                heard = time.monotonic()
            elif time.monotonic() > heard + SILENCE_SECONDS:
                raise cannot_read(self._settings, self._topic)

    def more(self, seconds: float = 0.0) -> list[Message]:
        return self._records(self._consumer.consume(1000, seconds))

    def close(self) -> None:
        self._consumer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _records(self, messages: list[Message]) -> list[Message]:
        records = []
        for message in messages:
            if (error := message.error()) is None:
                records.append(message)
            elif error.code() == KafkaError._PARTITION_EOF:
                self._unfinished.discard(message.partition() or 0)
            else:
                raise cannot_read(self._settings, self._topic, error)
        return records


def latest(settings: Settings, topic: str, prefix: str = "") -> dict[str, bytes]:
    """The last value of each key that starts with `prefix`, as compaction would leave them."""
    values: dict[str, bytes | None] = {}
    with Log(settings, topic) as log:
        for message in log.to_end():
            if (key := key_of(message)).startswith(prefix):
                values[key] = message.value()
    return {key: value for key, value in values.items() if value is not None}


def entries(messages: Iterable[Message]) -> Iterator[tuple[int, int, str, bytes | None]]:
    """The offset, time, key and value of those in the first partition."""
    own = (message for message in messages if message.partition() == 0)
    return ((message.offset() or 0, message.timestamp()[1], key_of(message), message.value()) for message in own)


def key_of(message: Message) -> str:
    return (message.key() or b"").decode(errors="replace")
