"""The journal: the join's rows as they arrived, from which its open windows are rebuilt."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from stream.arrays import Array
from stream.records.envelope import decode, seal, unseal

# The join keeps its rows in this very form (see join/rows.py), so that writing them costs next to nothing.
ROW = np.dtype(
    [
        ("key", "<u8"),
        ("stamp", "<i8"),
        ("visitor", "<u4"),
        ("link", "<i4"),
        ("delay", "<u2"),
        ("state", "u1"),
        ("flags", "u1"),
    ]
)
SETTLED_ROW = np.dtype([("key", "<u8"), ("stamp", "<i8")])
WAS_CONVERTED = 16  # a flag of settled trials


class Entry(NamedTuple):
    rows: Array  # of ROW
    codes: Array  # for each row, its layout and context
    decisions: Array  # for each row, up to two 32-bit words: the snapshot's number and the propensity's bits
    values: Array  # for each row, a conversion's value, if any goal has one
    readings: Array  # for each row, those of its "number" and "text" keys
    settled: Array  # of SETTLED_ROW

    @property
    def sides(self) -> tuple[Array, Array, Array, Array]:
        return self.codes, self.decisions, self.values, self.readings

    @property
    def shape(self) -> tuple[int, ...]:
        """Entries can be joined if this is the same."""
        return self.codes.shape[1], self.codes.itemsize, *(side.shape[1] for side in self.sides[1:])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self)

    @classmethod
    def joined(cls, entries: Sequence["Entry"]) -> "Entry":
        if len(entries) == 1:
            return entries[0]
        # As plain bytes: NumPy copies structured arrays a field at a time.
        return _entry(
            _Version2(
                entries[0].shape, *(b"".join(part.tobytes() for part in each) for each in zip(*entries, strict=True))
            )
        )

    def to_bytes(self) -> bytes:
        return seal("journal", 2, _Version2(self.shape, *(part.tobytes() for part in self)))

    @classmethod
    def from_bytes(cls, data: bytes | None) -> "Entry":
        version, body = unseal("journal", data)
        if version == 2:
            return _entry(decode("journal", body, _Version2))
        old = decode("journal", body, _Version1)
        rows = np.frombuffer(old.rows, ROW).copy()
        rows["flags"] |= WAS_CONVERTED  # not known, and this way a resent conversion is not taken for a missed one
        return _entry(_Version2((*old.code_type, 0, 0, 0), rows.tobytes(), old.codes, b"", b"", b"", old.settled))


class _Version1(msgspec.Struct, array_like=True):
    code_type: tuple[int, int]  # columns, and bytes in each
    rows: bytes
    codes: bytes
    settled: bytes


class _Version2(msgspec.Struct, array_like=True):
    shape: tuple[int, ...]
    rows: bytes
    codes: bytes
    decisions: bytes
    values: bytes
    readings: bytes
    settled: bytes


def _entry(stored: _Version2) -> Entry:
    rows, (columns, size, words, amounts, keys) = np.frombuffer(stored.rows, ROW), stored.shape
    codes = np.frombuffer(stored.codes, f"<u{size}").reshape(len(rows), columns)
    decisions = np.frombuffer(stored.decisions, "<u4").reshape(len(rows), words)
    values = np.frombuffer(stored.values, "<f8").reshape(len(rows), amounts)
    readings = np.frombuffer(stored.readings, "<u4").reshape(len(rows), keys)
    return Entry(rows, codes, decisions, values, readings, np.frombuffer(stored.settled, SETTLED_ROW))
