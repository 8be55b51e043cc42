"""What one cell of a table means. A cell that means nothing, or two things, raises InputError."""

import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal

from stream.errors import InputError
from stream.experiment.arm import Arm, Outside
from stream.experiment.readings import plain_text

MAX_COUNT = 10**10
UNKNOWN = -1  # in place of a metric's count

_YES = ("1", "1.0", "1.00", "1,0", "1,00", "true", "t", "yes", "y")
_NO = ("0", "0.0", "0.00", "0,0", "0,00", "false", "f", "no", "n")
MISSING = ("", "null", "none", "nil", "na", "n/a", "#n/a", "<na>", "nan", "nat", "-", "\\n", "(not set)")
_ARMS = {arm.name.lower(): arm for arm in (*Arm, *Outside)} | dict.fromkeys(("", "none", "null", "na"), Arm.NONE)
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# What a spreadsheet would take for a formula, number, date or truth value, and our own mark.
_NOT_TEXT = re.compile(rf"[-=+@#'\s＝＋－＠].*|true|false|(?=.*\d)(?:[\W\de]|[ap]m|{_MONTH}\b|{_MONTH}\d)+", re.I)


def fold(text: str) -> str:
    """Drops the differences that retyping and saving bring: case, spacing, curly quotes, composed accents."""
    return " ".join(plain_text(text).casefold().split())


def name_cell(name: str) -> str:
    """The cell that keeps `name` text in a spreadsheet."""
    return f"'{name}" if _NOT_TEXT.fullmatch(name) else name


def arm_text(arm: Arm) -> str:
    return "" if arm == Arm.NONE else arm.name.lower()


def is_missing(cell: str) -> bool:
    """Whether it is empty, or how a database, pandas or a spreadsheet writes that."""
    return fold(cell) in MISSING


def shown(cell: str) -> str:
    return repr(cell if len(cell) <= 60 else f"{cell[:60]}…")


class Names:
    """Finds a name as exported, as it is, or in any spelling that fits no other name."""

    def __init__(self, names: Sequence[str], separators: str = "") -> None:
        self._dropped = str.maketrans("", "", separators)
        self._exact = {name: index for index, name in enumerate(names)}
        self._exact |= {name_cell(name): index for index, name in enumerate(names)}
        self._copies = Counter(map(self._key, names))
        self._loose = {self._key(name): index for index, name in enumerate(names)}

    def find(self, cell: str) -> int | None:
        for spelling in (cell, cell.strip()):
            if spelling in self._exact:
                return self._exact[spelling]
        for key in (self._key(cell), self._key(cell.removeprefix("'"))):
            if self._copies[key] > 1:
                raise InputError(f"{shown(cell)} fits more than one name; spell it as the experiment does")
            if key in self._loose:
                return self._loose[key]
        return None

    def _key(self, text: str) -> str:
        text = fold(text)
        if whole := re.fullmatch(r"(-?\d+)[.,]00?", text):  # pandas writes 3 as 3.0 in a column that has gaps
            text = whole[1]
        return text.translate(self._dropped) or text


def read_converted(cell: str) -> int:
    text = fold(cell)
    if text not in _YES + _NO:
        raise InputError(f"{shown(cell)} is not 1 or 0, true or false, yes or no")
    return int(text in _YES)


def read_metric(cell: str, single: bool, decimal_comma: bool) -> int:
    """How many of a row's impressions had a signal or guardrail. A `single` impression counts once at most."""
    if is_missing(cell):
        return UNKNOWN
    if fold(cell) in _YES + _NO and single:
        return read_converted(cell)
    count = read_count(cell, decimal_comma)
    return min(count, 1) if single else count


def read_arm(cell: str) -> int:
    if (arm := _ARMS.get(fold(cell))) is None:
        raise InputError(
            f"{shown(cell)} is not 'bandit', 'holdout', 'off', 'forced' or empty; rename the column to have it ignored"
        )
    return arm


def read_count(cell: str, decimal_comma: bool) -> int:
    """`decimal_comma` says that the file may come from a place where 1,000 is one."""
    text = fold(cell).removeprefix("'")
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text) and ("." in text or decimal_comma):
        raise InputError(f"{shown(cell)} could be thousands or a fraction; save the counts without separators")
    if grouped := re.fullmatch(r"([1-9]\d{0,2}(?:,\d\d)*([ ,.'])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?", text):
        text = re.sub(r"\D", "", grouped[1])
    if re.fullmatch(r"\+?\d{1,30}([.,]\d{0,30})?(e[+-]?\d{1,2})?", text):
        number = Decimal(text.replace(",", "."))
        if number > MAX_COUNT:
            raise InputError(f"{shown(cell)} is above the limit of {MAX_COUNT:,} a row")
        if number == int(number):
            return int(number)
    raise InputError(f"{shown(cell)} is not a whole number of 0 or more")
