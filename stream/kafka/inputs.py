"""The one consumer of both input topics. It hands out batches of records, and keeps track of progress and gaps."""

import logging
from collections import deque
from collections.abc import Iterator
from itertools import compress, pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from stream.arrays import Flags, Ints
from stream.kafka.connect import client, explain
from stream.kafka.log import reading
from stream.kafka.markers import KEY_PREFIX
from stream.kafka.probe import Probe, Prober, now_ms
from stream.kafka.progress import Partition, PartitionKey, Progress, ProgressState, Topic
from stream.kafka.settings import Settings
from stream.kafka.sources import Sources

log = logging.getLogger(__name__)

_BATCH = 10_000
_WAIT_SECONDS = 0.1
# How many records may be read ahead of the slowest partition: in all, and at least for each partition.
_AHEAD, _LEAST_AHEAD = 400_000, 20_000


class PositionLost(Exception):
    """The log is no longer where the consumer thinks it is. Start again from the checkpoint, which finds the gap."""


class _Read(NamedTuple):
    """All that one poll read of one topic."""

    messages: list[Message]
    partitions: Ints
    append_ms: Ints
    events: Flags  # the others are ingest's markers and notes, and what it wrote twice


class Batch(NamedTuple):
    """Events of one topic."""

    topic: str
    messages: list[Message]
    values: list[bytes | None]
    append_ms: Ints
    read: _Read


class Inputs:
    def __init__(self, settings: Settings, prober: Prober, state: ProgressState) -> None:
        self._settings, self._prober = settings, prober
        state.topics = {name: state.topics.get(name, Topic()) for name in (settings.impressions, settings.conversions)}
        self.progress = Progress(state, prober.cluster.flush_ms)
        self.sources = Sources(self.progress)
        self._ahead: dict[PartitionKey, deque[tuple[int, int]]] = {}  # (progress, records) of runs beyond the slowest
        self._paused: set[PartitionKey] = set()
        self._last_error = ""
        own = {"auto.offset.reset": "error", "queued.min.messages": 3 * _BATCH, "queued.max.messages.kbytes": 32_768}
        self.consumer = client(Consumer, settings, reading(settings) | own)

    def poll(self) -> Iterator[Batch]:
        """The next records. Call `done` for each batch before taking the next. Raises PositionLost or Unavailable."""
        if not self._ahead:
            self._apply_probe(self._prober.ask())
            self._prober.start()
        while self._prober.probes:
            self._apply_probe(self._prober.probes.popleft())
        messages = self.consumer.consume(_BATCH, _WAIT_SECONDS)
        notices = list(filter(Message.error, messages))
        records = [message for message in messages if message.error() is None] if notices else messages
        for topic, batch in zip(self.progress.state.topics, self._by_topic(records), strict=True):
            if batch:
                yield self._batch(topic, batch)
        for message in notices:
            self._handle_notice(message)
        self._limit_read_ahead()

    def done(self, batch: Batch, time_ms: Ints) -> None:
        """Counts the batch as read. `time_ms` has each record's event time, or a negative number if it has none."""
        records, partitions, append_ms, events = batch.read
        every_ms = np.full(len(records), -1)
        every_ms[events] = time_ms
        starts = np.flatnonzero(np.diff(partitions, prepend=-1))
        highest = np.maximum.reduceat(np.minimum(every_ms, append_ms), starts).clip(max=now_ms()).tolist()
        for (start, end), progress_ms in zip(pairwise([*starts.tolist(), len(records)]), highest, strict=True):
            key = _key_of(records[start])
            self.progress.read(key, progress_ms, append_ms[start:end], (records[end - 1].offset() or 0) + 1)
            self._ahead[key].append((self.progress[key].safe_ms, end - start))

    def offsets(self) -> list[TopicPartition]:
        return [TopicPartition(*key, partition.offset) for key, partition in self.progress]

    def _batch(self, topic: str, records: list[Message]) -> Batch:
        partitions = np.fromiter(map(Message.partition, records), np.int64, len(records))
        append_ms = np.fromiter(map(itemgetter(1), map(Message.timestamp, records)), np.int64, len(records))
        read = _Read(records, partitions, append_ms, np.ones(len(records), np.bool_))
        places = np.flatnonzero(partitions == 0).tolist()
        if any(keys := list(map(Message.key, map(records.__getitem__, places)))):
            for place, key in zip(places, keys, strict=True):
                if key and key.startswith(KEY_PREFIX):
                    read.events[place] = self.sources.is_event(
                        topic, key, records[place].value(), int(append_ms[place])
                    )
        if not read.events.all():
            records, append_ms = list(compress(records, read.events.tolist())), append_ms[read.events]
        return Batch(topic, records, list(map(Message.value, records)), append_ms, read)

    def _by_topic(self, records: list[Message]) -> tuple[list[Message], list[Message]]:
        topics = list(map(Message.topic, records))
        name = self._settings.impressions
        impressions = topics.count(name)
        if impressions in (0, len(records)):
            return (records, []) if impressions else ([], records)
        split: tuple[list[Message], list[Message]] = ([], [])
        for record, topic in zip(records, topics, strict=True):
            split[topic != name].append(record)
        return split

    def _handle_notice(self, message: Message) -> None:
        error = message.error()
        assert error is not None
        if error.code() == KafkaError._PARTITION_EOF:  # also passes transaction markers and aborted records
            self.progress.reached(_key_of(message), message.offset() or 0)
        elif error.code() in (KafkaError._AUTO_OFFSET_RESET, KafkaError._LOG_TRUNCATION) or error.fatal():
            raise PositionLost(explain(self._settings, error))
        elif (text := explain(self._settings, error, f"Read on topic {message.topic()}")) != self._last_error:
            self._last_error = text
            log.warning("reading %s: %s", message.topic() or "the input topics", text)

    def _apply_probe(self, probe: Probe) -> None:
        if new := [key for key in probe.ends if key not in self._ahead]:
            self._assign(probe, sorted(new))
        for name, id in probe.ids.items():
            if id != self.progress.state.topics[name].id:
                raise PositionLost(f"topic {name} was recreated")
        self.progress.probed(probe.time_ms, probe.ends, after_failure=probe.after_failure, failover=probe.failover)

    def _assign(self, probe: Probe, keys: list[PartitionKey]) -> None:
        """Starts on partitions: all of them at first, and later any that are added."""
        for name, topic in self.progress.state.topics.items() if not self._ahead else ():
            if topic.id and topic.id != probe.ids[name]:
                log.error("gap: topic %s was recreated; records that had not been read are lost", name)
                since_ms = min(partition.safe_ms for partition in topic.partitions)
                count = sum(key[0] == name for key in keys)
                topic.partitions = [Partition(progress_ms=since_ms, lost=True) for _ in range(count)]
                topic.gaps += 1
            topic.id = probe.ids[name]
        starts, ends = self._prober.cluster.start_offsets(keys), probe.ends
        for key in keys:
            topic = self.progress.state.topics[key[0]]
            if known := key[1] < len(topic.partitions):
                partition = topic.partitions[key[1]]
            else:
                topic.partitions.append(partition := Partition())
            if not starts[key] <= partition.offset <= ends[key]:
                offset = max(starts[key], min(partition.offset, ends[key]))
                if known:  # a new group misses nothing, though it cannot know the oldest outcomes either
                    log.error(
                        "gap: %s[%d] was to be read from offset %d, but goes on from %d",
                        *key,
                        partition.offset,
                        offset,
                    )
                    topic.gaps += 1
                    topic.records_lost += max(0, offset - partition.offset)
                partition.offset, partition.lost = offset, True
            self._ahead[key] = deque()
        self.consumer.incremental_assign([TopicPartition(*key, self.progress[key].offset) for key in keys])

    def _limit_read_ahead(self) -> None:
        """Pauses partitions that run ahead, so that a backlog takes no more memory than a window."""
        least_ms, most = self.progress.least_ms(), max(_AHEAD // len(self._ahead), _LEAST_AHEAD)
        for key, runs in self._ahead.items():
            while runs and runs[0][0] <= least_ms:
                runs.popleft()
            ahead = sum(count for _, count in runs)
            if key in self._paused and ahead <= most // 2:
                self._paused.remove(key)
                self.consumer.resume([TopicPartition(*key)])
            elif key not in self._paused and ahead > most:
                self._paused.add(key)
                self.consumer.pause([TopicPartition(*key)])


def _key_of(message: Message) -> PartitionKey:
    return message.topic() or "", message.partition() or 0
