"""Which columns say when a row's impressions were shown, in a table that has no `period`.

Both mistakes give a wrong result. If the dates are dropped, a layout gets credit for the good days on which it ran.
If a column that follows from the outcome is taken, such as the date of purchase, it explains every effect away.
So a column is taken only when its title and cells leave no doubt, and otherwise the user is asked. The outcomes
are never consulted.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from stream.errors import InputError
from stream.tables.fields import is_missing, shown
from stream.tables.header import Header
from stream.tables.periods import is_hour, is_time

ASK = "name the column that says when impressions were shown with --period COLUMN, or give --no-period"

_SAMPLED_ROWS = 1_000

# A title is obvious if it has one of these meanings, and its other words are all neutral.
_UNITS = {
    **dict.fromkeys(("timestamp", "datetime", "date time", "time stamp", "date hour", "ts", "at"), "instant"),
    **dict.fromkeys(("time", "time day"), "time"),
    **dict.fromkeys(("hour", "hr", "hour day"), "hour"),
    **dict.fromkeys(("date", "dt"), "date"),
    **{unit: unit for unit in ("day", "week", "month", "year")},
}
_NEUTRAL = re.compile(
    "event|impression|exposure|exposed|shown|served|seen|view|viewed|visit|session|created|test|experiment|report"
    "|utc|gmt|local|ms|of|no|number"
)
_CALENDAR = re.compile("date|day|week|month|year|quarter|hour|period|phase|timestamp|datetime")
_DURATION = re.compile("on|to|spent|duration|elapsed|dwell|load|response|engagement|avg|average|total|zone|seconds")
_OUTCOME = re.compile("conver(t|ted|sion)|purchased?|order(ed)?|click(ed)?|paid|payment|checkout|transaction|goal")


class _Column(NamedTuple):
    place: int
    words: list[str]  # of its title
    unit: str | None  # if its title is obvious
    times: bool  # whether its cells are dates or times, apart from gaps
    hours: bool  # whether they are times of day

    def says(self, words: re.Pattern[str]) -> bool:
        return any(map(words.fullmatch, self.words))


def with_period(header: Header, rows: Callable[[], Iterator[list[str]]]) -> Header:
    """The header with its obvious period columns, if any. Raises InputError if it is not clear which they are.

    Each call of `rows` reads the table from its first row.
    """
    sample = list(islice(rows(), _SAMPLED_ROWS))
    used = {*header.columns.values(), *header.own.values()}
    extra = [_column(place, title, sample) for place, title in enumerate(header.cells) if place not in used]
    if obvious := _obvious(extra):
        date, hour = obvious
        return header._replace(period=date, hour=hour)

    def follows_outcome(column: _Column) -> bool:
        # With no gaps, "order_date" may well be the day of a daily summary.
        return column.says(_OUTCOME) and any(is_missing(row[column.place]) for row in rows())

    if doubtful := [column for column in extra if _may_say_when(column) and not follows_outcome(column)]:
        titles = " or ".join(shown(header.cells[column.place].strip()) for column in doubtful[:4])
        raise InputError(f"is {titles} the period? To answer, {ASK}")
    return header


def _column(place: int, title: str, sample: list[list[str]]) -> _Column:
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title).lower())
    unit = _UNITS.get(" ".join(word for word in words if not _NEUTRAL.fullmatch(word)))
    cells = {cell for cell in {row[place] for row in sample} if not is_missing(cell)}
    # Most, not all: one mistyped date must lead to an error in its row, and not to dropping the column.
    times = 2 * sum(map(is_time, cells)) > len(cells) and not {"id", "uid"} & set(words)
    return _Column(place, words, unit, times, bool(cells) and all(map(is_hour, cells)))


def _obvious(columns: list[_Column]) -> tuple[tuple[int, ...], int | None] | None:
    """The places of the finest date or label, and of the hour that goes with it. None if there is a choice."""

    def titled(*units: str) -> list[_Column]:
        return [column for column in columns if column.unit in units]

    hours = [column for column in titled("hour", "time") if not column.times]
    hour = next((column.place for column in hours if column.hours), None)
    hour_in_doubt = hour is None and any(column.unit == "hour" for column in hours)
    for units in (("instant", "time", "hour"), ("date", "day"), ("week",), ("month",)):
        if dated := [column.place for column in titled(*units) if column.times]:
            if len(dated) > 1 or ("date" in units and hour_in_doubt):
                return None
            return (dated[0],), hour if "date" in units else None
    labels = titled("date", "day", "week", "month", "year")
    if hour_in_doubt or any(column.times and not column.says(_OUTCOME) for column in columns):
        return None
    if sorted(str(column.unit) for column in labels) == ["day", "month", "year"]:
        return tuple(titled(unit)[0].place for unit in ("year", "month", "day")), hour
    return ((labels[0].place,), hour) if len(labels) == 1 else None


def _may_say_when(column: _Column) -> bool:
    if column.times or column.says(_CALENDAR):
        return True
    return (column.unit is not None or "time" in column.words) and not column.says(_DURATION)
