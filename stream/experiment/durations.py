"""Durations as people write them."""

import re

from stream.errors import InputError

MINUTE_MS, HOUR_MS, DAY_MS = 60_000, 3_600_000, 86_400_000

_UNITS_MS = {"d": DAY_MS, "h": HOUR_MS, "m": MINUTE_MS, "s": 1_000, "ms": 1}
_SPELLINGS = {
    spelling: _UNITS_MS[unit]
    for unit, others in {
        "d": "day days",
        "h": "hr hrs hour hours",
        "m": "min mins minute minutes",
        "s": "sec secs second seconds",
        "ms": "",
    }.items()
    for spelling in [unit, *others.split()]
}
_DURATION_PART = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)\s*([a-z]+)\s*")


def parse_duration(text: str, place: str = "duration") -> int:
    """Milliseconds in a text such as "90s", "1.5h" or "1h 30m"."""
    lowered = text.strip().lower()
    parts = _DURATION_PART.findall(lowered)
    if not parts or _DURATION_PART.sub("", lowered) or any(unit not in _SPELLINGS for _, unit in parts):
        raise InputError(f'{place}: {text!r} is not a duration; write a number and ms, s, m, h or d, such as "30m"')
    return round(sum(float(number) * _SPELLINGS[unit] for number, unit in parts))


def format_duration(ms: float) -> str:
    """The nearest short text, such as "1.5h"."""
    unit = next((unit for unit, size in _UNITS_MS.items() if ms >= size), "ms")
    rounded = float(f"{ms / _UNITS_MS[unit]:.3g}")  # formatted again, or 999.7 ms would read "1e+03ms"
    return f"{rounded:g}{unit}"
