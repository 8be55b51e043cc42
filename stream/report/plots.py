"""The page's plots, as image addresses that hold SVG. They contain none of the user's text: legends are HTML."""

import base64
import io
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, datestr2num
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator, PercentFormatter

from stream.analysis.result import Change, DelayCurve, Timeline
from stream.arrays import Floats
from stream.experiment.durations import format_duration

_COLOURS = ("#3b6fb6", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7f6bb3", "#b5b53c", "#9aa3ad")
_GREY = "#76818e"  # readable on a light page and on a dark one
_TICKS_MS = (10, 100, 1_000, 10_000, 60_000, 600_000, 3_600_000, 21_600_000, 86_400_000, 604_800_000, 2_592_000_000)


class Plot(NamedTuple):
    image: str
    legend: list[tuple[str, str]]  # name and colour


def rate_plot(timeline: Timeline, change: Change | None) -> Plot:
    axes, legend = _by_arm(timeline, timeline.rates, change)
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    return Plot(_image(axes), legend)


def value_plot(timeline: Timeline, change: Change | None) -> Plot:
    axes, legend = _by_arm(timeline, timeline.values, change)
    axes.axhline(0, color=_GREY, alpha=0.5, linewidth=1)
    axes.yaxis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value:z,.0f}" if 1e3 <= abs(value) < 1e5 else f"{value:z.3g}")
    )
    return Plot(_image(axes), legend)


def _by_arm(
    timeline: Timeline, series: dict[str, list[float | None]], change: Change | None
) -> tuple[Axes, list[tuple[str, str]]]:
    axes, x = _over_time(timeline)
    names = [name for name in series if name != "all"] if "holdout" in series else ["all"]
    legend = list(zip(names, _COLOURS, strict=False))
    for name, colour in legend:
        axes.plot(x, np.array(series[name], float), color=colour, marker=".", markersize=4)
    if change and timeline.dated:
        axes.axvline(datestr2num(change.since), color=_COLOURS[5], linestyle="--", linewidth=1)  # type: ignore[no-untyped-call]
        legend.append(("effects changed", _COLOURS[5]))
    return axes, legend


def share_plot(timeline: Timeline, slot: str) -> Plot:
    axes, x = _over_time(timeline)
    names = list(timeline.shares[slot])
    shares = np.nan_to_num(np.array(list(timeline.shares[slot].values()), float))
    if len(names) > len(_COLOURS):
        order = np.argsort(-shares.sum(axis=1))
        most, rest = order[: len(_COLOURS) - 1], order[len(_COLOURS) - 1 :]
        names = [*(names[index] for index in most), f"{len(rest)} others"]
        shares = np.vstack([shares[most], shares[rest].sum(axis=0)])
    axes.stackplot(x, shares, colors=_COLOURS, linewidth=0)
    axes.set(xlim=(x[0], x[-1]), ylim=(0, 1), yticks=[0, 0.5, 1])
    return Plot(_image(axes), list(zip(names, _COLOURS, strict=False)))


def delay_plot(delays: DelayCurve) -> Plot:
    axes = _axes()
    delay_ms, arrived = np.array(delays.curve).T
    low = min(delay_ms[np.argmax(arrived > 0.005)], delays.window_ms / 10) / 1.5
    axes.set(xscale="log", xlim=(low, delays.window_ms * 1.2), ylim=(0, 1.03))
    axes.plot(delay_ms, arrived, color=_COLOURS[0])
    axes.axvline(delays.window_ms, color=_COLOURS[5], linestyle="--", linewidth=1)
    axes.set_xticks([*(tick for tick in _TICKS_MS if low <= tick < delays.window_ms / 2.5), delays.window_ms])
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ms, _: format_duration(ms)))
    axes.xaxis.set_minor_locator(NullLocator())
    return Plot(_image(axes), [("share of counted conversions", _COLOURS[0]), ("window", _COLOURS[5])])


def _over_time(timeline: Timeline) -> tuple[Axes, Floats]:
    axes = _axes()
    if not timeline.dated:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        return axes, np.array([float(label.split()[-1]) for label in timeline.periods])
    locator = AutoDateLocator(minticks=2, maxticks=5)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(_date_formatter(locator))
    return axes, np.asarray(datestr2num(timeline.periods))  # type: ignore[no-untyped-call]


def _date_formatter(locator: AutoDateLocator) -> ConciseDateFormatter:
    formats = ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%S"]
    zeros = ["%Y", "%Y", "%d %b", "%d %b", "%H:%M", "%H:%M"]
    return ConciseDateFormatter(locator, formats=formats, zero_formats=zeros, show_offset=False)  # type: ignore[no-untyped-call]


def _axes() -> Axes:
    width, height = 3.4, 1.9  # inches
    axes = Figure((width, height)).add_axes((0.5 / width, 0.27 / height, 1 - 0.7 / width, 1 - 0.35 / height))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set(color=_GREY, alpha=0.5)
    axes.tick_params(labelsize=8.5, colors=_GREY, length=0, pad=5)
    axes.grid(axis="y", color=_GREY, alpha=0.2)
    axes.set_axisbelow(True)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=None))
    return axes


def _image(axes: Axes) -> str:
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "report"}):
        axes.get_figure(root=True).savefig(svg, format="svg", transparent=True, metadata={"Date": None})  # type: ignore[union-attr]
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
