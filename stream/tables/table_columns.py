"""Reads the columns of a table a chunk of rows at a time. A chunk is the cells of whole rows, laid end to end."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import TypeVar

import numpy as np

from stream.arrays import Array, Codes, Readings
from stream.errors import InputError, suggest
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.readings import number_readings, text_reading
from stream.tables.context_cells import Numbers, is_doubtful
from stream.tables.fields import Names, fold, shown
from stream.tables.header import Header

_REMEMBERED_CELLS = 20_000

_Meaning = TypeVar("_Meaning", int, float)


class CellReader(dict[str, _Meaning]):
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


class CatalogColumns:
    """The slots and context keys. `mark` finds the decimal mark at a place in the row, and `text` a cell's text."""

    def __init__(
        self, header: Header, catalog: Catalog, mark: Callable[[int], str | None], text: Callable[[str], str]
    ) -> None:
        self._catalog, self._header = catalog, header
        self._names, self._texts = dict[int, CellReader[int]](), dict[int, CellReader[int]]()
        self._numbers: dict[int, tuple[Numbers, CellReader[float]]] = {}
        self._remarks: dict[str, str] = {}  # by context key
        for index, place in header.columns.items():
            column = catalog.columns[index]
            if column.kind == "number":
                numbers = Numbers(cache(partial(mark, place)))
                self._numbers[index] = numbers, CellReader(header, [place], numbers.read)
            elif column.kind == "text":
                self._texts[index] = CellReader(header, [place], partial(self._read_text, column.name, text))
            else:
                self._names[index] = CellReader(header, [place], partial(_read_name, column, Names(column.values)))

    def read(self, numbers: Sequence[int], chunk: list[str]) -> tuple[Codes, Readings | None]:
        """As `Trials` has them. `numbers` are the rows' numbers."""
        codes = np.zeros((len(numbers), len(self._catalog.columns)), np.uint16)
        for index, field in self._names.items():
            values, name = field.meanings(numbers, chunk), self._catalog.columns[index].name
            if values.min() < 0 and name not in self._remarks:
                at = int(values.argmin())
                self._remarks[name] = (
                    f"row {numbers[at]}, column {name!r}: {shown(field.cells(chunk)[at])} is not a declared value; "
                    "such rows count without that context"
                )
            codes[:, index] = np.maximum(values, 0)
        if not (places := self._catalog.binned_places):
            return codes, None
        readings = np.zeros((len(numbers), len(places)), np.uint32)
        for index, field in self._texts.items():
            readings[:, places.index(index)] = field.meanings(numbers, chunk)
        for index, (reader, any_form) in self._numbers.items():
            bare = reader.read_bare(any_form.cells(chunk))
            own = any_form.meanings(numbers, chunk, np.float64) if bare is None else bare
            readings[:, places.index(index)] = number_readings(own)
        codes[:, places] = readings != 0
        return codes, readings

    def remarks(self) -> Iterator[str]:
        for index, column in enumerate(self._catalog.columns):
            if index not in self._header.columns:
                yield f"no column {column.name!r}, so the table says nothing about it"
        yield from self._remarks.values()

    def _read_text(self, key: str, text: Callable[[str], str], cell: str) -> int:
        if len(cell) < 5 and is_doubtful(cell):
            self._remarks[key] = f"column {key!r}: {shown(cell)} is read as a text; if it means no value, empty it"
        return text_reading(text(cell))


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
