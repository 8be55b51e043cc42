"""A table's periods. What a cell means can depend on the others, so they are numbered last."""

import re
import warnings
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

import numpy as np
from dateutil.parser import parse

from stream.arrays import Ints
from stream.errors import InputError
from stream.experiment.durations import DAY_MS
from stream.records.trials import PERIOD_MS, UNDATED
from stream.tables.fields import fold, is_missing, shown
from stream.tables.labels import in_natural_order, in_time_order

MAX_LABELS = 20_000
HOURS = 24

_SPREADSHEET_1970 = 25_569
_DAY_AND_MONTH = re.compile(r"(?:[a-z]+,? )?(\d\d?)([./-]) ?(\d\d?)\2 ?(?:\d\d|\d{4})\b")
_NAMED_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_OTHER_DATE = re.compile(
    r"\d{4}([./-])\d\d?\1\d|"
    rf"(?:[a-z]+,? )?(?:\d\d?\w*\.?[ -]{_NAMED_MONTH}|{_NAMED_MONTH} \d\d?\w*),?[ -]\d\d+\b(?!:)"
)
_MINUTES = re.compile(r"(?<=[ t])(\d\d?):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?")
_MIDNIGHT = re.compile(r"[ t]0?0:00(?::00(?:\.0+)?)?(?![:\d])")
_TIME_OF_DAY = re.compile(r"(\d\d?)(?:[.,]0|(?::[0-5]\d){1,2}(?:[.,]\d+)?)? ?(?:([ap])\.?m\.?|h|z|utc)?")


def is_time(cell: str) -> bool:
    """Whether it is written as a date, with or without a time."""
    text = fold(cell)
    try:
        return bool(_DAY_AND_MONTH.match(text) or _OTHER_DATE.match(text)) or exact_ms(text) is not None
    except InputError:  # out of range, such as an order number that reads as a date in the year 4711
        return False


def is_hour(cell: str) -> bool:
    return _hour(cell) is not None


def read_hour(cell: str) -> int:
    if (hour := _hour(cell)) is None:
        raise InputError(f"{shown(cell)} is not an hour from 0 to 23 or a time such as 14:05")
    return hour


def _hour(cell: str) -> int | None:
    if not (found := _TIME_OF_DAY.fullmatch(fold(cell))):
        return None
    hour = int(found[1])
    if found[2]:
        return hour % 12 + 12 * (found[2] == "p") if 1 <= hour <= 12 else None
    return hour if hour < HOURS else None


class _Cell(NamedTuple):
    meaning: int | str  # a period; or a label, or a date whose order of day and month is not yet known
    whole_day: bool  # a date with no time of its own, to which an hour column adds


class PeriodReader:
    """`add` gives each distinct cell an index. Once all are known, `resolved` says which period each index stands for.

    A column that the user did not name is held to more: no gaps, and no labels among dates. Either suggests
    that it is filled in only after a conversion.
    """

    def __init__(self, named: bool) -> None:
        self.named = named
        self._indexes: dict[_Cell, int] = {}
        self._labels: dict[str, str] = {}  # by folded label, one way in which it is spelled
        self._dated = False
        self._day_first: set[bool] = set()
        self.ambiguous: str | None = None  # the first date that reads two ways

    def add(self, cell: str) -> int:
        text = fold(cell)
        if not text or (not self.named and is_missing(text)):
            raise InputError("is empty; fill it in on every row, or remove the column")
        meaning = self._meaning(text)
        whole_day = False
        if isinstance(meaning, str) and meaning in self._labels:
            self._labels[meaning] = min(self._labels[meaning] or cell.strip(), cell.strip())
        elif meaning:
            self._dated = True
            start = meaning if isinstance(meaning, int) else _spelled(meaning, True)
            whole_day = bool(_MIDNIGHT.search(text)) or (start % DAY_MS == 0 and ":" not in text)
        if self._dated and self._labels and not self.named:
            raise InputError(f"has dates and also {shown(min(self._labels))}; give a date on every row")
        return self._indexes.setdefault(_Cell(meaning, whole_day), len(self._indexes))

    def resolved(self, indexes: Ints, hours: Ints, by_time: bool) -> tuple[Ints, tuple[str, ...]]:
        """Each row's period. Labels, with their hours, are numbered -1, -2, ... in their natural order.

        With `by_time` they are numbered in order of time if that is known, and then their names are returned too.
        """
        if self.ambiguous is not None and not self._day_first:
            raise InputError(f"{shown(self.ambiguous)} could be day first or month first; write dates as 2027-01-31")
        known = in_time_order(self._labels) if by_time else None
        labels = {label: -1 - rank for rank, label in enumerate(known or in_natural_order(self._labels))}
        names = [self._labels[label] for label in known or ()]
        day_first = True in self._day_first
        meanings, whole_days = zip(*self._indexes, strict=True)
        starts = [m if isinstance(m, int) else labels.get(m) or _spelled(m, day_first) for m in meanings]
        periods: Ints = np.array(starts)[indexes] + np.array(whole_days)[indexes] * hours * PERIOD_MS
        if hours.any():
            labelled = periods < 0
            used, rank = np.unique((-1 - periods[labelled]) * HOURS + hours[labelled], return_inverse=True)
            periods[labelled] = -1 - rank
            names = [f"{names[each // HOURS]}, {each % HOURS}:00" for each in used.tolist() if known]
        return periods, tuple(names)

    def _meaning(self, text: str) -> int | str:
        if text == UNDATED:
            return 0
        if (time_ms := exact_ms(text)) is not None:
            return time_ms // PERIOD_MS * PERIOD_MS
        hour = _MINUTES.sub(r"\1:00", text, count=1)  # a time on each row must not cost a slow parse each
        if numbers := _DAY_AND_MONTH.match(text):
            self._note_order(text, int(numbers[1]), numbers[2], int(numbers[3]))
            _spelled(hour, True)
            return hour
        if _OTHER_DATE.match(text):
            return _spelled(hour, False)
        self._labels.setdefault(text, "")
        if len(self._labels) > MAX_LABELS:
            raise InputError(f"has over {MAX_LABELS:,} labels that are not dates; use dates, or longer periods")
        return text

    def _note_order(self, text: str, first: int, mark: str, second: int) -> None:
        if max(first, second) > 12 or mark == ".":
            self._day_first.add(second <= 12)
        elif first != second and self.ambiguous is None:
            self.ambiguous = text
        if len(self._day_first) > 1:
            raise InputError(f"{shown(text)} has day and month in another order than rows above; write 2027-01-31")


class ExactSpan:
    """The first and last of a column's times. Only the ends of each chunk, in the order of text, are read."""

    def __init__(self) -> None:
        self._times: list[int] = []

    def add(self, cells: list[str]) -> None:
        for cell in (min(filter(None, cells), default=""), max(cells)):
            with suppress(InputError):  # reported when its row is read, if the column is the period
                if time_ms := exact_ms(fold(cell)):
                    self._times.append(time_ms)

    def within(self, periods: Ints) -> tuple[int, int] | None:
        """The span of these periods: exact if the times agree with them, and otherwise from their starts."""
        if not len(dated := periods[periods > 0]):
            return None
        starts = int(dated.min()), int(dated.max())
        exact = (min(self._times), max(self._times)) if self._times else starts
        return exact if all(0 <= time - start < DAY_MS for time, start in zip(exact, starts, strict=True)) else starts


def exact_ms(text: str) -> int | None:
    """The time of a folded cell in ISO 8601, epoch seconds or milliseconds, or a spreadsheet's count of days."""
    if re.fullmatch(r"[45]\d{4}([.,]\d+)?", text):
        return round((float(text.replace(",", ".")) - _SPREADSHEET_1970) * 86_400) * 1000
    if re.fullmatch(r"1[2-9]\d{8}|[12]\d{12}", text):
        return int(text.ljust(13, "0"))
    try:
        moment = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
    except ValueError:
        return None
    return _epoch_ms(moment, text)


@cache
def _spelled(text: str, day_first: bool) -> int:
    try:
        with warnings.catch_warnings(action="error"):  # dateutil only warns of a zone that it does not know
            moment = parse(text.upper(), dayfirst=day_first)
        moment.utcoffset()
    except (ValueError, OverflowError, Warning):
        raise InputError(f"{shown(text)} is not a date; write it as 2027-01-31 or 2027-01-31T14:00Z") from None
    return _epoch_ms(moment, text) // PERIOD_MS * PERIOD_MS


def _epoch_ms(moment: datetime, text: str) -> int:
    if not 1971 <= moment.year <= 2200:
        raise InputError(f"{shown(text)} is not between 1971 and 2200")
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()) * 1000 + moment.microsecond // 1000
