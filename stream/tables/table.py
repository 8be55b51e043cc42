"""Tables of outcomes as CSV: what `import` and `report --from` read, and `export` writes."""

import csv
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO, TypeVar, Unpack

import numpy as np
from msgspec.structs import replace

from stream.analysis.tallies import Tallies
from stream.arrays import Array, Codes, Floats, Ints
from stream.errors import InputError, suggest
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.records.trials import Trials, period_text
from stream.tables.amounts import Amounts, amount_text, decimal_mark
from stream.tables.export import check_format
from stream.tables.fields import (
    Names,
    arm_text,
    as_text,
    fold,
    read_arm,
    read_converted,
    read_count,
    read_metric,
    shown,
)
from stream.tables.header import SEARCHED_LINES, ColumnTitles, Header, find_header, metric_title, own_titles
from stream.tables.metric_columns import MetricColumns
from stream.tables.period_columns import ASK, with_period
from stream.tables.periods import HOURS, ExactSpan, Periods, read_hour
from stream.tables.visitors import Visitors

MAX_TABLE_BYTES = 2_000_000_000

_CHUNK_ROWS = 5_000
_CHUNK_CELLS = 50_000
_REMEMBERED_CELLS = 100_000

_Meaning = TypeVar("_Meaning", int, float)

log = logging.getLogger(__name__)


def read_table(path: str | os.PathLike[str], catalog: Catalog, **titles: Unpack[ColumnTitles]) -> Trials:
    """The table's outcomes, merged: the order of rows and the file's spelling do not change the result.

    `period`, `converted`, `impressions`, `conversions` and `value` name the columns that have other titles. `period`
    may also be a pair, for a date and an hour, or False to say that the table has none.

    Raises InputError, naming the row and the cause, for a table that cannot be read in exactly one way.
    """
    return _read(path, catalog, titles, for_report=False).rows


def tally_table(path: str | os.PathLike[str], catalog: Catalog, **titles: Unpack[ColumnTitles]) -> Tallies:
    """As `read_table`, with what else a report uses: visitors, exact times, and labels in their order of time."""
    return _read(path, catalog, titles, for_report=True)


def _read(path: str | os.PathLike[str], catalog: Catalog, titles: ColumnTitles, for_report: bool) -> Tallies:
    try:
        if os.stat(path).st_size > MAX_TABLE_BYTES:
            raise InputError(f"larger than {MAX_TABLE_BYTES:,} bytes; sum its rows into impressions and conversions")
        with _as_csv(path) as (source, known_mark), _opened(source) as file:
            given = find_header(list(islice(file, SEARCHED_LINES)), catalog, titles)
            named = bool(given.period) or titles.get("period") is False
            header = given if named else with_period(given, lambda: (row for _, row in _rows(file, given)))
            amounts = Amounts(cache(lambda: known_mark or _decimal_mark(source, header)))
            reader = _Reader(header, catalog, Periods(named), amounts, for_report)
            tallies = reader.read(_rows(file, header))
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
    outcomes = [titles["impressions"], titles["conversions"], *[titles["value"]] * catalog.goal.value]
    metrics = [as_text(metric_title(catalog, metric)) for metric in catalog.metrics]
    writer.writerow([titles["period"], titles["arm"], *names, *outcomes, *metrics])
    periods = {period: period_text(period) for period in np.unique(tallies.period).tolist()}
    arms = {arm: arm_text(arm) for arm in Arm}
    texts = [np.array(["", *map(as_text, column.values)], object) for column in catalog.columns]
    order = np.lexsort((*tallies.codes.T[::-1], tallies.arm, np.abs(tallies.period)))
    for start in range(0, len(order), _CHUNK_ROWS):
        part = tallies[order[start : start + _CHUNK_ROWS]]
        cells = [text[codes] for text, codes in zip(texts, catalog.padded(part.codes).T, strict=True)]
        when, arm = map(periods.get, part.period.tolist()), map(arms.get, part.arm.tolist())
        cells += [part.impressions.tolist(), part.conversions.tolist()]
        if catalog.goal.value:
            cells.append(map(amount_text, part.values.tolist()))
        for index in range(len(catalog.metrics)):
            counts, observed = part.metric_counts(index)
            cells.append(np.where(observed, counts.astype(object), ""))
        writer.writerows(zip(when, arm, *cells, strict=True))


@contextmanager
def _as_csv(path: str | os.PathLike[str]) -> Iterator[tuple[str | os.PathLike[str], str | None]]:
    """The table as a CSV file, and its decimal mark if that is known."""
    if Path(path).suffix.lower() != ".parquet":
        yield path, None
        return
    check_format("parquet")
    from stream.tables.parquet import parquet_to_csv

    with TemporaryDirectory() as folder:
        parquet_to_csv(path, copy := Path(folder, "table.csv"))
        yield copy, "."


def _opened(path: str | os.PathLike[str]) -> TextIO:
    return open(path, encoding="utf-8-sig", newline="")


def _decimal_mark(path: str | os.PathLike[str], header: Header) -> str | None:
    with _opened(path) as file:
        return decimal_mark(row[header.own["value"]] for _, row in _rows(file, header))


def _rows(file: TextIO, header: Header) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header that are not blank, with their numbers, at the header's width."""
    file.seek(0)
    width, number = len(header.cells), header.row
    rows = csv.reader(file, delimiter=header.separator, skipinitialspace=True, strict=True)
    try:
        for number, row in enumerate(islice(rows, header.row, None), header.row + 1):
            if not "".join(row).strip():
                continue
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise InputError(
                        f"row {number}: has {len(row)} cells and the header has {width}; "
                        f"put quotes around a cell that holds {header.separator!r}"
                    )
                row = (row + [""] * width)[:width]
            yield number, row
    except csv.Error as error:
        raise InputError(f"row {number + 1}: not valid CSV ({error}); look for a stray quote") from None


class _Field(dict[str, _Meaning]):
    """One column of the file, or several joined by hyphens. It reads each distinct cell once, and remembers it."""

    def __init__(
        self, header: Header, places: Sequence[int], read: Callable[[str], _Meaning], advice: str = ""
    ) -> None:
        self.title = shown("-".join(header.cells[place].strip() for place in places))
        self._places, self._width, self._advice = places, len(header.cells), advice
        self._read: Callable[[str], _Meaning] = read
        self._latest = ""

    def __missing__(self, cell: str) -> _Meaning:
        if len(self) > _REMEMBERED_CELLS:
            self.clear()
        self._latest = cell
        self[cell] = meaning = self._read(cell)
        return meaning

    def cells(self, chunk: list[str]) -> list[str]:
        """Its own cells, from those of whole rows laid end to end."""
        columns = [chunk[place :: self._width] for place in self._places]
        return (
            columns[0] if len(columns) == 1 else ["-".join(map(str.strip, row)) for row in zip(*columns, strict=True)]
        )

    def meanings(self, numbers: Sequence[int], chunk: list[str], dtype: type = np.int64) -> Array:
        """What each of its cells means. `numbers` are the rows' numbers, for errors."""
        cells = self.cells(chunk)
        try:
            return np.fromiter(map(self.__getitem__, cells), dtype, len(cells))
        except InputError as error:
            row = numbers[cells.index(self._latest)]
            raise InputError(f"row {row}, column {self.title}: {error}{self._advice}") from None


class _Reader:
    def __init__(self, header: Header, catalog: Catalog, periods: Periods, amounts: Amounts, for_report: bool) -> None:
        self._header, self._catalog, self._periods, self._for_report = header, catalog, periods, for_report
        self._visitors: Visitors | None = None
        if for_report and header.visitor is not None:
            self._visitors = Visitors(header.cells[header.visitor], len(catalog.columns), header.is_export)
        self._span = ExactSpan()
        self._ambiguous_row = 0
        self._undeclared: dict[str, str] = {}  # a remark by context key
        count = partial(read_count, decimal_comma=header.separator == ";")
        readers: dict[str, Callable[[str], int]] = {"arm": read_arm, "converted": read_converted}
        places = dict(header.own)
        self._value = _Field(header, [places.pop("value")], amounts.read) if "value" in places else None
        self._own = {role: _Field(header, [place], readers.get(role, count)) for role, place in places.items()}
        metric = partial(read_metric, single="converted" in places, decimal_comma=header.separator == ";")
        self._metric_fields = {index: _Field(header, [place], metric) for index, place in header.metrics.items()}
        self._metrics = MetricColumns(catalog, header)
        advice = "" if periods.named else f". If it is not the period, {ASK}"
        if header.period:
            self._own["period"] = _Field(header, header.period, periods.add, advice)
        if header.hour is not None:
            self._own["hour"] = _Field(header, [header.hour], read_hour, advice)
        self._names = {}
        for index, place in header.columns.items():
            column = catalog.columns[index]
            self._names[index] = _Field(header, [place], partial(_read_name, column, Names(column.values)))

    def read(self, rows: Iterator[tuple[int, list[str]]]) -> Tallies:
        parts = [Trials.empty(len(self._catalog.columns))]
        while True:
            # One flat list: thousands of small ones would keep the garbage collector busier than the reading.
            numbers, chunk = list[int](), list[str]()
            for number, row in islice(rows, max(1, _CHUNK_CELLS // len(self._header.cells))):
                numbers.append(number)
                chunk += row
            if not numbers:
                break
            trials = self._tally(numbers, chunk)
            parts.append(trials.compacted())
            if self._visitors:
                self._visitors.sample.add(trials)
        sums = self._metrics.finish(Trials.concatenated(parts)).compacted()
        if not len(sums):
            raise InputError(f"no impressions below the header in row {self._header.row}")
        visits = self._metrics.finish(self._visitors.visits()) if self._visitors else parts[0]
        periods, labels = self._resolved(np.concatenate([sums.time_ms, visits.time_ms]))
        sums = Trials.merged([replace(sums, time_ms=periods[: len(periods) - len(visits)])])
        visits = replace(visits, time_ms=periods[len(periods) - len(visits) :])
        share = self._visitors.sample.share if self._visitors else 1.0
        return Tallies(sums, visits, share, self._span.within(periods), labels)

    def _resolved(self, when: Ints) -> tuple[Ints, tuple[str, ...]]:
        """The rows' periods, and the labels if their order in time is known."""
        if not self._header.period:
            return when, ()
        try:
            periods, labels = self._periods.resolved(*np.divmod(when, HOURS), self._for_report)
        except InputError as error:
            raise InputError(f"row {self._ambiguous_row}, column {self._own['period'].title}: {error}") from None
        # An export numbers the labels of imported tables, whatever their order in time was.
        exported = "arm" in self._own and labels == tuple(period_text(-1 - rank) for rank in range(len(labels)))
        return periods, () if exported else labels

    def remarks(self) -> Iterator[str]:
        for index, column in enumerate(self._catalog.columns):
            if index not in self._header.columns:
                yield f"no column {column.name!r}, so the table says nothing about it"
        yield from self._undeclared.values()
        yield from self._metrics.remarks()
        yield from self._visitors.remarks() if self._visitors else ()

    def _tally(self, numbers: Sequence[int], chunk: list[str]) -> Trials:
        """Until the periods are resolved, `time_ms` holds the period's ticket times 24, plus the hour."""
        codes = self._codes(numbers, chunk)
        own = {role: field.meanings(numbers, chunk) for role, field in self._own.items()}
        if self._periods.ambiguous is not None and not self._ambiguous_row:
            folded = [fold(cell) for cell in self._own["period"].cells(chunk)]
            self._ambiguous_row = numbers[folded.index(self._periods.ambiguous)]
        zeros = np.zeros(len(numbers), np.int64)
        impressions = own.get("impressions", zeros + 1)
        conversions = own["converted" if "converted" in own else "conversions"]
        slots = [column.is_slot for column in self._catalog.columns]
        for wrong, cause in (
            (conversions > impressions, "has more conversions than impressions; count at most one for each"),
            (~codes[:, slots].any(axis=1), "names no variant; if it is a total or a note, delete it"),
        ):
            if wrong.any():
                raise InputError(f"row {numbers[int(wrong.argmax())]}: {cause}")
        when = own.get("period", zeros) * HOURS + own.get("hour", zeros)
        value = self._values(numbers, chunk, impressions, conversions)
        trials = Trials(when, own.get("arm", zeros), codes, impressions, conversions, value=value)
        header, width = self._header, len(self._header.cells)
        if self._visitors:
            trials = replace(trials, visitor=self._visitors.hashes(chunk[header.visitor :: width], impressions))
        if self._for_report and header.period:
            self._span.add(chunk[header.period[0] if header.time is None else header.time :: width])
        counts = {index: field.meanings(numbers, chunk) for index, field in self._metric_fields.items()}
        trials = self._metrics.add(trials, counts, numbers)
        return trials[trials.impressions > 0]

    def _values(self, numbers: Sequence[int], chunk: list[str], impressions: Ints, conversions: Ints) -> Floats | None:
        if self._value is None:
            return None
        value = self._value.meanings(numbers, chunk, np.float64)
        missing = np.isnan(value)
        value[missing] = 0
        for wrong, cause in (
            (missing & (conversions > 0), "has no amount, though the row converted; give it, or 0 if it was free"),
            ((value > 0) & (conversions == 0), "is above 0, though the row did not convert; correct one of the two"),
            ((value != 0) & (impressions == 0), "is not 0, though the row has no impressions; correct one of the two"),
        ):
            if wrong.any():
                raise InputError(f"row {numbers[int(wrong.argmax())]}, column {self._value.title}: {cause}")
        return value

    def _codes(self, numbers: Sequence[int], chunk: list[str]) -> Codes:
        codes = np.zeros((len(numbers), len(self._catalog.columns)), np.uint16)
        for index, field in self._names.items():
            values, name = field.meanings(numbers, chunk), self._catalog.columns[index].name
            if values.min() < 0 and name not in self._undeclared:
                at = int(values.argmin())
                self._undeclared[name] = (
                    f"row {numbers[at]}, column {name!r}: {shown(field.cells(chunk)[at])} is not a declared value; "
                    "such rows count without that context"
                )
            codes[:, index] = np.maximum(values, 0)
        return codes


def _read_name(column: Column, names: Names, cell: str) -> int:
    """The cell's code, or -1 for a context value that was never declared."""
    if (index := names.find(cell)) is not None:
        return index + 1
    if not cell.strip():
        if column.required:
            raise InputError("is empty; name a variant, or delete the row if it is a total or a note")
        return 0
    if not column.is_slot:
        # A number matches as it would in an event. "1.10" is not how a number is written, so it is a label.
        number = re.fullmatch(r"-?[0-9]+\.[0-9]*[1-9]", cell.strip())
        return (column.code_of(float(cell)) if number else 0) or -1
    hint = "delete rows of totals" if "total" in fold(cell) else suggest(cell, column.values)
    raise InputError(f"{shown(cell)} is not a variant; {hint}")
