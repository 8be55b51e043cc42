"""Packs the fields of decoded records into columns."""

import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import reduce
from operator import iadd
from typing import Any

import numpy as np
from msgspec.structs import astuple

from stream.arrays import Array, Codes, Flags, Ints
from stream.events import wire
from stream.jit import kernel


def snapshot_column(given: list[Any]) -> Array | None:
    if given and given[0] is not None:
        with suppress(struct.error):
            if (column := _packed(given, "I")).min() > 1:  # a 1 may have been JSON's true
                return column
    return optional_column(given, wire.as_snapshot, np.uint32)


def _packed(numbers: list[Any], code: str) -> Array:
    """Three times as quick as `np.array`. Raises struct.error unless each is a number that fits."""
    return np.frombuffer(bytearray(struct.pack(f"{len(numbers)}{code}", *numbers)), code)


def optional_column(given: list[Any], usable: Callable[[Any], float | None], dtype: type) -> Array | None:
    """A column with 0 for each value that is not usable, or None if none is."""
    if given.count(None) == len(given):
        return None
    column: Array = np.array([usable(value) or 0 for value in given], dtype)
    return column if column.any() else None


def time_column(rows: Sequence[Any]) -> tuple[Ints, Flags]:
    """Each row's time, and whether it is plausible."""
    given = [row.time for row in rows]
    try:
        times = _packed(given, "d")
    except struct.error:
        times = _packed([wire.datetime_ms(time) if type(time) is datetime else time or 0 for time in given], "d")
    plausible = (times >= wire.MIN_TIME_MS) & (times < wire.MAX_TIME_MS)
    return np.where(plausible, times, 0).astype(np.int64), plausible


def layout_codes(rows: Sequence[Any], numbers: Ints, slots: Ints) -> Codes:
    """`slots[number]` has that experiment's slot columns, and then -1. A variant is decoded as one character."""
    codes = np.zeros((len(rows), slots.shape[1] - 1), np.uint16)
    characters: list[str] = reduce(iadd, map(astuple, [row.layout for row in rows]), [])
    _scatter(np.frombuffer("".join(characters).encode("utf-16-le", "surrogatepass"), "<u2"), numbers, slots, codes)
    return codes


@kernel
def _scatter(flat: Codes, numbers: Ints, columns: Ints, codes: Codes) -> None:
    """`flat` has the rows' codes end to end."""
    at = 0
    for row in range(len(numbers)):
        place = 0
        while columns[numbers[row], place] >= 0:
            codes[row, columns[numbers[row], place]] = flat[at]
            at += 1
            place += 1
