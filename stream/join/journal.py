"""What the join has taken in since it was last asked: enough to rebuild its open windows and its visitors elsewhere."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import Literal

import numpy as np

from stream.arrays import Array, Hashes, Ints
from stream.join.rows import Sides
from stream.records.journal import ROW, SETTLED_ROW, Entry
from stream.records.visitors import VisitorEntry

_RECORD_BYTES = 700_000
_RESTORE_BYTES = 8_000_000  # a long window has a great many small records, which are quicker to take in together
_RESTORE_VISITOR_RECORDS = 64


class Journal:
    def __init__(self) -> None:
        self._entries: list[tuple[Entry, int]] = []
        self._visitors: list[VisitorEntry] = []

    def note_rows(self, rows: Array, sides: Sides, until_ms: int) -> None:
        rows["link"] = 0  # means nothing elsewhere, and zeros compress
        step = _RECORD_BYTES // sum(part[:1].nbytes for part in (rows, *sides)) if len(rows) else 1
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            self._entries.append((Entry(rows[part], *sides.at(part), np.zeros(0, SETTLED_ROW)), until_ms))

    def note_settled(self, keys: Hashes, stamps: Ints, until_ms: int) -> None:
        settled = np.empty(len(keys), SETTLED_ROW)
        settled["key"], settled["stamp"] = keys, stamps
        like = self._entries[-1][0] if self._entries else _NOTHING  # so that it can share a record with that entry
        step = _RECORD_BYTES // SETTLED_ROW.itemsize
        for start in range(0, len(settled), step):
            entry = Entry._make([*(part[:0] for part in like[:-1]), settled[start : start + step]])
            self._entries.append((entry, until_ms))

    def note_visitors(self, field: Literal["links", "orders"], rows: Array) -> None:
        step = _RECORD_BYTES // rows.itemsize
        self._visitors += [VisitorEntry(**{field: rows[start : start + step]}) for start in range(0, len(rows), step)]

    def drain_visitors(self) -> Iterator[tuple[bytes, int]]:
        """Values for the visitor journal, each with the time of its latest row."""
        noted, self._visitors = self._visitors, []
        for entry in noted:
            yield entry.to_bytes(), max(int(rows["time_ms"].max(initial=0)) for rows in entry)

    def drain(self) -> Iterator[tuple[bytes, int]]:
        """Values for Kafka, each with the watermark beyond which it is no longer needed."""
        noted, self._entries = self._entries, []
        for entry, until_ms in _joined(noted, _RECORD_BYTES):
            yield entry.to_bytes(), until_ms


def read_entries(values: Iterable[bytes | None]) -> Iterator[Entry]:
    """Raises FormatError at a value that `drain` did not give."""
    return (entry for entry, _ in _joined(((Entry.from_bytes(value), 0) for value in values), _RESTORE_BYTES))


def read_visitor_entries(values: Iterable[bytes | None]) -> Iterator[VisitorEntry]:
    """Raises FormatError at a value that `drain_visitors` did not give."""
    entries = map(VisitorEntry.from_bytes, values)
    while parts := list(islice(entries, _RESTORE_VISITOR_RECORDS)):
        yield VisitorEntry(*(np.frombuffer(b"".join(rows), rows[0].dtype) for rows in zip(*parts, strict=True)))


_NOTHING = Entry(np.zeros(0, ROW), *Sides.none(0), np.zeros(0, SETTLED_ROW))


def _joined(entries: Iterable[tuple[Entry, int]], most_bytes: int) -> Iterator[tuple[Entry, int]]:
    for _, alike in groupby(entries, lambda noted: noted[0].shape):
        parts: list[Entry] = []
        total = latest_ms = 0
        for entry, until_ms in alike:
            if parts and total + entry.nbytes > most_bytes:
                yield Entry.joined(parts), latest_ms
                parts, total, latest_ms = [], 0, 0
            parts.append(entry)
            total, latest_ms = total + entry.nbytes, max(latest_ms, until_ms)
        yield Entry.joined(parts), latest_ms
