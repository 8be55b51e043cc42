"""The report as one HTML file, which runs no script and fetches nothing."""

import os
import re
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from stream.analysis.result import Report
from stream.errors import InputError
from stream.experiment.spans import format_second, parse_time, spoken_time
from stream.report import numbers, plots, sections
from stream.report.axes import Scale
from stream.report.summary import summarise

_COMMAND = re.compile(r"`(mvt-stream [^`]*)`")
_TIME = re.compile(r"(?<![=\w])\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z")
_HEAT_LEVELS = 4  # either side of zero, in style.css


def write_page(report: Report, path: str | os.PathLike[str]) -> None:
    page = render_page(report)
    try:
        Path(path).write_text(page, "utf-8")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def render_page(report: Report) -> str:
    return templates().get_template("page.html").render(report=report, summary=summarise(report))


@cache
def templates() -> jinja2.Environment:
    """`views.html` has the parts of the page as macros, for other pages to use too."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stream.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(numbers=numbers, plots=plots, sections=sections)
    environment.globals.update(bars=_bars, heat=_heat, hottest_pair=_hottest_pair)
    environment.filters.update(when=_when, prose=_prose)
    return environment


def _when(time_ms: int) -> str:
    """With its seconds, unless they are zero: a span may be shorter than a minute."""
    spoken, seconds = spoken_time(format_second(time_ms)), time_ms // 1000 % 60
    return spoken.replace(" UTC", f":{seconds:02} UTC") if seconds else spoken


def _spoken(time: re.Match[str]) -> str:
    try:
        return _when(parse_time(time[0], "time"))
    except InputError:  # a name that only looks like a time
        return time[0]


def _prose(text: str) -> Markup:
    """A sentence that was written for a terminal, with its commands set as code and its times as people read them."""
    parts = _COMMAND.split(text)
    return Markup().join(
        Markup("<code>{}</code>").format(part) if at % 2 else _TIME.sub(_spoken, part) for at, part in enumerate(parts)
    )


def _bars(section: sections.Section) -> dict[int, Scale]:
    """A scale for each column that has intervals to draw."""
    columns = zip(*(row.cells for row in section.rows), strict=True)
    bars = [[cell.bar for cell in cells if isinstance(cell, numbers.Shown) and cell.bar] for cells in columns]
    return {column: Scale.around(own) for column, own in enumerate(bars) if own}


def _hottest_pair(report: Report) -> float:
    return max([0.01, *(abs(effect) for pair in report.pairs for row in pair.effects for effect in row)])


def _heat(level: float) -> str:
    """The style classes for a level from -1 to 1."""
    return f"{'good' if level > 0 else 'bad'} level-{round(_HEAT_LEVELS * abs(level))}"
