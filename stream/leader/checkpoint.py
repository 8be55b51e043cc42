"""Stores a learner in Kafka, and brings it back.

The checkpoint topic is compacted. It has a head, and each experiment's settled state; neither grows with traffic.
Open windows are rebuilt from the journal topic, of which the head names the stretch that is still needed.
"""

import logging
import uuid
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

import msgspec
from confluent_kafka import KafkaError, Message

from stream.control.read import read_published
from stream.join.journal import read_entries
from stream.kafka.cluster import Cluster
from stream.kafka.log import Log, key_of, latest
from stream.kafka.probe import now_ms
from stream.kafka.progress import ProgressState
from stream.kafka.settings import Settings
from stream.kafka.writer import Writer
from stream.learn.engine import Engine, EngineState
from stream.learn.study import StudyState
from stream.records.envelope import seal, unseal

log = logging.getLogger(__name__)

_PART_BYTES = 800_000
_MOST_MARKS = 2_000
_TRIM_MS = 10_000


class CommandsState(msgspec.Struct):
    topic_id: str = ""
    offset: int = 0
    owners: dict[str, str] = {}  # the group of every experiment, this group's or not
    salt: str = ""  # in every era, so that commands replayed after losing the checkpoints start new tallies


class Head(msgspec.Struct):
    engine: EngineState = msgspec.field(default_factory=EngineState)
    progress: ProgressState = msgspec.field(default_factory=ProgressState)
    commands: CommandsState = msgspec.field(default_factory=CommandsState)
    parts: dict[str, int] = {}  # how many records each experiment's state takes
    journal_offset: int = 0  # at or before the first record needed
    journal_first: int = 0  # keys have a serial number, so that a missing record is noticed
    journal_next: int = 0
    journal_writers: list[tuple[int, str]] = []  # from this serial number on, records are by this term
    journal_gaps: int = 0


@dataclass(slots=True)
class _Mark:
    """A stretch of the journal."""

    last_serial: int
    last_offset: int
    until_ms: int


class _Missing(Exception):
    pass


class Checkpoints:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        """Reads the last checkpoint, so fence the last learner first. Raises FormatError if it is unreadable."""
        self._settings, self._cluster = settings, cluster
        self._marks: list[_Mark] = []
        self._trimmed = (0, 0)  # when, and up to which offset
        stored = latest(settings, settings.checkpoints)
        self.head = unseal("checkpoint", stored["head"], Head) if "head" in stored else _first_head(settings)
        studies = [
            unseal("checkpoint", b"".join(stored.get(f"study/{name}/{n}", b"") for n in range(parts)), StudyState)
            for name, parts in self.head.parts.items()
        ]
        self._restore(studies)
        self._term = uuid.uuid4().hex[:12]
        self.head.journal_writers.append((self.head.journal_next, self._term))

    def write(self, writer: Writer, names: Collection[str]) -> None:
        """Adds the journal's news, these experiments and the head to the open transaction."""
        head, engine, topic = self.head, self.engine, self._settings.checkpoints
        if self._marks and self._marks[-1].until_ms > (
            latest_ms := self._latest_event_ms() + engine.join.longest_hold_ms
        ):
            for mark in self._marks:  # written for an experiment with a longer window, since deleted
                mark.until_ms = min(mark.until_ms, latest_ms)
        while self._marks and self._marks[0].until_ms < engine.join.state.watermark_ms:
            done = self._marks.pop(0)
            head.journal_first, head.journal_offset = done.last_serial + 1, done.last_offset + 1
        while len(head.journal_writers) > 1 and head.journal_writers[1][0] <= head.journal_first:
            del head.journal_writers[0]
        for value, until_ms in engine.journal.drain() if engine.journal else ():
            mark = _Mark(head.journal_next, -1, until_ms)
            self._mark(mark)
            key = f"{self._term} {head.journal_next} {until_ms}"
            writer.put(self._settings.journal, key, value, on_delivery=partial(_note_offset, mark))
            head.journal_next += 1
        for name in names:
            study = engine.studies.get(name)
            data = seal("checkpoint", study.state(engine.counts(name))) if study else b""
            parts = [data[start : start + _PART_BYTES] for start in range(0, len(data), _PART_BYTES)]
            for number in range(max(len(parts), head.parts.pop(name, 0))):
                writer.put(topic, f"study/{name}/{number}", parts[number] if number < len(parts) else None)
            if parts:
                head.parts[name] = len(parts)
        writer.put(topic, "head", seal("checkpoint", head))

    def committed(self) -> None:
        """Lets go of the journal that no restart will need. A failure here only costs disk, and is tried again."""
        at_ms, offset = self._trimmed
        if self.head.journal_offset > offset and now_ms() > at_ms + _TRIM_MS:
            self._trimmed = now_ms(), self.head.journal_offset
            self._cluster.trim(self._settings.journal, self.head.journal_offset)

    def _mark(self, mark: _Mark) -> None:
        if self._marks:
            mark.until_ms = max(mark.until_ms, self._marks[-1].until_ms)  # the journal is only cut from its start
        self._marks.append(mark)
        if len(self._marks) > _MOST_MARKS:  # keep them few and evenly spaced, however long the window
            step = (mark.last_serial - self._marks[0].last_serial) // (_MOST_MARKS // 2) + 1
            self._marks = list({each.last_serial // step: each for each in self._marks}.values())

    def _restore(self, studies: list[StudyState]) -> None:
        head = self.head
        try:
            self.engine = Engine.restored(head.engine, studies, read_entries(self._journal()))
        except _Missing:
            log.error("gap: %s has lost records; impressions that were open are left out", self._settings.journal)
            head.journal_gaps += 1
            head.journal_first, head.journal_offset, self._marks = head.journal_next, 0, []
            self.engine = Engine.restored(head.engine, studies, ())
            self.engine.join.lose(0, self._latest_event_ms())

    def _latest_event_ms(self) -> int:
        """No event that has been read is dated after this."""
        seen_ms = [each.seen_ms for topic in self.head.progress.topics.values() for each in topic.partitions]
        return max(seen_ms, default=0) + max(self.engine.graces_ms(), default=0)

    def _journal(self) -> Iterator[bytes | None]:
        """The head alone says which records count, so this holds even if a broker mislays a transaction's marker."""
        head, serial = self.head, self.head.journal_first
        if serial == head.journal_next:
            head.journal_offset = 0  # the topic may have been recreated since
            return
        writers = deque(head.journal_writers)
        with Log(self._settings, self._settings.journal, head.journal_offset, committed=False) as journal:
            for message in journal.to_end():
                while len(writers) > 1 and writers[1][0] <= serial:
                    writers.popleft()
                name, _, until_ms = key_of(message).rpartition(" ")
                if name == f"{writers[0][1]} {serial}" and serial < head.journal_next:
                    yield message.value()
                    self._mark(_Mark(serial, message.offset() or 0, int(until_ms)))
                    serial += 1
        if serial != head.journal_next:
            raise _Missing


def _first_head(settings: Settings) -> Head:
    """Should the checkpoints have been deleted, its numbers still come after those in the other topics."""
    origins = [origin for origin, _ in read_published(settings).values() if origin.group == settings.group]
    engine = EngineState(sequences={origin.name: origin.sequence for origin in origins})
    return Head(engine, commands=CommandsState(salt=uuid.uuid4().hex[:8]))


def _note_offset(mark: _Mark, _: KafkaError | None, message: Message) -> None:
    mark.last_offset = message.offset() or 0
