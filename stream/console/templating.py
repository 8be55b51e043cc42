"""The console's templates, and the filters and functions that they call."""

import json
import shlex
import time
from functools import cache
from itertools import pairwise
from typing import Any
from urllib.parse import quote, urlencode

import jinja2

from stream.console import assets, editor
from stream.console.forms import in_percent, sentence
from stream.control.planning import MAX_REASON
from stream.experiment.spans import format_time
from stream.report import page
from stream.report.numbers import counted
from stream.report.summary import check_title

TABS = {"": "Overview", "contexts": "Contexts", "health": "Health", "history": "History", "setup": "Setup"}
_UNITS = (("day", 86_400), ("hour", 3_600), ("minute", 60), ("second", 1))
_SPARKLINE_POINTS = 14


@cache
def templates() -> jinja2.Environment:
    """The report's, with the console's own beside them."""
    report = page.templates()
    assert report.loader
    environment = report.overlay(loader=jinja2.ChoiceLoader([jinja2.PackageLoader("stream.console"), report.loader]))
    environment.auto_reload = False
    environment.filters = environment.filters | {
        "ago": _ago,
        "in_percent": in_percent,
        "instant": format_time,
        "json": json.dumps,
        "sentence": sentence,
        "sparkline": _sparkline,
    }
    environment.globals = environment.globals | {
        "MAX_REASON": MAX_REASON,
        "TABS": TABS,
        "address": address,
        "asset": assets.address,
        "check_title": check_title,
        "curl": _curl,
        "editor": editor,
    }
    return environment


def compile_templates() -> None:
    """So that the first visitor does not wait for that."""
    for name in templates().list_templates(["html"]):
        templates().get_template(name)


def address(name: str, part: str = "", **query: str | int) -> str:
    given = urlencode({key: value for key, value in query.items() if value})
    return f"/experiments/{quote(name)}" + f"/{part}" * bool(part) + f"?{given}" * bool(given)


def _ago(time_ms: int) -> str:
    seconds = time.time() - time_ms / 1000
    unit, size = next((each for each in _UNITS if seconds >= 2 * each[1]), _UNITS[-1])
    return "just now" if seconds < 10 else f"{counted(int(seconds // size), unit)} ago"


def _sparkline(counts: list[int]) -> str:
    """Points in a box of 100 by 100. The first and the last period are left out, as they are seldom whole."""
    whole = counts[1:-1]
    if len(whole) < 2:
        return ""
    points = min(len(whole), _SPARKLINE_POINTS)
    cuts = [len(whole) * at // points for at in range(points + 1)]
    means = [sum(whole[start:end]) / (end - start) for start, end in pairwise(cuts)]
    top = max(1, *means)
    return " ".join(f"{100 * at // (points - 1)},{100 - int(100 * mean / top)}" for at, mean in enumerate(means))


def _curl(url: str, body: dict[str, Any]) -> str:
    return f"curl {shlex.quote(url)} \\\n  -d {shlex.quote(json.dumps(body, ensure_ascii=False))}"
