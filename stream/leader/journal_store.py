"""Keeps one of the join's journals in its topic: writes it, reads it after a restart, and trims what is not needed."""

import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stream.experiment.spans import MAX_TIME_MS
from stream.kafka.cluster import Cluster
from stream.kafka.log import Log, key_of
from stream.kafka.probe import now_ms
from stream.kafka.writer import Delivery, Writer
from stream.records.checkpoint import JournalState

_MOST_STRETCHES = 2_000
_TRIM_MS = 10_000


class JournalLost(Exception):
    """Records that the checkpoint names are gone."""

    def __init__(self, store: "JournalStore") -> None:
        self.store = store


@dataclass(slots=True)
class _Stretch:
    """The records after the stretch before, up to this one."""

    last_serial: int
    last: Delivery
    until_ms: int  # the watermark beyond which none of them is needed


class JournalStore:
    def __init__(self, cluster: Cluster, topic: str, state: JournalState) -> None:
        self._cluster, self._topic, self._state = cluster, topic, state
        self._stretches: list[_Stretch] = []
        self._trimmed_ms = 0
        self._writer_id = uuid.uuid4().hex[:12]
        state.writers.append((state.next, self._writer_id))

    def give_up(self) -> None:
        """Goes on without what was journalled so far."""
        state = self._state
        state.first, state.offset, state.gaps, self._stretches = state.next, 0, state.gaps + 1, []

    def write(
        self,
        writer: Writer,
        news: Iterable[tuple[bytes, int]],
        watermark_ms: int,
        needs: tuple[int, int] = (0, MAX_TIME_MS),
    ) -> None:
        """Adds these values to the open transaction, each with the watermark beyond which it is no longer needed.

        `needs` are bounds on that for the values written before: see the join's `journal_needs`.
        """
        state, (least_ms, most_ms) = self._state, needs
        while self._stretches and max(least_ms, min(self._stretches[0].until_ms, most_ms)) < watermark_ms:
            done = self._stretches.pop(0)
            state.first, state.offset = done.last_serial + 1, done.last.offset + 1
        while len(state.writers) > 1 and state.writers[1][0] <= state.first:
            del state.writers[0]
        if self._stretches and self._stretches[-1].until_ms > most_ms:  # written for a longer window, since deleted
            for stretch in self._stretches:
                stretch.until_ms = min(stretch.until_ms, most_ms)
        for value, until_ms in news:
            delivery = writer.put_tracked(self._topic, f"{self._writer_id} {state.next} {until_ms}", value)
            self._add(_Stretch(state.next, delivery, until_ms))
            state.next += 1

    def committed(self) -> None:
        """Deletes the records that no restart will need. A failure only costs disk, and is tried again."""
        if self._state.offset and now_ms() > self._trimmed_ms + _TRIM_MS:
            self._trimmed_ms = now_ms()
            self._cluster.trim(self._topic, self._state.offset)

    def _add(self, stretch: _Stretch) -> None:
        if self._stretches:  # the journal is only cut from its start
            stretch.until_ms = max(stretch.until_ms, self._stretches[-1].until_ms)
        self._stretches.append(stretch)
        if len(self._stretches) > _MOST_STRETCHES:  # keep them few and evenly spaced, however long the window
            step = (stretch.last_serial - self._stretches[0].last_serial) // (_MOST_STRETCHES // 2) + 1
            self._stretches = list({each.last_serial // step: each for each in self._stretches}.values())

    def values(self) -> Iterator[bytes | None]:
        """Raises JournalLost. The checkpoint alone says which records count, since a broker can lose a marker."""
        state, serial, self._stretches = self._state, self._state.first, []
        if serial == state.next:
            state.offset = 0  # the topic may have been recreated since
            return
        writers = deque(state.writers)
        with Log(self._cluster.settings, self._topic, state.offset, committed=False) as journal:
            for message in journal.to_end():
                while len(writers) > 1 and writers[1][0] <= serial:
                    writers.popleft()
                name, _, until_ms = key_of(message).rpartition(" ")
                if name == f"{writers[0][1]} {serial}" and serial < state.next:
                    yield message.value()
                    self._add(_Stretch(serial, Delivery(message.offset() or 0), int(until_ms)))
                    serial += 1
        if serial != state.next:
            raise JournalLost(self)
