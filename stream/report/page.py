"""The report as one HTML file, which runs no script and fetches nothing."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jinja2

from stream.analysis.result import Estimate, Report
from stream.errors import InputError
from stream.report import numbers, plots, sections
from stream.report.summary import summarise


class Scale(NamedTuple):
    """Places intervals on a line that includes zero."""

    low: float
    high: float

    @classmethod
    def of(cls, bars: Iterable[Estimate]) -> "Scale":
        ends = [-0.01, 0.01, *(end for bar in bars for end in (bar.low, bar.high))]
        return cls(min(ends), max(ends))

    def place(self, value: float) -> float:
        """In percent of the line's length."""
        return round(3 + 94 * (value - self.low) / (self.high - self.low), 1)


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
    return environment


def _bars(section: sections.Section) -> dict[int, Scale]:
    """A scale for each column that has intervals to draw."""
    columns = zip(*(row.cells for row in section.rows), strict=True)
    bars = [[cell.bar for cell in cells if isinstance(cell, numbers.Shown) and cell.bar] for cells in columns]
    return {column: Scale.of(own) for column, own in enumerate(bars) if own}


def _hottest_pair(report: Report) -> float:
    return max([0.01, *(abs(effect) for pair in report.pairs for row in pair.effects for effect in row)])


def _heat(level: float) -> str:
    """The colour of a level from -1 to 1."""
    return f"rgb({'0 158 115' if level > 0 else '213 94 0'} / {0.55 * abs(level):.2f})"
