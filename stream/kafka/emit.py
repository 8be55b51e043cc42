"""Produces events, and says when Kafka has them."""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, TypeAlias

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from stream.errors import InputError
from stream.kafka.connect import check_consumer_properties, client, explain
from stream.kafka.settings import Settings

log = logging.getLogger(__name__)

DELIVERY_SECONDS = 5.0
DECISION_WAIT_SECONDS = 2.0

Receipt: TypeAlias = Future[str | None]  # None once Kafka has every record, or else what went wrong


class _Batch:
    def __init__(self, emitter: "Emitter", topic: str, size: int) -> None:
        self.receipt: Receipt = Future()
        self.receipt.set_running_or_notify_cancel()  # a caller who stops waiting does not recall the records
        self._emitter, self._topic, self._left = emitter, topic, size

    def delivered(self, error: KafkaError | None, _: Message) -> None:
        self._left -= 1
        if error is not None:
            self.fail(error)
        elif not self._left:
            self._emitter.answered_at = time.monotonic()
            self._settle(None)

    def fail(self, error: object) -> None:
        if not self.receipt.done():
            cause = explain(self._emitter.settings, error, f"Write on topic {self._topic}")
            self._settle(f"{self._topic}: {cause}")

    def _settle(self, failure: str | None) -> None:
        with self._emitter.lock:
            if not self.receipt.done():
                self.receipt.set_result(failure)


class Emitter:
    """May be shared by threads. What is sent while one request to Kafka is under way goes together in the next."""

    def __init__(self, settings: Settings) -> None:
        check_consumer_properties(settings)  # a `Client` makes this first, and its consumer on another thread
        self.settings = settings
        self.lock = threading.RLock()
        self.answered_at = time.monotonic()  # or when there was last nothing to answer
        self._broken = self._closed = False
        self._producer = self._connect()
        self._thread = threading.Thread(target=self._run, name="mvt-events", daemon=True)
        self._thread.start()

    def send(self, topic: str, records: Sequence[bytes]) -> Receipt:
        """Never blocks. `records` must not be empty."""
        batch, producer = _Batch(self, topic, len(records)), self._producer
        if not len(producer):
            self.answered_at = time.monotonic()
        # One call for all. Given one record at a time, the producer's thread would wake and send the first by itself.
        messages: list[dict[str, Any]] = [{"value": record} for record in records]
        try:
            if producer.produce_batch(topic, messages, on_delivery=batch.delivered) < len(messages):
                batch.fail(next(message["_error"] for message in messages if "_error" in message))
        except (BufferError, KafkaException) as error:
            batch.fail(error.args[0])
        return batch.receipt

    def wait_limit_seconds(self) -> float:
        """Seconds for which a decision may wait on its impression: none once Kafka has been silent that long."""
        return max(0.0, self.answered_at + DECISION_WAIT_SECONDS - time.monotonic())

    def close(self) -> None:
        """Waits a little for records whose callers did not."""
        self._closed = True
        self._thread.join(2 * DECISION_WAIT_SECONDS)

    def _connect(self) -> Producer:
        own = {
            "enable.idempotence": True,
            "acks": "all",
            "linger.ms": 0,
            "sticky.partitioning.linger.ms": 10,
            "max.in.flight": 1,
            "message.timeout.ms": int(DELIVERY_SECONDS * 1000),
            "queue.buffering.max.kbytes": 131_072,
            "error_cb": self._note,
        }
        return client(Producer, self.settings, own)

    def _note(self, error: KafkaError) -> None:
        self._broken |= error.fatal()

    def _run(self) -> None:
        while not self._closed:
            try:
                self._producer.poll(0.2)
            except KafkaException:  # how the library reports a fatal error
                self._broken = True
            if self._broken:
                log.warning("the event producer failed for good; starting another")
                self._stop_producer(0)
                time.sleep(0.2)
                try:
                    self._broken, self._producer = False, self._connect()
                except InputError as error:  # such as a login token that cannot be had just now
                    log.warning("%s", error)
        self._stop_producer(self.wait_limit_seconds())

    def _stop_producer(self, seconds: float) -> None:
        try:
            self._producer.flush(seconds)
            self._producer.purge(blocking=False)
            self._producer.flush(0.2)
        except KafkaException as error:
            log.warning("stopping the event producer: %s", explain(self.settings, error.args[0]))
