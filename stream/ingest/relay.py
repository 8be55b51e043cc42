"""Relays a fixed set of partitions until a fault or a rebalance. A new relay then starts from the stored offsets."""

import logging
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack

from xxhash import xxh3_64_hexdigest

from stream.errors import Unavailable
from stream.events.wire import BadEvent
from stream.ingest.monitor import IngestMonitor
from stream.ingest.router import Router, RuleOutput, fate_of
from stream.ingest.rules import Rule
from stream.kafka import markers
from stream.kafka.cluster import LEAST_RECORD_BYTES, Cluster
from stream.kafka.dead_letters import DeadLetters
from stream.kafka.log import Message
from stream.kafka.progress import PartitionKey
from stream.kafka.relay_writer import RelayWriter
from stream.kafka.source_reader import SourceReader

log = logging.getLogger(__name__)

_REGISTRY_RETRY_SECONDS = 1.0
_REPEAT_LOG_SECONDS = 60.0


class Relay:
    def __init__(
        self,
        cluster: Cluster,
        routers: Mapping[str, Router],
        digests: Mapping[str, str],
        partitions: Collection[PartitionKey],
        monitor: IngestMonitor,
        stop: threading.Event,
        stack: ExitStack,
    ) -> None:
        """`digests` has one for each topic's rules. Puts its clients on `stack`, which closes them."""
        self._settings = settings = cluster.settings
        self._routers, self._monitor, self._stop = routers, monitor, stop
        self.reader = SourceReader(cluster, partitions)
        stack.callback(self.reader.close)
        self._writer = RelayWriter(settings, stop.is_set)
        stack.callback(self._writer.close)
        self._dead_letters = DeadLetters(settings, LEAST_RECORD_BYTES - 10_000)
        self._editions = {
            topic: xxh3_64_hexdigest(f"{settings.group} {id} {digests[topic]}".encode())
            for topic, id in self.reader.topic_ids.items()
        }
        self._targets = {topic: set(map(self._target, routers[topic].rules)) for topic in self._editions}
        for topic, targets in self._targets.items():
            # An earlier file may have had rules for the other input topic, which would wait for this source for ever.
            for other in {settings.impressions, settings.conversions} - targets:
                self._writer.put_marker(other, markers.Retirement(topic, complete=True, group=settings.ingest_group))
        self.report()  # so that the learner knows the editions before it meets their events

    def step(self) -> None:
        """Relays one batch."""
        for key, records in self.reader.poll():
            if not self._relay(key, records):
                break
        self._dead_letters.write(self._writer)

    def report(self) -> None:
        """Tells the learner how far each source has been read. Once it returns, the reader's offsets may be stored."""
        self._writer.flush()
        for topic, edition in self._editions.items():
            id, positions = self.reader.topic_ids[topic], self.reader.positions(topic)
            count = self.reader.partition_count(topic)
            marker = markers.ProgressMarker(topic, self._settings.ingest_group, id, edition, count, positions)
            for target in self._targets[topic]:
                self._writer.put_marker(target, marker)
            for position in positions:
                position.truncated = False
        self._writer.flush()
        self._monitor.reported({topic: self.reader.lag(topic) for topic in self._editions})

    def _relay(self, key: PartitionKey, records: list[Message]) -> bool:
        """Returns False if it was asked to stop part of the way."""
        topic, unmatched = key[0], 0
        route, stream = self._routers[topic].route, markers.stream_of(self._editions[topic], key[1])
        for record in records:
            try:
                outputs = route(record)
            except Unavailable:
                if (waited := self._route_once_registry_answers(topic, record)) is None:
                    self.reader.reached(key, record.offset() or 0)
                    return False
                outputs = waited
            if outputs:
                self._write(topic, stream, record, outputs)
            else:
                unmatched += 1
        self._monitor.records[topic, "unmatched"] += unmatched
        return True

    def _write(self, topic: str, stream: bytes, record: Message, outputs: Sequence[RuleOutput]) -> None:
        self._monitor.records[topic, fate_of(outputs)] += 1
        for number, rule, result, note in outputs:
            target = self._target(rule) if rule else min(self._targets[topic])
            sequence = markers.sequence_of(record.offset() or 0, number)
            if note:
                self._writer.put_event(target, stream, sequence, note, is_note=True)
            if isinstance(result, BadEvent):
                detail = f"{rule.name}: {result}" if rule else str(result)
                self._dead_letters.add(record, result.reason, detail, rule.name if rule else "")
            elif rule and result:
                self._writer.put_event(target, stream, sequence, result)
                self._monitor.events[topic, rule.name] += 1

    def _route_once_registry_answers(self, topic: str, record: Message) -> Sequence[RuleOutput] | None:
        """None if it is asked to stop first. No progress is reported meanwhile, so windows stay open."""
        self._monitor.waiting, warn_at = True, 0.0
        try:
            while not self._stop.wait(_REGISTRY_RETRY_SECONDS):
                try:
                    return self._routers[topic].route(record)
                except Unavailable as error:
                    if time.monotonic() >= warn_at:
                        warn_at = time.monotonic() + _REPEAT_LOG_SECONDS
                        log.warning("waiting, and keeping windows open: %s", error)
            return None
        finally:
            self._monitor.waiting = False

    def _target(self, rule: Rule) -> str:
        return self._settings.impressions if rule.kind == "impressions" else self._settings.conversions
