"""What the join has taken in since it was last asked: enough to rebuild its open windows elsewhere."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import msgspec
import numpy as np

from stream.arrays import Array, Hashes, Ints
from stream.join.rows import ROW
from stream.records.envelope import seal, unseal

_RECORD_BYTES = 700_000
_RESTORE_BYTES = 8_000_000


class Entry(NamedTuple):
    rows: Array
    codes: Array
    settled: Array  # of _SETTLED


class _Record(msgspec.Struct, array_like=True):
    """Arrays as plain bytes, since a long window has a great many small records to read back."""

    code_type: tuple[int, int]  # columns, and bytes in each
    rows: bytes
    codes: bytes
    settled: bytes


_SETTLED = np.dtype([("key", "<u8"), ("stamp", "<i8")])


class Journal:
    def __init__(self) -> None:
        self._records: list[tuple[_Record, int]] = []

    def note_rows(self, rows: Array, codes: Array, until_ms: int) -> None:
        rows["link"] = 0  # means nothing elsewhere, and zeros compress
        code_type = (codes.shape[1], codes.itemsize)
        step = _RECORD_BYTES // (ROW.itemsize + codes.shape[1] * codes.itemsize)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            self._records.append((_Record(code_type, rows[part].tobytes(), codes[part].tobytes(), b""), until_ms))

    def note_settled(self, keys: Hashes, stamps: Ints, code_type: tuple[int, int], until_ms: int) -> None:
        settled = np.empty(len(keys), _SETTLED)
        settled["key"], settled["stamp"] = keys, stamps
        step = _RECORD_BYTES // _SETTLED.itemsize
        for start in range(0, len(settled), step):
            self._records.append((_Record(code_type, b"", b"", settled[start : start + step].tobytes()), until_ms))

    def drain(self) -> Iterator[tuple[bytes, int]]:
        """Values for Kafka, each with the watermark beyond which it is no longer needed."""
        noted, self._records = self._records, []
        for record, until_ms in _merged(noted, _RECORD_BYTES):
            yield seal("journal", record), until_ms


def read_entries(values: Iterable[bytes | None]) -> Iterator[Entry]:
    """Raises FormatError at a value that `drain` did not give."""
    for record, _ in _merged(((unseal("journal", value, _Record), 0) for value in values), _RESTORE_BYTES):
        rows = np.frombuffer(record.rows, ROW)
        columns, size = record.code_type
        codes = np.frombuffer(record.codes, f"<u{size}").reshape(len(rows), columns)
        yield Entry(rows, codes, np.frombuffer(record.settled, _SETTLED))


def _merged(records: Iterable[tuple[_Record, int]], most_bytes: int) -> Iterator[tuple[_Record, int]]:
    for _, alike in groupby(records, lambda noted: noted[0].code_type):
        parts: list[_Record] = []
        total = latest = 0
        for record, until_ms in alike:
            size = len(record.rows) + len(record.codes) + len(record.settled)
            if parts and total + size > most_bytes:
                yield _joined(parts), latest
                parts, total, latest = [], 0, 0
            parts.append(record)
            total, latest = total + size, max(latest, until_ms)
        yield _joined(parts), latest


def _joined(parts: list[_Record]) -> _Record:
    columns = zip(*((part.rows, part.codes, part.settled) for part in parts), strict=True)
    return _Record(parts[0].code_type, *map(b"".join, columns))
