"""Scales and their ticks. A place is in percent of the axis's length, so a plot fits any width."""

import math
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from stream.analysis.result import Estimate
from stream.experiment.durations import DAY_MS, HOUR_MS, MINUTE_MS

_TIME_STEPS_MS = (
    *(seconds * 1000 for seconds in (1, 5, 15, 30)),
    *(minutes * MINUTE_MS for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR_MS for hours in (1, 2, 3, 6, 12)),
    *(days * DAY_MS for days in (1, 2, 4, 7, 14, 28, 56, 91, 182, 365, 730)),
)
_MOST_TICKS = 4  # what fits on a phone
_LONGEST_LABEL = 12


class Tick(NamedTuple):
    place: float
    label: str


class Scale(NamedTuple):
    low: float
    high: float

    @classmethod
    def around(cls, bars: Iterable[Estimate]) -> "Scale":
        """Holds these intervals and zero, with a margin."""
        ends = [-0.01, 0.01, *(end for bar in bars for end in (bar.low, bar.high))]
        margin = 0.04 * (max(ends) - min(ends))
        return cls(min(ends) - margin, max(ends) + margin)

    def place(self, value: float) -> float:
        """A value beyond the scale is placed at its end."""
        return round(min(max(100 * (value - self.low) / (self.high - self.low), 0), 100), 2)


def value_axis(values: Iterable[float], label: Callable[[float], str]) -> tuple[Scale, list[Tick]]:
    """From zero, or below it, to round numbers."""
    ends = [0.0, *values]
    low, high = min(ends), max(ends) if any(ends) else 1.0
    step = _round_step((high - low) / _MOST_TICKS)
    first, last = math.floor(low / step), math.ceil(high / step)
    scale = Scale(first * step, last * step)
    return scale, [Tick(scale.place(n * step), label(n * step)) for n in range(first, last + 1)]


def label_ticks(labels: Sequence[str]) -> list[Tick]:
    """For periods of equal width that have names."""
    places = range(0, len(labels), math.ceil(len(labels) / _MOST_TICKS))
    return [Tick(Scale(0, len(labels)).place(place + 0.5), labels[place][:_LONGEST_LABEL]) for place in places]


def time_ticks(scale: Scale) -> list[Tick]:
    """For a scale in epoch milliseconds. The labels are in UTC."""
    least = (scale.high - scale.low) / _MOST_TICKS
    step = next((step for step in _TIME_STEPS_MS if step >= least), math.ceil(least))
    return [Tick(scale.place(time_ms), _time_label(time_ms, step)) for time_ms in _multiples(scale, step)]


def _time_label(time_ms: int, step_ms: int) -> str:
    moment = datetime.fromtimestamp(time_ms / 1000, UTC)
    if step_ms >= 91 * DAY_MS:
        return f"{moment:%b %Y}"
    if time_ms % DAY_MS == 0:
        return f"{moment.day} {moment:%b}"
    return f"{moment:%H:%M:%S}" if step_ms < MINUTE_MS else f"{moment:%H:%M}"


def _multiples(scale: Scale, step: int) -> range:
    return range(math.ceil(scale.low / step) * step, math.floor(scale.high) + 1, step)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
