"""Amounts of money as people save them: "$1,234.50", "1.234,50 €", "(20.00)"."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from itertools import islice

from stream.errors import InputError
from stream.tables.fields import is_missing, shown

MAX_AMOUNT = 1e18

_PLAIN = re.compile(r"-?[0-9]{1,15}(\.[0-9]{1,2})?")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_SIGNS = "".join(sign for sign in map(chr, range(0x2100)) if unicodedata.category(sign) == "Sc")
# CR and DR are left out: accountants write them for the sign.
_CURRENCY = re.compile(rf"[A-Z]{{0,3}}[{_SIGNS}]|[A-Z]{{3}}|(?i:eur|usd|gbp|chf|kr|zł|kč|ft|fr|rs|rp|lei)\.?|[円元원]")
_SIGNED = re.compile(r"\((?P<loss>[^-+]+)\)|-(?P<before>[^-+].*)|(?P<after>[^-+]+)-|\+?(?P<gain>[^-+].*)")
_NUMBERS = {
    mark: re.compile(
        rf"(?=.?\d)(?P<whole>\d*|[1-9]\d{{0,2}}(?:{other}\d\d)*(?P<gap>[ '{other}])\d{{3}}(?:(?P=gap)\d{{3}})*)"
        rf"(?:[{mark}](?P<part>\d*))?(?P<power>[eE][-+]?\d{{1,3}})?"
    )
    for mark, other in ((".", ","), (",", r"\."))
}


class Amounts:
    """Reads one column's cells. `mark` looks for the column's decimal mark, and is called only if a cell needs it."""

    def __init__(self, mark: Callable[[], str | None], noun: str = "amount", limit: float = MAX_AMOUNT) -> None:
        self._mark, self._noun, self._limit, self._currency = mark, noun, limit, ""

    def read(self, cell: str) -> float:
        """NaN if the cell is empty. Raises InputError unless it can be read in exactly one way."""
        if _PLAIN.fullmatch(cell):
            return float(cell) + 0.0
        if is_missing(cell):
            return math.nan
        currency, readings = _readings(cell)
        if not readings:
            raise InputError(f"{shown(cell)} is not a finite {self._noun}; write it as 1234.50, or -1234.50")
        self._currency = self._currency or currency
        if currency not in ("", self._currency):
            raise InputError(f"{shown(cell)} is not in {self._currency}, as earlier rows are; use one currency")
        amounts = set(readings.values())
        if len(amounts) > 1:
            if (mark := self._mark()) is None:
                raise InputError(
                    f"{shown(cell)} could be thousands or a fraction; save the {self._noun}s with two decimals, or four"
                )
            amounts = {readings[mark]}
        if abs(amount := amounts.pop()) > self._limit:
            raise InputError(f"{shown(cell)} is beyond the limit of {self._limit:.0e}")
        return amount + 0.0


def decimal_mark(cells: Iterable[str], enough: int | None = None) -> str | None:
    """The mark that these cells show, as "12.50" or "1,200,000" shows a point. None if they show neither, or both.

    It stops once `enough` cells have shown one.
    """
    found = (_readings(cell)[1] for cell in cells if "." in cell or "," in cell)
    marks = set(islice((next(iter(readings)) for readings in found if len(readings) == 1), enough))
    return marks.pop() if len(marks) == 1 else None


def amount_text(amount: float) -> str:
    """The shortest text that gives the same number back, and that nobody takes for thousands."""
    text = repr(amount + 0.0).removesuffix(".0")
    return f"{text}0" if _AMBIGUOUS.fullmatch(text.removeprefix("-")) else text


def _readings(cell: str) -> tuple[str, dict[str, float]]:
    """The cell's currency, and its amount under each decimal mark that makes it a number."""
    text = unicodedata.normalize("NFKC", cell).translate(str.maketrans("−–’", "--'")).strip().removeprefix("'")
    currency = ""
    if found := _CURRENCY.search(text):
        before, after = text[: found.start()], text[found.end() :]
        if not (re.search(r"\d", before) and re.search(r"\d", after)):
            currency, text = found[0].upper().removesuffix("."), before.strip() + after.strip()
    if currency and text == "-":  # a spreadsheet's accounting format writes zero so
        text = "0"
    text = re.sub(r"(?<=\d)([.,])--?$", r"\g<1>00", text)  # "5,-" is a whole price, not a negative one
    readings = {}
    if signed := _SIGNED.fullmatch(text):
        sign = 1 if signed["gain"] else -1
        for mark, pattern in _NUMBERS.items():
            if number := pattern.fullmatch(signed[signed.lastindex or 0].strip()):
                whole = re.sub(r"\D", "", number["whole"])
                readings[mark] = sign * float(f"{whole}.{number['part'] or 0}{number['power'] or ''}")
    return currency, readings
