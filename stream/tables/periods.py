"""A table's `period` column. What a cell means can depend on the others, so they are numbered last."""

import re
import warnings
from datetime import UTC, datetime
from functools import cache

import numpy as np
from dateutil.parser import parse

from stream.arrays import Ints
from stream.errors import InputError
from stream.hashing import hash_rows
from stream.records.trials import PERIOD_MS, UNDATED, Trials
from stream.tables.fields import fold, shown

MAX_LABELS = 20_000

_SPREADSHEET_1970 = 25_569
_DAY_AND_MONTH = re.compile(r"(?:[a-z]+,? )?(\d\d?)([./-]) ?(\d\d?)\2 ?(?:\d\d|\d{4})\b")
_NAMED_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_OTHER_DATE = re.compile(
    r"\d{4}([./-])\d\d?\1\d|"
    rf"(?:[a-z]+,? )?(?:\d\d?\w*\.?[ -]{_NAMED_MONTH}|{_NAMED_MONTH} \d\d?\w*),?[ -]\d\d+\b(?!:)"
)
_MINUTES = re.compile(r"(?<=[ t])(\d\d?):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?")


def base_rate_moves(tallies: Trials) -> bool:
    """Whether periods differ by more than their layouts and chance explain: a χ² test at about p = 0.001."""
    cell = hash_rows(list(tallies.codes.T)).view(np.int64)
    cell, period = (np.unique(column, return_inverse=True)[1] for column in (cell, tallies.period))
    rate = (np.bincount(cell, tallies.conversions) / np.bincount(cell, tallies.impressions).clip(1))[cell]
    excess = np.bincount(period, tallies.conversions - tallies.impressions * rate)
    variance = np.bincount(period, tallies.impressions * rate * (1 - rate))
    return bool((excess**2 / (variance + 1)).sum() > len(excess) + 4.5 * np.sqrt(2 * len(excess)))


class Periods:
    """`add` gives each cell a ticket; `resolved` then says which period each ticket stands for."""

    def __init__(self) -> None:
        self._tickets: dict[int | str, int] = {}
        self._labels: list[str] = []
        self._day_first: set[bool] = set()
        self.ambiguous: str | None = None  # the first date that reads two ways

    def add(self, cell: str) -> int:
        meaning = self._meaning(fold(cell))
        return self._tickets.setdefault(meaning, len(self._tickets))

    def resolved(self) -> Ints:
        if self.ambiguous is not None and not self._day_first:
            raise InputError(f"{shown(self.ambiguous)} could be day first or month first; write dates as 2027-01-31")
        labels = {label: -1 - rank for rank, label in enumerate(sorted(self._labels, key=_natural))}
        day_first = True in self._day_first
        return np.array([m if isinstance(m, int) else labels.get(m) or _spelled(m, day_first) for m in self._tickets])

    def _meaning(self, text: str) -> int | str:
        if not text:
            raise InputError("is empty; fill it in on every row, or remove the column")
        if text == UNDATED:
            return 0
        if (period := _standard(text)) is not None:
            return period
        hour = _MINUTES.sub(r"\1:00", text, count=1)  # a time on each row must not cost a slow parse each
        if numbers := _DAY_AND_MONTH.match(text):
            self._note_order(text, int(numbers[1]), numbers[2], int(numbers[3]))
            _spelled(hour, True)
            return hour
        if _OTHER_DATE.match(text):
            return _spelled(hour, False)
        if text not in self._tickets:
            self._labels.append(text)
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


def _standard(text: str) -> int | None:
    """ISO 8601, epoch seconds or milliseconds, or a spreadsheet's count of days."""
    if re.fullmatch(r"[45]\d{4}([.,]\d+)?", text):
        return round((float(text.replace(",", ".")) - _SPREADSHEET_1970) * 86_400) * 1000 // PERIOD_MS * PERIOD_MS
    if re.fullmatch(r"1[2-9]\d{8}|[12]\d{12}", text):
        return int(text.ljust(13, "0")) // PERIOD_MS * PERIOD_MS
    try:
        moment = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
    except ValueError:
        return None
    return _period(moment, text)


@cache
def _spelled(text: str, day_first: bool) -> int:
    try:
        with warnings.catch_warnings(action="error"):  # dateutil only warns of a zone that it does not know
            moment = parse(text.upper(), dayfirst=day_first)
        moment.utcoffset()
    except (ValueError, OverflowError, Warning):
        raise InputError(f"{shown(text)} is not a date; write it as 2027-01-31 or 2027-01-31T14:00Z") from None
    return _period(moment, text)


def _period(moment: datetime, text: str) -> int:
    if not 1971 <= moment.year <= 2200:
        raise InputError(f"{shown(text)} is not between 1971 and 2200")
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()) * 1000 // PERIOD_MS * PERIOD_MS


def _natural(label: str) -> tuple[str, str]:
    """Sorts "week 9" before "week 10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), label), label
