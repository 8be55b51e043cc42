"""Tables of outcomes as CSV: what `import` and `report --from` read, and `export` writes."""

import csv
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import TextIO

import msgspec
import numpy as np

from stream.arrays import Ints
from stream.errors import InputError, suggest
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog, Column
from stream.records.trials import Trials, period_text
from stream.tables.fields import Names, as_text, fold, read_arm, read_converted, read_count, shown
from stream.tables.header import SEARCHED_LINES, Header, find_header, own_titles, time_column
from stream.tables.periods import Periods, base_rate_moves

MAX_TABLE_BYTES = 2_000_000_000

_CHUNK_ROWS = 5_000
_CHUNK_CELLS = 50_000
_REMEMBERED_CELLS = 100_000

log = logging.getLogger(__name__)


def read_table(path: str | os.PathLike[str], catalog: Catalog) -> Trials:
    """The table's outcomes, merged: the order of rows and the file's spelling do not change the result.

    Raises InputError, naming the row and the cause, for a table that cannot be read in exactly one way.
    """
    try:
        if os.stat(path).st_size > MAX_TABLE_BYTES:
            raise InputError(f"larger than {MAX_TABLE_BYTES:,} bytes; sum its rows into impressions and conversions")
        with open(path, encoding="utf-8-sig", newline="") as file:
            header = find_header(list(islice(file, SEARCHED_LINES)), catalog)
            reader = _Reader(header, catalog)
            file.seek(0)
            tallies = reader.read(file)
            if (place := time_column(header)) is not None:
                file.seek(0)
                tallies = _by_time(file, header, place, catalog) or tallies
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f'{path}: not UTF-8 text; if it is a spreadsheet, save it as "CSV UTF-8"') from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    for remark in reader.remarks():
        log.warning("%s: %s", path, remark)
    return tallies


def write_table(file: TextIO, catalog: Catalog, tallies: Trials) -> None:
    """Writes CSV that `read_table` turns back into these tallies, and in which a spreadsheet runs nothing."""
    titles = own_titles(catalog)
    names = [as_text(column.name) for column in catalog.columns]
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([titles["period"], titles["arm"], *names, titles["impressions"], titles["conversions"]])
    periods = {period: period_text(period) for period in np.unique(tallies.period).tolist()}
    arms = {Arm.NONE: "", Arm.BANDIT: "bandit", Arm.HOLDOUT: "holdout"}
    texts = [np.array(["", *map(as_text, column.values)], object) for column in catalog.columns]
    order = np.lexsort((*tallies.codes.T[::-1], tallies.arm, np.abs(tallies.period)))
    for start in range(0, len(order), _CHUNK_ROWS):
        part = tallies[order[start : start + _CHUNK_ROWS]]
        cells = [text[codes] for text, codes in zip(texts, catalog.padded(part.codes).T, strict=True)]
        when, arm = map(periods.get, part.period.tolist()), map(arms.get, part.arm.tolist())
        writer.writerows(zip(when, arm, *cells, part.impressions.tolist(), part.conversions.tolist(), strict=True))


def _by_time(file: TextIO, header: Header, place: int, catalog: Catalog) -> Trials | None:
    """The table with this extra column as its periods, if ignoring it could credit a layout with a good day."""
    title = shown(header.cells[place])
    try:
        tallies = _Reader(header._replace(own=header.own | {"period": place}), catalog).read(file)
    except InputError as error:
        log.warning("ignoring column %s (%s); if it says when, mend it and call it 'period'", title, error)
        return None
    if not base_rate_moves(tallies):
        return None
    log.warning("the same layouts convert differently from one %s to another, so it is taken as the period", title)
    return tallies


class _Meanings(dict[str, int]):
    """Reads each distinct cell of a column once."""

    def __init__(self, read: Callable[[str], int]) -> None:
        self.read = read
        self.latest = ""

    def __missing__(self, cell: str) -> int:
        if len(self) > _REMEMBERED_CELLS:
            self.clear()
        self.latest = cell
        self[cell] = meaning = self.read(cell)
        return meaning


class _Reader:
    def __init__(self, header: Header, catalog: Catalog) -> None:
        self.header, self.catalog = header, catalog
        self.periods = Periods()
        self.ambiguous_row = 0
        self.undeclared: dict[str, str] = {}  # a remark by context key
        count = partial(read_count, decimal_comma=header.separator == ";")
        own: dict[str, Callable[[str], int]] = {"period": self.periods.add, "arm": read_arm}
        own |= {"impressions": count, "conversions": count, "converted": read_converted}
        self.meanings = {place: _Meanings(own[role]) for role, place in header.own.items()}
        for index, place in header.columns.items():
            column = catalog.columns[index]
            self.meanings[place] = _Meanings(partial(_read_name, column, Names(column.values)))

    def read(self, lines: Iterable[str]) -> Trials:
        rows = self._rows(lines)
        parts = [Trials.empty(len(self.catalog.columns))]
        width = len(self.header.cells)
        while True:
            # One flat list: thousands of small ones would keep the garbage collector busier than the reading.
            numbers, cells = list[int](), list[str]()
            for number, row in islice(rows, max(1, _CHUNK_CELLS // width)):
                numbers.append(number)
                cells += row
            if not numbers:
                break
            parts.append(Trials.merged([self._tally(numbers, {p: cells[p::width] for p in self.meanings})]))
        tallies = Trials.merged(parts)
        if not len(tallies):
            raise InputError(f"no impressions below the header in row {self.header.row}")
        if "period" not in self.header.own:
            return tallies
        try:
            periods = self.periods.resolved()
        except InputError as error:
            raise InputError(f"row {self.ambiguous_row}, column 'period': {error}") from None
        return Trials.merged([msgspec.structs.replace(tallies, time_ms=periods[-tallies.time_ms])])

    def remarks(self) -> Iterator[str]:
        for index, column in enumerate(self.catalog.columns):
            if index not in self.header.columns:
                yield f"no column {column.name!r}, so the table says nothing about it"
        yield from self.undeclared.values()

    def _rows(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        """The rows that are not blank, with their numbers, at the header's width."""
        width, number = len(self.header.cells), self.header.row
        rows = csv.reader(lines, delimiter=self.header.separator, skipinitialspace=True, strict=True)
        try:
            for number, row in enumerate(islice(rows, self.header.row, None), self.header.row + 1):
                if not "".join(row).strip():
                    continue
                if len(row) != width:
                    if "".join(row[width:]).strip():
                        raise InputError(
                            f"row {number}: has {len(row)} cells and the header has {width}; "
                            f"put quotes around a cell that holds {self.header.separator!r}"
                        )
                    row = (row + [""] * width)[:width]
                yield number, row
        except csv.Error as error:
            raise InputError(f"row {number + 1}: not valid CSV ({error}); look for a stray quote") from None

    def _tally(self, numbers: Sequence[int], cells: Mapping[int, Sequence[str]]) -> Trials:
        codes = np.zeros((len(numbers), len(self.catalog.columns)), np.uint16)
        for index, place in self.header.columns.items():
            values = self._column(place, numbers, cells[place])
            name = self.catalog.columns[index].name
            if values.min() < 0 and name not in self.undeclared:
                at = int(values.argmin())
                self.undeclared[name] = (
                    f"row {numbers[at]}, column {name!r}: {shown(cells[place][at])} is not a declared value; "
                    "such rows count without that context"
                )
            codes[:, index] = np.maximum(values, 0)
        own = {role: self._column(place, numbers, cells[place]) for role, place in self.header.own.items()}
        if self.periods.ambiguous is not None and not self.ambiguous_row:
            folded = [fold(cell) for cell in cells[self.header.own["period"]]]
            self.ambiguous_row = numbers[folded.index(self.periods.ambiguous)]
        zeros = np.zeros(len(numbers), np.int64)
        impressions, conversions = (
            own.get("impressions", zeros + 1),
            own.get("conversions", own.get("converted", zeros)),
        )
        slots = [column.is_slot for column in self.catalog.columns]
        for wrong, cause in (
            (conversions > impressions, "has more conversions than impressions; count at most one for each"),
            (~codes[:, slots].any(axis=1), "names no variant; if it is a total or a note, delete it"),
        ):
            if wrong.any():
                raise InputError(f"row {numbers[int(wrong.argmax())]}: {cause}")
        return Trials(-own.get("period", zeros), own.get("arm", zeros), codes, impressions, conversions)[
            impressions > 0
        ]

    def _column(self, place: int, numbers: Sequence[int], cells: Sequence[str]) -> Ints:
        meanings = self.meanings[place]
        try:
            return np.fromiter(map(meanings.__getitem__, cells), np.int64, len(cells))
        except InputError as error:
            row = numbers[cells.index(meanings.latest)]
            raise InputError(f"row {row}, column {shown(self.header.cells[place].strip())}: {error}") from None


def _read_name(column: Column, names: Names, cell: str) -> int:
    """The cell's code, or -1 for a context value that was never declared."""
    if (index := names.find(cell)) is not None:
        return index + 1
    if not cell.strip():
        if column.required:
            raise InputError("is empty; name a variant, or delete the row if it is a total or a note")
        return 0
    if not column.is_slot:
        return -1
    hint = "delete rows of totals" if "total" in fold(cell) else suggest(cell, column.values)
    raise InputError(f"{shown(cell)} is not a variant; {hint}")
