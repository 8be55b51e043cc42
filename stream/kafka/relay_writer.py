"""Ingest's producer. It writes to each topic's first partition, in order (see markers.py)."""

import time
from collections.abc import Callable
from typing import Any

import msgspec
from confluent_kafka import KafkaError, KafkaException, Message, Producer

from stream.errors import Unavailable
from stream.kafka import markers
from stream.kafka.connect import client, explain
from stream.kafka.settings import Settings

_DELIVERY_MS = 30_000
_PARTING_SECONDS = 2.0  # once asked to stop


class RelayWriter:
    """Every method raises Unavailable or KafkaException once a record has failed. The writer is then finished with."""

    def __init__(self, settings: Settings, stopping: Callable[[], bool]) -> None:
        self._settings, self._stopping = settings, stopping
        self._last: dict[tuple[str, bytes], int] = {}  # the last sequence number, by topic and stream
        # The callback must not refer to `self`: the cycle would keep the client's threads alive until a collection.
        failures: list[tuple[str | None, KafkaError]] = []

        def failed(error: KafkaError, message: Message) -> None:
            failures.append((message.topic(), error))

        own = {
            "enable.idempotence": True,
            "acks": "all",
            "compression.type": "lz4",
            "linger.ms": 20,
            "message.timeout.ms": _DELIVERY_MS,
            "queue.buffering.max.kbytes": 65_536,
            "delivery.report.only.error": True,
            "on_delivery": failed,
        }
        self._failures, self._producer = failures, client(Producer, settings, own)

    def put_event(self, topic: str, stream: bytes, sequence: int, event: bytes, *, is_note: bool = False) -> None:
        """The first event of a stream must come after a marker that has its partition's position."""
        key = markers.event_key(stream, self._last.get((topic, stream), -1), sequence)
        self._last[topic, stream] = sequence
        self.put(topic, key + markers.NOTE_SUFFIX if is_note else key, event)

    def put_marker(self, topic: str, marker: markers.Marker) -> None:
        self.put(topic, markers.MARKER_KEY, msgspec.json.encode(marker))

    def put(self, topic: str, key: bytes | None, value: bytes | None, **more: Any) -> None:
        while True:
            try:
                return self._producer.produce(topic, value, key, partition=0, **more)
            except BufferError:
                self.flush()
            except KafkaException as error:
                raise self._failure(topic, error.args[0]) from None

    def flush(self) -> None:
        """Returns once Kafka has all that was put."""
        started = time.monotonic()
        while self._producer.flush(0.2) and not self._failures:
            if self._stopping() and time.monotonic() > started + _PARTING_SECONDS:
                raise Unavailable("Kafka did not confirm the last events")
        if self._failures:
            raise self._failure(*self._failures[0])

    def close(self) -> None:
        self._producer.purge(blocking=False)

    def _failure(self, topic: str | None, error: KafkaError) -> Unavailable:
        return Unavailable(f"cannot write to {topic}: {explain(self._settings, error, f'Write on topic {topic}')}")
