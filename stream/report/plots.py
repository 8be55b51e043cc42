"""Where the lines, areas and labels of each plot go. `views.html` draws them as SVG, in the page's own colours."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from itertools import groupby, pairwise
from typing import Literal, NamedTuple, TypeAlias

from stream.analysis.result import DelayCurve, Report, Timeline
from stream.analysis.verdict import percent
from stream.experiment.durations import DAY_MS, HOUR_MS, MINUTE_MS, format_duration
from stream.experiment.spans import spoken_time
from stream.report.axes import Scale, Tick, label_ticks, time_ticks, value_axis
from stream.report.numbers import amount, counted

Values: TypeAlias = Sequence[float | None]  # one for each period; None where there was no traffic
MarkKind: TypeAlias = Literal["edit", "step", "change", "ignored", "open"]

COLOURS = 9  # in style.css; the last is grey
_NEAREST_PINS = 5.0  # in percent of the width; marks that are nearer share a pin
_DELAY_TICKS_MS = (10, 100, 1_000, 10_000, MINUTE_MS, 10 * MINUTE_MS, HOUR_MS, 6 * HOUR_MS, DAY_MS, 7 * DAY_MS)


class Mark(NamedTuple):
    """Something that happened at a time, or over a span of time."""

    kind: MarkKind
    text: str
    start_ms: int
    end_ms: int | None = None
    by: str = ""  # a person for an edit, and "learner" for a step


class MarkLabel(NamedTuple):
    place: float
    number: int
    marks: list[Mark]

    @property
    def kind(self) -> MarkKind:
        """What nobody asked for stands out."""
        return next((mark.kind for mark in self.marks if mark.kind in ("step", "change")), "edit")


class Band(NamedTuple):
    start: float
    end: float
    text: str
    kind: str = ""

    @property
    def width(self) -> float:
        """Never too narrow to see."""
        return round(max(self.end - self.start, 0.3), 2)


class Series(NamedTuple):
    name: str
    colour: int
    path: str  # in a box of 100 by 100, from the top left
    latest: str = ""


class Plot(NamedTuple):
    title: str
    kind: Literal["areas", "lines"]
    series: list[Series]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    tips: Sequence[Band] = ()  # each period's figures, for the pointer
    bands: Sequence[Band] = ()
    pins: Sequence[MarkLabel] = ()


class TimePlots:
    """The plots of one timeline, which share their time axis and their marks.

    The axis goes on to `until_ms`, as long as the periods fill half of it. Marks beyond it are left out.
    """

    def __init__(self, timeline: Timeline, marks: Sequence[Mark] = (), until_ms: int = 0) -> None:
        self.timeline = timeline
        starts = [_time_ms(label) if timeline.dated else place for place, label in enumerate(timeline.periods)]
        step = statistics.median_high(later - start for start, later in pairwise(starts))
        ends = [min(start + step, later) for start, later in pairwise([*starts, math.inf])]
        scale = Scale(starts[0], min(max(ends[-1], until_ms), 2 * ends[-1] - starts[0]))
        self._periods = [(scale.place(start), scale.place(end)) for start, end in zip(starts, ends, strict=True)]
        self._middles = [f"{(start + end) / 2:.4g}" for start, end in self._periods]
        self._headings = [
            f"{spoken_time(label)}, {counted(count, 'impression')}" if count else ""
            for label, count in zip(timeline.periods, timeline.impressions, strict=True)
        ]
        self._ticks = time_ticks(scale) if timeline.dated else label_ticks(timeline.periods)
        shown = [
            m for m in marks if timeline.dated and m.start_ms <= scale.high and (m.end_ms or m.start_ms) > scale.low
        ]
        self.bands = [Band(scale.place(m.start_ms), scale.place(m.end_ms), m.text, m.kind) for m in shown if m.end_ms]
        self.pins = _pins(scale, [mark for mark in shown if mark.kind != "open"])

    @classmethod
    def of(cls, report: Report) -> "TimePlots | None":
        return cls(report.timeline, change_marks(report)) if report.timeline else None

    def shares(self, slot: str) -> Plot:
        shares = _commonest(self.timeline.shares[slot])
        below, series = [0.0] * len(self._periods), []
        for colour, (name, values) in enumerate(shares.items()):
            above = [base + (value or 0) for base, value in zip(below, values, strict=True)]
            outlines = (
                self._points(run, above, Scale(0, 1)) + self._points(run, below, Scale(0, 1))[::-1]
                for run in self._runs(values)
            )
            path = "".join(f"M{' '.join(outline)}Z" for outline in outlines)
            series.append(Series(name, colour, path, _latest(values, _whole_percent)))
            below = above
        y_ticks = [Tick(place, f"{place}%") for place in (0, 50, 100)]
        return self._plot(slot, "areas", series, y_ticks, shares, _whole_percent)

    def outcomes(self) -> list[Plot]:
        """Value for each trial, if the goal has one, and the conversion rate."""
        timeline = self.timeline
        rate = self._lines("Conversion rate", _by_arm(timeline.rates), percent, lambda rate: f"{100 * rate:g}%")
        if not timeline.values:
            return [rate]
        return [self._lines("Value per trial", _by_arm(timeline.values), amount, _short), rate]

    def impressions(self) -> Plot:
        counts = [count or None for count in self.timeline.impressions]
        if self.timeline.dated and len(counts) > 2:
            counts[-1] = None  # it is seldom over, and would look like a fall in traffic
        return self._lines("Impressions in each period", {"impressions": counts}, "{:,.0f}".format, _short)

    def _lines(
        self, title: str, lines: Mapping[str, Values], spell: Callable[[float], str], label: Callable[[float], str]
    ) -> Plot:
        scale, y_ticks = value_axis((value for values in lines.values() for value in values if value), label)
        series = [
            Series(name, colour, "".join(f"M{' '.join(self._points(r, values, scale))}" for r in self._runs(values)))
            for colour, (name, values) in enumerate(lines.items())
        ]
        return self._plot(title, "lines", series, y_ticks, lines, spell)

    def _plot(
        self,
        title: str,
        kind: Literal["areas", "lines"],
        series: list[Series],
        y_ticks: list[Tick],
        figures: Mapping[str, Values],
        spell: Callable[[float], str],
    ) -> Plot:
        tips = []
        for place, heading in enumerate(self._headings):
            if heading:
                own = (f"{name}: {spell(v)}" for name, values in figures.items() if (v := values[place]) is not None)
                tips.append(Band(*self._periods[place], "\n".join([heading, *own])))
        return Plot(title, kind, series, self._ticks, y_ticks, tips, self.bands, self.pins)

    def _runs(self, values: Values) -> list[list[int]]:
        """Stretches of periods that have values and no gap between them."""
        runs: list[list[int]] = []
        for place in (place for place, value in enumerate(values) if value is not None):
            if not runs or self._periods[runs[-1][-1]][1] < self._periods[place][0]:
                runs.append([])
            runs[-1].append(place)
        return runs

    def _points(self, run: list[int], values: Values, scale: Scale) -> list[str]:
        """One at the middle of each period, and one at each end of the run."""
        start, end, unit = self._periods[run[0]][0], self._periods[run[-1]][1], 100 / (scale.high - scale.low)
        xs = [f"{start:.4g}", *(self._middles[place] for place in run), f"{end:.4g}"]
        ys = [unit * (scale.high - (values[place] or 0)) for place in (run[0], *run, run[-1])]
        return [f"{x},{y:z.1f}" for x, y in zip(xs, ys, strict=True)]


def change_marks(report: Report) -> list[Mark]:
    if report.change and report.timeline and report.timeline.dated:
        return [Mark("change", "variants' effects changed", _time_ms(report.change.since))]
    return []


def delay_plot(delays: DelayCurve) -> Plot:
    """On a logarithmic axis, which ends at the window."""
    first_ms = next((delay_ms for delay_ms, arrived in delays.curve if arrived > 0.005), delays.window_ms)
    scale = Scale(math.log(max(min(first_ms, delays.window_ms / 10), 0.1) / 1.5), math.log(delays.window_ms))
    ticks = [Tick(scale.place(math.log(ms)), format_duration(ms)) for ms in (*_DELAY_TICKS_MS, delays.window_ms)]
    ticks = [tick for tick in ticks[:-1] if 0 < tick.place < 85][::-1][:: 1 + (len(ticks) > 6)] + ticks[-1:]
    points = [(scale.place(math.log(max(ms, 0.1))), 100 - 100 * arrived) for ms, arrived in delays.curve]
    path = "M0,100 " + " ".join(f"{x:.4g},{y:.3g}" for x, y in [*points, (100, 0)])
    series = [Series("share of the conversions within the window", 0, path)]
    return Plot("Delay until conversion", "lines", series, ticks, [Tick(place, f"{place}%") for place in (0, 50, 100)])


def _time_ms(period: str) -> int:
    return round(datetime.fromisoformat(period).timestamp() * 1000)


def _pins(scale: Scale, marks: list[Mark]) -> list[MarkLabel]:
    pins: list[MarkLabel] = []
    for place, own in groupby(sorted(marks, key=lambda mark: mark.start_ms), lambda mark: scale.place(mark.start_ms)):
        if not pins or place > pins[-1].place + _NEAREST_PINS:
            pins.append(MarkLabel(place, len(pins) + 1, []))
        pins[-1].marks.extend(own)
    return pins


def _commonest(shares: Mapping[str, Values]) -> dict[str, Values]:
    """As many as there are colours, in their own order. The last stands for the rest."""
    if len(shares) <= COLOURS:
        return dict(shares)
    most = set(sorted(shares, key=lambda name: -sum(filter(None, shares[name])))[: COLOURS - 1])
    rest = [values for name, values in shares.items() if name not in most]
    summed = [None if period[0] is None else sum(filter(None, period)) for period in zip(*rest, strict=True)]
    return {name: values for name, values in shares.items() if name in most} | {f"{len(rest)} others": summed}


def _by_arm(series: Mapping[str, Values]) -> dict[str, Values]:
    return {name: values for name, values in series.items() if (name != "all") == ("holdout" in series)}


def _latest(values: Values, spell: Callable[[float], str]) -> str:
    return next((spell(value) for value in reversed(values) if value is not None), "")


def _whole_percent(share: float) -> str:
    return f"{share:.0%}"


def _short(value: float) -> str:
    for size, suffix in ((1e12, ""), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.3g}{suffix}" if suffix else f"{value:.2g}"
    return f"{value:z.3g}"
