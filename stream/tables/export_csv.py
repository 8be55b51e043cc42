"""Columns as CSV, formatted a column at a time, which is several times quicker than the `csv` module's rows.

Each column becomes a matrix of bytes with a row for each cell, padded with a byte that UTF-8 never uses. The
matrices are put side by side, and the padding is dropped.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from typing import BinaryIO

import numpy as np

from stream.arrays import Array, Floats, Ints, Readings, Singles
from stream.records.trials import PERIOD_MS
from stream.tables.amounts import amount_text
from stream.tables.context_cells import number_cells, text_cell
from stream.tables.export_columns import ExportColumn
from stream.tables.fields import name_cell

_SPECIAL = re.compile(r'[,"\r\n]')
_PAD = 0xFF
_BLOCK_BYTES = 2_000_000
_WIDEST_NUMBER = 24


def write_csv(file: BinaryIO, batches: Iterable[list[ExportColumn]]) -> None:
    """Writes UTF-8 in which a spreadsheet runs nothing."""
    for number, columns in enumerate(batches):
        if number == 0:
            file.write(b",".join(_quoted(name_cell(column.title)) for column in columns) + b"\n")
        formats, widths = zip(*map(_format_of, columns), strict=True)
        step = 1 + _BLOCK_BYTES // sum(widths)
        for start in range(0, len(columns[0].values), step):
            parts = []
            for column, formatted in zip(columns, formats, strict=True):
                given = column.given[start : start + step]
                if given.any():
                    parts.append(formatted(column.values[start : start + step] * given))
                    parts[-1][~given] = _PAD
                parts.append(np.full((len(given), 1), ord(","), np.uint8))
            lines = np.hstack(parts)
            lines[:, -1] = ord("\n")
            file.write(lines.tobytes().translate(None, bytes([_PAD])))


def _format_of(column: ExportColumn) -> tuple[Callable[[Array], Array], int]:
    """What turns the column's values into a matrix, and how wide that can be."""
    if column.kind in ("name", "text"):
        names = _matrix(
            [_quoted(cell) for cell in map(name_cell if column.kind == "name" else text_cell, column.names)]
        )
        return lambda values: names.take(values, axis=0), names.shape[1]
    formats: dict[str, Callable[[Array], Array]] = {
        "time": _times,
        "number": _numbers,
        "count": _counts,
        "chance": _chances,
        "amount": _amounts,
    }
    return formats[column.kind], _WIDEST_NUMBER


def _quoted(cell: str) -> bytes:
    if not _SPECIAL.search(cell):
        return cell.encode()
    line = io.StringIO()
    csv.writer(line).writerow([cell])
    return line.getvalue().removesuffix("\r\n").encode()


def _matrix(cells: Sequence[bytes]) -> Array:
    width = max(map(len, cells), default=0)
    padded = b"".join(cell.ljust(width, bytes([_PAD])) for cell in cells)
    return np.frombuffer(padded, np.uint8).reshape(len(cells), width)


_SECONDS_OF_HOUR = _matrix([b":%02d:%02d" % divmod(second, 60) for second in range(3_600)])
_MILLISECONDS = _matrix([b".%03dZ" % millisecond for millisecond in range(1_000)])


def _times(time_ms: Ints) -> Array:
    """As 2027-01-31T14:05:09.123Z."""
    hours, hour = np.unique(time_ms // PERIOD_MS, return_inverse=True)
    starts = _matrix(hours.astype("datetime64[h]").astype("S").tolist())
    second, millisecond = np.divmod(time_ms % PERIOD_MS, 1_000)
    return np.hstack([starts.take(hour, 0), _SECONDS_OF_HOUR.take(second, 0), _MILLISECONDS.take(millisecond, 0)])


def _counts(values: Ints) -> Array:
    digits = np.empty((len(str(values.max())), len(values)), np.uint8)
    for place in range(1, len(digits) + 1):
        higher = values // 10
        digits[-place] = values - 10 * higher + ord("0")
        if place > 1:
            digits[-place, values == 0] = _PAD
        values = higher
    return digits.T


def _numbers(readings: Readings) -> Array:
    cells = number_cells(readings).view(np.uint8).reshape(len(readings), -1)
    return np.where(cells, cells, np.uint8(_PAD))


def _chances(values: Singles) -> Array:
    """With the fewest digits that give the same 32-bit number back."""
    distinct, index = np.unique(values, return_inverse=True)
    return _matrix(distinct.astype("S").tolist()).take(index, 0)


def _amounts(values: Floats) -> Array:
    distinct, index = np.unique(values, return_inverse=True)
    return _matrix([amount_text(amount).encode() for amount in distinct.tolist()]).take(index, 0)
