"""The learner's transactional producer. Starting one fences every earlier learner of its group."""

import time
from collections.abc import Callable
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from stream.kafka.cluster import Cluster
from stream.kafka.connect import client
from stream.kafka.settings import Settings

_PATIENCE_SECONDS = 20.0
_PARTING_SECONDS = 2.0  # once asked to stop


class Delivery:
    """Where a record was written. Known once the writer has been flushed, or has committed."""

    def __init__(self, offset: int = -1) -> None:
        self.offset = offset

    def __call__(self, error: KafkaError | None, message: Message) -> None:
        if error is None:
            self.offset = message.offset() or 0


class Writer:
    """Every method raises KafkaException if the transaction cannot go on. The writer is then finished with."""

    def __init__(self, settings: Settings, stopping: Callable[[], bool]) -> None:
        self._settings, self._stopping = settings, stopping
        self._topics: set[str] = set()
        own = {
            "transactional.id": settings.group,
            # A dead learner's open transaction hides other groups' snapshots for this long.
            "transaction.timeout.ms": 15_000,
            "compression.type": "lz4",
            "message.max.bytes": 17 << 20,
            "batch.size": 900_000,
            "linger.ms": 5,
            "retry.backoff.ms": 10,
        }
        self._producer = client(Producer, settings, own)
        self._until_done(self._producer.init_transactions)

    def abort_orphans(self, topics: list[str]) -> None:
        """Ends whatever an earlier learner left open in these topics.

        Fencing should have. But a broker that is killed during a transaction can come back without writing its
        marker, and this producer's first commit would then commit those records too.
        """
        if topics:
            self.begin()
            for topic in topics:
                self.put(topic, "aborted", b"")
            self._producer.flush(_PATIENCE_SECONDS)
            self._until_done(self._producer.abort_transaction)

    def begin(self) -> None:
        self._producer.begin_transaction()

    def put(self, topic: str, key: str | bytes | None, value: bytes | None, **more: Any) -> None:
        self._topics.add(topic)
        while True:
            try:
                return self._producer.produce(topic, value, key, partition=0, **more)
            except BufferError:
                self._producer.poll(0.05)  # the queue empties, or its records time out and fail the transaction
            except KafkaException as error:
                self._name_missing_right(error)
                raise

    def put_tracked(self, topic: str, key: str, value: bytes) -> Delivery:
        self.put(topic, key, value, on_delivery=(delivery := Delivery()))
        return delivery

    def flush(self) -> None:
        """Waits for what has been put. If any of it failed, the commit will."""
        started = time.monotonic()
        while self._producer.flush(1.0):
            if self._out_of_patience(started):
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT, "Kafka did not confirm the learner's records"))

    def commit(self) -> None:
        self._until_done(self._producer.commit_transaction)

    def close(self) -> None:
        self._producer.purge(blocking=False)

    def _until_done(self, call: Callable[[float], None]) -> None:
        """In short tries, so that a signal is heard while the broker is away."""
        started = time.monotonic()
        while True:
            try:
                return call(1.0)
            except KafkaException as error:
                if not error.args[0].retriable() or self._out_of_patience(started):
                    self._name_missing_right(error)
                    raise

    def _out_of_patience(self, started: float) -> bool:
        return time.monotonic() > started + (_PARTING_SECONDS if self._stopping() else _PATIENCE_SECONDS)

    def _name_missing_right(self, error: KafkaException) -> None:
        """Kafka's error does not say which of a transaction's topics was refused, so this asks."""
        if error.args[0].code() in (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError._STATE):
            Cluster.of(self._settings).check_may_write(sorted(self._topics))
