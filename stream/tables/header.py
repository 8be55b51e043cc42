"""Finds a table's header, its separator, and which column holds what."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from stream.errors import InputError
from stream.experiment.catalog import Catalog
from stream.tables.fields import Names, shown

OWN = ("period", "arm", "impressions", "conversions", "converted")
SEARCHED_LINES = 100
_TIME_WORDS = ("hour", "timestamp", "datetime", "time", "date", "day", "week", "month")  # the finest first

_SEPARATORS = " _-."


class Header(NamedTuple):
    row: int  # counted from 1, as a spreadsheet does
    separator: str
    cells: list[str]
    columns: dict[int, int]  # position in the row, by column of the catalog
    own: dict[str, int]  # and by name in OWN


def own_titles(catalog: Catalog) -> dict[str, str]:
    """The title of each of the table's own columns. One that a slot or context key has taken gets a prefix."""
    taken = [Names([column.name], _SEPARATORS) for column in catalog.columns]
    titles = {}
    for role in OWN:
        title = role
        while any(name.find(title) is not None for name in taken):
            title = f"mvt_{title}"
        titles[role] = title
    return titles


def find_header(lines: Sequence[str], catalog: Catalog) -> Header:
    """The header is the row that names the most of the columns that we look for."""
    titles = own_titles(catalog)
    wanted = [*(column.name for column in catalog.columns), *titles.values()]
    names = Names(wanted, _SEPARATORS)
    most, row, separator, cells = 0, 0, ",", list[str]()
    for mark in ",;\t|":
        with suppress(csv.Error):  # the wrong mark can make one endless field
            for number, candidate in enumerate(csv.reader(lines, delimiter=mark, skipinitialspace=True), 1):
                if (found := _titles_in(candidate, names)) > most:
                    most, row, separator, cells = found, number, mark, candidate
    if not most:
        needed = ", ".join(repr(column.name) for column in catalog.columns if column.required)
        raise InputError(f"no header in the first {SEARCHED_LINES} lines; it must name {needed} and the outcome")
    try:
        places = _places(cells, names, wanted)
        width = len(catalog.columns)
        own = {role: places[width + index] for index, role in enumerate(OWN) if width + index in places}
        header = Header(row, separator, cells, {c: place for c, place in places.items() if c < width}, own)
        _check(header, catalog, titles)
    except InputError as error:
        raise InputError(f"row {row}: {error}") from None
    return header


def time_column(header: Header) -> int | None:
    """In a table with no `period`, the position of an extra column whose title suggests one."""
    used = {*header.columns.values(), *header.own.values()}
    titles = {place: re.findall("[a-z]+", cell.lower()) for place, cell in enumerate(header.cells) if place not in used}
    found = (place for word in _TIME_WORDS for place, words in titles.items() if word in words)
    return None if "period" in header.own else next(found, None)


def _titles_in(cells: list[str], names: Names) -> int:
    found = set()
    for cell in cells:
        with suppress(InputError):
            found.add(names.find(cell))
    return len(found - {None})


def _places(cells: list[str], names: Names, wanted: list[str]) -> dict[int, int]:
    places: dict[int, int] = {}
    for place, cell in enumerate(cells):
        index = names.find(cell)
        if index is not None and places.setdefault(index, place) != place:
            raise InputError(f"two columns are called {wanted[index]!r}; remove or rename one")
    return places


def _check(header: Header, catalog: Catalog, titles: dict[str, str]) -> None:
    has = f"the header has {', '.join(map(shown, header.cells[:12]))}{', …' if len(header.cells) > 12 else ''}"
    for index, column in enumerate(catalog.columns):
        if column.required and index not in header.columns:
            raise InputError(f"no column for slot {column.name!r}; {has}")
    if header.own.keys() - {"period", "arm"} not in ({"converted"}, {"impressions", "conversions"}):
        raise InputError(
            f"the outcome must be either a column {titles['converted']!r}, "
            f"or the two columns {titles['impressions']!r} and {titles['conversions']!r}; {has}"
        )
