"""Reads tables of outcomes, for `import` and `report --from`."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from typing import Unpack

import numpy as np
from msgspec.structs import asdict, replace

from stream.analysis.tallies import Tallies
from stream.arrays import Floats, Ints
from stream.errors import InputError
from stream.experiment.arm import Outside
from stream.experiment.catalog import Catalog
from stream.records.trials import Table, Trials, period_text
from stream.tables.amounts import Amounts, decimal_mark
from stream.tables.common_texts import with_common_texts
from stream.tables.context_cells import text_of
from stream.tables.fields import fold, read_arm, read_converted, read_count, read_metric
from stream.tables.header import SEARCHED_LINES, ColumnTitles, Header, find_header
from stream.tables.metric_columns import MetricColumns
from stream.tables.period_columns import ASK, with_period
from stream.tables.periods import HOURS, ExactSpan, PeriodReader, read_hour
from stream.tables.rows import as_csv, column_cells, numbered_rows, open_csv
from stream.tables.table_columns import CatalogColumns, CellReader
from stream.tables.visitors import Visitors

MAX_TABLE_BYTES = 2_000_000_000

_CHUNK_CELLS = 50_000
_DECIDING_CELLS = 1_000  # for the decimal mark of a number key

log = logging.getLogger(__name__)


def read_table(path: str | os.PathLike[str], catalog: Catalog, **titles: Unpack[ColumnTitles]) -> Trials:
    """The table's outcomes, merged: the order of rows and the file's spelling do not change the result.

    `period`, `converted`, `impressions`, `conversions` and `value` name the columns that have other titles. `period`
    may also be a pair, for a date and an hour, or False to say that the table has none.

    Raises InputError, naming the row and the cause, for a table that cannot be read in exactly one way.
    """
    tallies = _read(path, catalog, titles, for_report=False)
    return Table(**asdict(tallies.rows), texts=tallies.texts)


def tally_table(path: str | os.PathLike[str], catalog: Catalog, **titles: Unpack[ColumnTitles]) -> Tallies:
    """As `read_table`, with what else a report uses: visitors, exact times, and labels in their order of time."""
    return _read(path, catalog, titles, for_report=True)


def _read(path: str | os.PathLike[str], catalog: Catalog, titles: ColumnTitles, for_report: bool) -> Tallies:
    try:
        if os.stat(path).st_size > MAX_TABLE_BYTES:
            raise InputError(f"larger than {MAX_TABLE_BYTES:,} bytes; sum its rows into impressions and conversions")
        with as_csv(path) as (source, is_typed), open_csv(source) as file:
            given = find_header(list(islice(file, SEARCHED_LINES)), catalog, titles)
            named = bool(given.period) or titles.get("period") is False
            header = given if named else with_period(given, lambda: (row for _, row in numbered_rows(file, given)))
            cells, text = partial(column_cells, source, header), str if is_typed else text_of

            def mark(place: int, enough: int | None = _DECIDING_CELLS) -> str | None:
                return "." if is_typed else decimal_mark(cells(place), enough)

            amounts = Amounts(cache(lambda: mark(header.own["value"], None)))
            columns = CatalogColumns(header, catalog, mark, text)
            reader = _TableReader(header, catalog, PeriodReader(named), amounts, columns, for_report)
            tallies = reader.read(numbered_rows(file, header))
            rows = (row for _, row in numbered_rows(file, header))
            texts = tuple(with_common_texts(catalog, tallies.rows, header, rows, text, stored=not for_report))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f'{path}: not UTF-8 text; if it is a spreadsheet, save it as "CSV UTF-8"') from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    for remark in reader.remarks():
        log.warning("%s: %s", path, remark)
    return tallies._replace(texts=texts)


class _TableReader:
    def __init__(
        self,
        header: Header,
        catalog: Catalog,
        periods: PeriodReader,
        amounts: Amounts,
        columns: CatalogColumns,
        for_report: bool,
    ) -> None:
        self._columns = columns
        self._header, self._catalog, self._periods, self._for_report = header, catalog, periods, for_report
        self._visitors: Visitors | None = None
        if for_report and header.visitor is not None:
            self._visitors = Visitors(header.cells[header.visitor], len(catalog.columns), header.is_export)
        self._span = ExactSpan()
        self._ambiguous_row = 0
        count = partial(read_count, decimal_comma=header.separator == ";")
        readers: dict[str, Callable[[str], int]] = {"arm": read_arm, "converted": read_converted}
        places = dict(header.own)
        self._value = CellReader(header, [places.pop("value")], amounts.read) if "value" in places else None
        self._own = {role: CellReader(header, [place], readers.get(role, count)) for role, place in places.items()}
        metric = partial(read_metric, single="converted" in places, decimal_comma=header.separator == ";")
        self._metric_fields = {index: CellReader(header, [place], metric) for index, place in header.metrics.items()}
        self._metrics = MetricColumns(catalog, header)
        advice = "" if periods.named else f". If it is not the period, {ASK}"
        if header.period:
            self._own["period"] = CellReader(header, header.period, periods.add, advice)
        if header.hour is not None:
            self._own["hour"] = CellReader(header, [header.hour], read_hour, advice)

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
        yield from self._columns.remarks()
        yield from self._metrics.remarks()
        yield from self._visitors.remarks() if self._visitors else ()

    def _tally(self, numbers: Sequence[int], chunk: list[str]) -> Trials:
        """Until the periods are resolved, `time_ms` holds the index of the period's cell times 24, plus the hour."""
        codes, readings = self._columns.read(numbers, chunk)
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
        trials = Trials(when, own.get("arm", zeros), codes, impressions, conversions, value=value, readings=readings)
        header, width = self._header, len(self._header.cells)
        if self._visitors:
            trials = replace(trials, visitor=self._visitors.hashes(chunk[header.visitor :: width], impressions))
        if self._for_report and header.period:
            self._span.add(chunk[header.period[0] if header.time is None else header.time :: width])
        counts = {index: field.meanings(numbers, chunk) for index, field in self._metric_fields.items()}
        trials = self._metrics.add(trials, counts, numbers)
        return trials[(trials.impressions > 0) & (trials.arm < Outside.OFF)]  # off and forced rows are no trials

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
