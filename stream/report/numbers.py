"""How figures and names are written."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from stream.analysis.result import Estimate
from stream.analysis.verdict import is_too_wide, percent
from stream.experiment.shipping import RuleContext, describe_context

TOO_FEW = "too little data to tell"
_WIDEST_AMOUNT = 10.0  # as a multiple of the estimate


class Shown(NamedTuple):
    """An estimate in words."""

    text: str
    detail: str = ""
    tone: str = ""  # "good" or "bad", if the whole interval is on one side of zero
    bar: Estimate | None = None  # the interval, if it is narrow enough to draw


def lift(found: Estimate) -> Shown:
    """A relative change."""
    tone = "good" if found.low > 0 else "bad" if found.high < 0 else ""
    if not is_too_wide(found):
        return Shown(change(found.value), f"{change(found.low)} to {change(found.high)}", tone, found)
    if tone:
        bound = f"over {change(found.low)}" if found.low > 0 else f"under {change(found.high)}"
        return Shown(bound, f"{TOO_FEW} how much", tone)
    return Shown("–", TOO_FEW)


def rate(found: Estimate) -> Shown:
    return Shown(percent(found.value), f"{percent(found.low)} to {percent(found.high)}")


def value(found: Estimate) -> Shown:
    if found.low > 0 and found.high > _WIDEST_AMOUNT * found.value:
        return Shown("–", TOO_FEW)
    return Shown(amount(found.value), f"{amount(found.low)} to {amount(found.high)}")


def gain(found: Estimate, *, whole: bool = False) -> Shown:
    """A difference in value, or in `whole` conversions."""
    middle, low, high = (f"{x:+z,.0f}" if whole else amount(x, "+") for x in (found.value, found.low, found.high))
    return Shown(middle, f"{low} to {high}")


def amount(value: float, sign: str = "") -> str:
    """With at least three significant digits, in any scale."""
    if value and not 1e-6 <= abs(value) < 1e15:
        return f"{value:{sign}.3g}"
    decimals = 0 if abs(value) >= 1_000 else max(2, 2 - math.floor(math.log10(abs(value) or 1)))
    return f"{value:{sign}z,.{decimals}f}"


def change(lift: float) -> str:
    return f"{lift:+z,.{int(abs(lift) < 1)}%}"


def chance(share: float) -> str:
    return ">99%" if share > 0.99 else "<1%" if share < 0.01 else f"{share:.0%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def about(count: float) -> int:
    """Rounded to two significant digits."""
    return int(float(f"{math.ceil(count):.2g}"))


def layout_text(layout: Mapping[str, str]) -> str:
    return ", ".join(f"{slot} = {variant}" for slot, variant in layout.items())


def context_words(context: RuleContext) -> str:
    return describe_context(context, layout_text)
