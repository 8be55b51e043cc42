"""The learner's side of `ingest`: follows its markers, and skips the events that it wrote twice. No I/O and no clock.

A source holds the watermark from its first marker until it is retired. Each of its partitions counts as a partition of
the input topic does (see progress.py), with the progress that the markers report.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from stream.kafka import markers
from stream.kafka.markers import Position, ProgressMarker, Retirement
from stream.kafka.progress import Progress, Source, SourcePartition

log = logging.getLogger(__name__)

_USUAL_DELAY_MS = 5_000  # markers come every second
_FIRST_READ_MS = 3_600_000


class SourceStanding(NamedTuple):
    topic: str
    progress_ms: int
    holding: bool  # it keeps the watermark back by more than is usual


class Retired(NamedTuple):
    retirement: Retirement
    lost: bool  # it had records that were never read


class Sources:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._retired: list[Retired] = []
        self._notes: list[bytes | None] = []
        self._streams: dict[tuple[str, bytes], SourcePartition] = {}  # by input topic too
        self._index_streams()

    def is_event(self, topic: str, key: bytes, value: bytes | None, append_ms: int) -> bool:
        """Takes a record with one of ingest's keys, in its partition's order. False for a marker, note or copy."""
        if key == markers.MARKER_KEY:
            match markers.read_marker(value):
                case ProgressMarker() as marker:
                    self._advance(topic, marker, append_ms)
                case Retirement() as marker:
                    self._retire(topic, marker, append_ms)
                case None:
                    return True  # and so it becomes a dead letter
            return False
        if (parts := markers.read_event_key(key)) is None:
            return True
        if (partition := self._streams.get((topic, parts.stream))) is not None:
            if parts.sequence <= partition.sequence:
                return False
            # If the event before it failed to reach Kafka, it will be written again and must not look like a copy.
            if parts.previous <= partition.sequence:
                partition.sequence = parts.sequence
        if is_note := key.endswith(markers.NOTE_SUFFIX):
            self._notes.append(value)
        return not is_note

    def take_notes(self) -> list[bytes | None]:
        """Those that have come since the last call, without copies."""
        notes, self._notes = self._notes, []
        return notes

    def standings(self) -> list[SourceStanding]:
        least_ms: dict[str, int] = {}
        for source in self._all():
            progress_ms = source.safe_ms or source.first_heard_ms
            least_ms[source.topic] = min(progress_ms, least_ms.get(source.topic, progress_ms))
        behind_ms = self._progress.inputs_ms() - _USUAL_DELAY_MS
        return [SourceStanding(topic, time_ms, time_ms < behind_ms) for topic, time_ms in sorted(least_ms.items())]

    def take_retired(self) -> list[Retired]:
        """The sources that a person has retired since the last call, once each has left both input topics."""
        retired, self._retired = self._retired, []
        return retired

    def _all(self) -> Iterator[Source]:
        return (source for topic in self._progress.state.topics.values() for source in topic.sources.values())

    def _advance(self, topic: str, marker: ProgressMarker, append_ms: int) -> None:
        sources = self._progress.state.topics[topic].sources
        name = f"{marker.group} {marker.source}"
        if (source := sources.get(name)) is None:
            log.info("source %s is being ingested; windows now wait for it", marker.source)
            source = Source(marker.source, marker.group, marker.topic_id, first_heard_ms=append_ms)
        if source.topic_id != marker.topic_id:
            self._note_gap(topic, f"source {source.topic} was recreated; records that had not been read are lost")
            source.topic_id, since_ms = marker.topic_id, source.safe_ms
            source.partitions = [SourcePartition(progress_ms=since_ms, lost=True) for _ in range(marker.partitions)]
            source.edition = ""
        if (source.edition, len(source.partitions)) != (marker.edition, marker.partitions):
            # A partition that no instance has reported on yet keeps the watermark where it is.
            since_ms = self._progress.watermark_ms()
            added = range(len(source.partitions), marker.partitions)
            source.partitions += [SourcePartition(progress_ms=since_ms) for _ in added]
            for partition in source.partitions if source.edition != marker.edition else ():
                partition.sequence = -1
            source.edition, sources[name] = marker.edition, source
            self._index_streams()
        for position in marker.positions:
            if position.partition < len(source.partitions):
                self._move(topic, source, position, append_ms)

    def _move(self, topic: str, source: Source, position: Position, append_ms: int) -> None:
        partition, place = source.partitions[position.partition], f"{source.topic}[{position.partition}]"
        # Old records that expire while a new source is first being read are no loss. But if that reading was broken
        # off for long, what has expired may have come since.
        is_new = not partition.seen_ms and append_ms < source.first_heard_ms + _FIRST_READ_MS
        if not is_new and (position.truncated or position.start > partition.offset):
            self._note_gap(topic, f"{place} was read to offset {partition.offset}, but goes on from {position.start}")
            partition.lost = True
        if position.truncated:
            partition.offset, partition.sequence = position.start, -1
        partition.offset = max(partition.offset, position.offset)
        partition.sequence = max(partition.sequence, markers.sequence_of(position.offset) - 1)
        if (time_ms := min(position.time_ms, append_ms)) > partition.seen_ms:
            self._progress.advance(topic, partition, time_ms)

    def _retire(self, topic: str, marker: Retirement, append_ms: int) -> None:
        sources = self._progress.state.topics[topic].sources
        for name, source in list(sources.items()):
            if source.topic == marker.source and marker.group in (None, source.group):
                if lost := not marker.complete and _has_unread(source, marker.ends):
                    self._progress.losses.append((topic, source.safe_ms or source.first_heard_ms, append_ms))
                del sources[name]
                if marker.by and all(other.topic != marker.source for other in self._all()):
                    self._retired.append(Retired(marker, lost))
        self._index_streams()

    def _note_gap(self, topic: str, what: str) -> None:
        log.error("gap: %s", what)
        self._progress.state.topics[topic].gaps += 1

    def _index_streams(self) -> None:
        self._streams = {
            (name, markers.stream_of(source.edition, number)): partition
            for name, topic in self._progress.state.topics.items()
            for source in topic.sources.values()
            for number, partition in enumerate(source.partitions)
        }


def _has_unread(source: Source, ends: list[int] | None) -> bool:
    if ends is None or len(ends) != len(source.partitions):
        return True
    return any(each.lost or each.offset != end for each, end in zip(source.partitions, ends, strict=True))
