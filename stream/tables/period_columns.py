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
    if not sample:
        return header
    used = {*header.columns.values(), *header.own.values(), *header.metrics.values(), header.visitor}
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

    def mostly(test: Callable[[str], bool]) -> bool:
        # Not all: one mistyped cell must lead to an error in its row, and not to dropping the column.
        return 2 * sum(map(test, cells)) > len(cells)

    times = mostly(is_time) and not {"id", "uid"} & set(words)
    # Under the title "time", a bare number is more likely a duration than an hour.
    hours = mostly(lambda cell: is_hour(cell) and (unit != "time" or ":" in cell))
    return _Column(place, words, unit, times, hours)


def _obvious(columns: list[_Column]) -> tuple[tuple[int, ...], int | None] | None:
    """The places of the finest date or label, and of the hour that goes with it. None if there is a choice."""

    def titled(*units: str) -> list[_Column]:
        return [column for column in columns if column.unit in units]

    def dated(*units: str) -> list[_Column]:
        return [column for column in titled(*units) if column.times]

    def sole(candidates: list[_Column], hour: int | None) -> tuple[tuple[int, ...], int | None] | None:
        return ((candidates[0].place,), hour) if len(candidates) == 1 else None

    if instants := dated("instant", "time", "hour"):
        return sole(instants, None)
    others = [column for column in columns if not column.says(_OUTCOME)]
    hour = next((column.place for column in titled("hour", "time") if column.hours), None)
    if hour is None and any("hour" in column.words for column in others):
        return None
    if days := dated("date", "day"):
        return sole(days, hour)
    if any(column.times and column.unit is None for column in others):
        return None  # those dates may be finer than any week or label
    if longer := dated("week") or dated("month"):
        return sole(longer, None)
    labels = titled("date", "day", "week", "month", "year")
    if sorted(str(column.unit) for column in labels) == ["day", "month", "year"]:
        return tuple(titled(unit)[0].place for unit in ("year", "month", "day")), hour
    return sole(labels, hour)


def _may_say_when(column: _Column) -> bool:
    if column.times or column.says(_CALENDAR):
        return True
    return (column.unit is not None or "time" in column.words) and not column.says(_DURATION)
