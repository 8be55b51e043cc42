"""The values of "number" and "text" context keys, as trials store them: 32 bits each, called a reading.

A number's reading is its single-precision form, rearranged so that readings sort as their numbers do. A text's is a
hash, so that no trial holds a text in the clear. 0 stands for no usable value. Readings are stored, so none of this
may ever change.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from xxhash import xxh32_intdigest

from stream.arrays import Array, Flags, Floats, Readings, Singles

_SIGN = np.uint32(1 << 31)
_LARGEST = float(np.finfo(np.float32).max)
_PLAIN = str.maketrans("‘’“”–—", "''\"\"--")
_HASH = re.compile(r"#[0-9a-f]{8}")


def context_text(value: object) -> str | None:
    """A value as the experiment file spells it: JSON's true is "true", and 3 is "3"."""
    if isinstance(value, str):
        return value
    return str(value).lower() if isinstance(value, int | float | np.number | np.bool_) else None


def as_number(value: Any) -> float:
    """NaN unless it is a finite number, or text that spells one."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return number if math.isfinite(number) else math.nan


def number_readings(values: Sequence[object] | Array) -> Readings:
    """Of what `as_number` makes of each."""
    try:
        numbers: Floats = np.fromiter(values, np.float64, len(values))
    except (TypeError, ValueError, OverflowError):
        numbers = np.fromiter(map(as_number, values), np.float64, len(values))
    bits = (numbers.clip(-_LARGEST, _LARGEST).astype(np.float32) + np.float32(0)).view(np.uint32)  # -0 becomes 0
    return np.where(bits >= _SIGN, ~bits, bits | _SIGN) * np.isfinite(numbers)


def numbers_of(readings: Sequence[int] | Array) -> Singles:
    """NaN for 0."""
    readings = np.asarray(readings, np.uint32)
    return np.where(readings >= _SIGN, readings ^ _SIGN, ~readings).view(np.float32)


def number_text(reading: int) -> str:
    """The shortest spelling that gives this reading."""
    return repr(float(str(numbers_of([reading])[0]))).removesuffix(".0")


def as_text(value: object) -> str:
    """Empty unless it is text or a plain value. JavaScript has one number for 3 and 3.0, so both are "3"."""
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    return (context_text(value) or "").strip()


def plain_text(text: str) -> str:
    """With accents composed, and with plain quotes, dashes and spaces, whatever typed or saved it."""
    return unicodedata.normalize("NFKC", text).translate(_PLAIN)


def text_reading(value: object) -> int:
    """Letter case, outer spaces and typography do not count. What `hash_text` wrote gives its reading back."""
    text = value if type(value) is str else as_text(value)
    text = (text if text.isascii() else plain_text(text)).strip().casefold()
    if not text:
        return 0
    if text[0] == "#" and is_hash(text):
        return int(text[1:], 16)
    return xxh32_intdigest(text.encode("utf-8", "surrogatepass")) or 1


def hash_text(reading: int) -> str:
    """Stands for a text whose spelling is not kept."""
    return f"#{reading:08x}"


def within_bounds(readings: Array, bounds: Sequence[int]) -> Flags:
    """`bounds` give a set of readings: in order, those at which it starts, stops, starts again, and so on."""
    inside: Flags = np.searchsorted(bounds, readings, "right") % 2 == 1
    return inside


def is_hash(text: str) -> bool:
    return _HASH.fullmatch(text) is not None
