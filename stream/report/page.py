"""The report as one HTML file, which runs no script and fetches nothing."""

import os
from importlib.resources import files
from pathlib import Path

import jinja2

from stream.analysis.result import Report
from stream.errors import InputError
from stream.report import plots, wording


def write_page(report: Report, path: str | os.PathLike[str]) -> None:
    page = render_page(report)
    try:
        Path(path).write_text(page, "utf-8")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def render_page(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(files("stream.report").joinpath("page.html").read_text("utf-8"))
    reach = max([0.01, *(max(-variant.effect.low, variant.effect.high) for variant in report.variants)])
    hottest = max([0.01, *(abs(effect) for pair in report.pairs for row in pair.effects for effect in row)])

    def heat(effect: float) -> str:
        return f"rgb({'0 158 115' if effect > 0 else '213 94 0'} / {0.7 * abs(effect) / hottest:.2f})"

    return template.render(
        report=report,
        words=wording,
        plots=plots,
        heat=heat,
        ruled_out={(each.slot, each.variant) for each in report.ruled_out},
        place=lambda effect: round(50 + 48 * effect / reach, 1),
    )
