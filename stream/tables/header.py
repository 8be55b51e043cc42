"""Finds a table's header, its separator, and which column holds what."""

import csv
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, TypedDict

from stream.errors import InputError, suggest
from stream.experiment.catalog import Catalog
from stream.tables.fields import Names, shown

SEARCHED_LINES = 100

_READ = ("period", "arm", "impressions", "conversions", "converted", "value")
_OF_SINGLE_TRIALS = ("time", "delay_ms", "visitor", "snapshot", "propensity")
_SEPARATORS = " _-."
_ALSO_VISITOR = ("visitor_id", "user_id")


class ColumnTitles(TypedDict, total=False):
    """The titles that a table has in place of the usual ones. None is the same as leaving one out."""

    period: str | Sequence[str] | Literal[False] | None  # one column, a date and an hour, or False for no period
    converted: str | None
    impressions: str | None
    conversions: str | None
    value: str | None
    visitor: str | None


class Header(NamedTuple):
    """Places are positions in a row."""

    row: int  # counted from 1, as a spreadsheet does
    separator: str
    cells: list[str]
    columns: dict[int, int]  # places by column of the catalog
    own: dict[str, int]  # places of "arm", "value", and "converted" or else "impressions" and "conversions"
    metrics: dict[int, int]  # places by metric of the catalog
    period: tuple[int, ...] = ()  # the place of a date or label, or those of a year, month and day
    hour: int | None = None  # the place of an hour that goes with the date
    visitor: int | None = None  # the place of visitors' ids
    time: int | None = None  # the place of times that may be more exact than the period
    is_export: bool = False  # whether `export --trials` wrote it


def own_titles(catalog: Catalog) -> dict[str, str]:
    """The title of each of the table's own columns. One that a slot or context key has taken gets a prefix."""
    taken = [Names([column.name], _SEPARATORS) for column in catalog.columns]
    titles = {}
    for role in (*_READ, *_OF_SINGLE_TRIALS):
        title = role
        while any(name.find(title) is not None for name in taken):
            title = f"mvt_{title}"
        titles[role] = title
    return titles


def metric_title(catalog: Catalog, metric: str) -> str:
    """The metric's name, with a prefix if a slot, a context key or one of the table's own columns has that title."""
    taken = [*(column.name for column in catalog.columns), *own_titles(catalog).values()]
    while any(Names([name], _SEPARATORS).find(metric) is not None for name in taken):
        metric = f"metric_{metric}"
    return metric


def find_header(lines: Sequence[str], catalog: Catalog, named: ColumnTitles) -> Header:
    """The header is the row that names the most of the columns that we look for."""
    titles = own_titles(catalog)
    roles = [role for role in _READ if role != "value" or catalog.goal.value]
    metrics = list(dict.fromkeys([*catalog.metrics, *filter(None, [catalog.goal.metric])]))
    wanted = [column.name for column in catalog.columns]
    wanted += [*(titles[role] for role in roles), *(metric_title(catalog, metric) for metric in metrics)]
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
        columns = {column: place for column, place in places.items() if column < width}
        own = {role: places[index] for index, role in enumerate(roles, width) if index in places}
        of_metric = {name: places[index] for index, name in enumerate(metrics, width + len(roles)) if index in places}
        by_index = {index: of_metric[name] for index, name in enumerate(catalog.metrics) if name in of_metric}
        header = Header(row, separator, cells, columns, own, by_index, (own.pop("period"),) if "period" in own else ())
        if own.keys() >= {"impressions", "converted"} and titles["delay_ms"] in cells:
            own.setdefault("conversions", own.pop("converted"))  # an export of trials, where it is a count
        if named.get("value") and not catalog.goal.value:
            raise InputError("--value: the experiment's goal has no value; set value = true under [goal]")
        header = _with_details(_with_named(header, named), titles, named.get("visitor"))
        if catalog.goal.metric in of_metric and not header.own.keys() & {"converted", "conversions"}:
            header.own["conversions" if "impressions" in header.own else "converted"] = of_metric[catalog.goal.metric]
        _check(header, catalog, titles)
    except InputError as error:
        raise InputError(f"row {row}: {error}") from None
    return header


def _with_named(header: Header, named: ColumnTitles) -> Header:
    """The columns that the user named take the place of those with the usual titles."""
    if unknown := named.keys() - ColumnTitles.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given = {role: named.get(role) for role in ("converted", "impressions", "conversions")}
    outcome = {role: _place_of(header, role, title) for role, title in given.items() if isinstance(title, str)}
    if "converted" in outcome and len(outcome) > 1:
        raise InputError("give either --converted, or --impressions and --conversions")
    replaced = ("impressions", "conversions") if "converted" in outcome else ("converted",) if outcome else ()
    own = {role: place for role, place in header.own.items() if role not in replaced} | outcome
    if (value := named.get("value")) is not None:
        own["value"] = _place_of(header, "value", value)
    header = header._replace(own=own)
    if (period := named.get("period")) is not None:
        titles = [period] if isinstance(period, str) else period or []
        places = [_place_of(header, "period", title) for title in titles]
        if len(places) > 2:
            raise InputError("--period: name one column, or a date and then an hour")
        header = header._replace(period=tuple(places[:1]), hour=places[1] if places[1:] else None)
    # A context key, such as the day of the week, may also serve as the period.
    slots_and_keys = set(header.columns.values())
    taken = [*own.values(), *slots_and_keys, *({*header.period, header.hour} - slots_and_keys - {None})]
    for place, title in enumerate(header.cells):
        if taken.count(place) > 1:
            raise InputError(f"column {shown(title)} would be read as two things; name another")
    return header


def _with_details(header: Header, titles: dict[str, str], visitor: str | None) -> Header:
    """Finds the columns that only single trials have."""
    used = {*header.columns.values(), *header.own.values(), *header.metrics.values(), *header.period, header.hour}

    def find(title: str) -> int | None:
        name = Names([title], _SEPARATORS)
        return next((at for at, cell in enumerate(header.cells) if at not in used and name.find(cell) == 0), None)

    if visitor is None:
        place = next((at for at in map(find, (titles["visitor"], *_ALSO_VISITOR)) if at is not None), None)
    elif (place := _place_of(header, "visitor", visitor)) in used:
        raise InputError(f"column {shown(header.cells[place])} would be read as two things; name another")
    is_export = all(titles[role] in header.cells for role in ("delay_ms", "snapshot", "propensity"))
    return header._replace(visitor=place, time=find(titles["time"]), is_export=is_export)


def _place_of(header: Header, option: str, title: str) -> int:
    if header.cells.count(title) > 1:
        raise InputError(f"two columns are called {title!r}; remove or rename one")
    if (place := Names(header.cells, _SEPARATORS).find(title)) is None:
        raise InputError(f"--{option}: no column is called {shown(title)}; {suggest(title, header.cells)}")
    return place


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
    also = f" or {metric_title(catalog, catalog.goal.metric)!r}" if catalog.goal.metric else ""
    if header.own.keys() - {"arm", "value"} not in ({"converted"}, {"impressions", "conversions"}):
        raise InputError(
            f"the outcome must be either a column {titles['converted']!r}{also}, "
            f"or the two columns {titles['impressions']!r} and {titles['conversions']!r}; "
            f"name yours with --converted, or --impressions and --conversions; {has}"
        )
    if catalog.goal.value and "value" not in header.own:
        raise InputError(
            f"the goal has a value, so the table needs a column {titles['value']!r}; name yours with --value; {has}"
        )
