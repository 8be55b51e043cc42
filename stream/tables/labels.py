"""The order of periods that have a label and no date."""

import re
from collections.abc import Collection
from itertools import pairwise

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:length]: month for month, name in enumerate(_MONTHS) for length in (3, 4, None)}
_MONTH_AND_YEAR = re.compile(r"(?:(\d{4})\W*)?([a-z]+)\W*(\d{4})?")
_YEAR = re.compile(r"(?:19|2[01])\d\d")
_LONGEST_STEP = 3  # as from Friday to Monday


def in_natural_order(labels: Collection[str]) -> list[str]:
    """Alphabetical, but with "week 9" before "week 10"."""
    return sorted(labels, key=lambda label: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), label), label))


def in_time_order(labels: Collection[str]) -> list[str] | None:
    """None unless the labels, in lower case, leave no doubt about it."""
    return _by_month(labels) or _by_number(in_natural_order(labels))


def _by_number(labels: list[str]) -> list[str] | None:
    """For labels that differ only in a number, or in a year and then a number."""
    if len({tuple(re.split(r"\d+", label)) for label in labels}) != 1:
        return None
    places = zip(*(re.findall(r"\d+", label) for label in labels), strict=True)
    varying = [numbers for numbers in places if len(set(numbers)) > 1]
    if len(varying) == 2 and all(map(_YEAR.fullmatch, varying[0])):
        return labels
    if len(varying) != 1 or max(map(len, varying[0])) > 20:
        return None
    # A long step may be where the count started again, as in weeks 1, 2, 51 and 52.
    steps = {int(later) - int(earlier) for earlier, later in pairwise(varying[0])}
    return labels if min(steps) > 0 and (max(steps) <= _LONGEST_STEP or (len(steps) == 1 and len(labels) > 2)) else None


def _by_month(labels: Collection[str]) -> list[str] | None:
    """For months with their years; or without, if they follow each other and so show which is the first."""
    by_count, with_year = {}, set()
    for label in labels:
        if not (found := _MONTH_AND_YEAR.fullmatch(label)) or found[2] not in _MONTH_NUMBERS:
            return None
        year = int(found[1] or found[3] or 0)
        by_count[12 * year + _MONTH_NUMBERS[found[2]]] = label
        with_year.add(year > 0)
    if len(by_count) < len(labels) or len(with_year) != 1:
        return None
    if True in with_year:
        return [by_count[count] for count in sorted(by_count)]
    firsts = [month for month in by_count if (month - 1) % 12 not in by_count]
    return [by_count[(firsts[0] + step) % 12] for step in range(len(labels))] if len(firsts) == 1 else None
