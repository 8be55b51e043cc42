"""Turns what is in memory into pages and JSON. Nothing here waits for Kafka or for the analysis."""

import json
import secrets
import shlex
import time
from collections.abc import Callable
from functools import cache
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from stream.console import editor
from stream.console.access import Access
from stream.console.analyses import Analyses, Analysis
from stream.console.forms import Form, in_percent, sentence
from stream.console.mirror import Mirror, State
from stream.console.view import View
from stream.control.admin import Result
from stream.control.planning import MAX_REASON
from stream.errors import suggest
from stream.experiment.shipping import describe_context
from stream.experiment.spans import format_time
from stream.report import page, summary
from stream.report.axes import Scale
from stream.report.numbers import counted

TABS = {"": "Overview", "contexts": "Contexts", "health": "Health", "history": "History", "setup": "Setup"}
FILTERS: dict[str, Callable[[View], bool]] = {
    "": lambda view: True,
    "running": lambda view: view.state == "running",
    "decidable": lambda view: view.is_decidable,
    "attention": lambda view: view.needs_attention,
}
_RESULT_SECONDS = 15.0  # for which a page shows what came of a control
_UNITS = (("day", 86_400), ("hour", 3_600), ("minute", 60), ("second", 1))


class Pages:
    def __init__(self, mirror: Mirror, analyses: Analyses, access: Access) -> None:
        self.mirror, self.access, self._analyses = mirror, access, analyses
        self._results: dict[str, tuple[float, Result]] = {}  # by a random id, with the time

    def experiments(self, request: Request) -> Response:
        views, show, search = self._views(), request.query_params.get("show", ""), request.query_params.get("q", "")
        kinds = {name: list(filter(test, views)) for name, test in FILTERS.items()}
        shown = [view for view in kinds.get(show, views) if search.strip().casefold() in view.name.casefold()]
        lifts = {
            view.name: summary.against_control(view.report).shown for view in shown if view.report and _has_lift(view)
        }
        scale = Scale.around(lift.bar for lift in lifts.values() if lift.bar)
        return self.render(
            request, "experiments.html", kinds=kinds, shown=shown, show=show, search=search, lifts=lifts, scale=scale
        )

    def experiment(self, request: Request) -> Response:
        if (tab := request.path_params.get("tab", "")) not in TABS:
            raise HTTPException(404)
        older = request.query_params.get("older", "")
        skipped = int(older) if older.isdecimal() and len(older) < 10 else 0
        return self.render(request, f"{tab or 'overview'}.html", view=self.view(request), tab=tab, skipped=skipped)

    def experiments_json(self, request: Request) -> Response:
        return json_response({"kafka": self._kafka(), "experiments": [view.brief() for view in self._views()]})

    def experiment_json(self, request: Request) -> Response:
        return json_response({"kafka": self._kafka(), **self.view(request).whole()})

    def view(self, request: Request) -> View:
        """Of the experiment that the address names. Raises HTTPException."""
        name, state = request.path_params["name"], self.mirror.state
        if state.heard_ms is None:
            raise HTTPException(503, "The console has not read the experiments from Kafka yet.")
        if name not in state.standings:
            hint = f"; {suggest(name, state.standings)}" if state.standings else ""
            raise HTTPException(404, sentence(f"no experiment is called {name[:100]!r}{hint}"))
        self._analyses.watch(name)
        return self._view(name, state)

    def render(self, request: Request, template: str, status: int = 200, **context: Any) -> Response:
        user = request.scope.get("user")
        at, result = self._results.get(request.query_params.get("result", ""), (0.0, None))
        common = {
            "access": self.access,
            "user": user,
            "mirror": None if user is None else self.mirror,
            "state": self.mirror.state,
            "result": result if user is not None and time.monotonic() < at + _RESULT_SECONDS else None,
            "form": Form(),
            "problem": None,
        }
        return HTMLResponse(_templates().get_template(template).render(common | context), status)

    def after(self, result: Result, tab: str = "") -> Response:
        """Leads to a page that shows the result. Only its id is in the address, so no link can make up a result."""
        self.mirror.refresh()
        id, now = secrets.token_urlsafe(6), time.monotonic()
        recent = {id: each for id, each in self._results.items() if now < each[0] + _RESULT_SECONDS}
        self._results = recent | {id: (now, result)}
        exists = result.name in self.mirror.state.standings
        return RedirectResponse(
            address(result.name, tab if tab in TABS else "", result=id) if exists else f"/?result={id}", 303
        )

    def _views(self) -> list[View]:
        self._analyses.watch(None)
        state = self.mirror.state
        return [self._view(name, state) for name in sorted(state.standings, key=str.casefold)]

    def _view(self, name: str, state: State) -> View:
        snapshot, pace = state.snapshots.get(name), None if self.mirror.trouble else self.mirror.paces.get(name)
        analysis = self._analyses.of(snapshot) if snapshot else Analysis()
        return View(state.standings[name], snapshot, analysis, pace.per_minute if pace else None)

    def _kafka(self) -> dict[str, Any]:
        heard_ms, trouble = self.mirror.state.heard_ms, self.mirror.trouble
        last_answer = heard_ms and format_time(heard_ms)
        return {"connected": bool(heard_ms and not trouble), "trouble": trouble, "last_answer": last_answer}


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def address(name: str, part: str = "", **query: str | int) -> str:
    given = urlencode({key: value for key, value in query.items() if value})
    return f"/experiments/{quote(name)}" + f"/{part}" * bool(part) + f"?{given}" * bool(given)


def _has_lift(view: View) -> bool:
    return bool(view.summary and view.summary.figures)


def _ago(time_ms: int) -> str:
    seconds = time.time() - time_ms / 1000
    unit, size = next((each for each in _UNITS if seconds >= 2 * each[1]), _UNITS[-1])
    return "just now" if seconds < 10 else f"{counted(int(seconds // size), unit)} ago"


def _sparkline(counts: list[int]) -> str:
    """A path in a box of 100 by 100. The last period is left out, as it is seldom over."""
    across, up = Scale(0, max(1, len(counts) - 2)), Scale(0, max(1, *counts))
    return "M" + " ".join(f"{across.place(at):.0f},{100 - up.place(n):.0f}" for at, n in enumerate(counts[:-1]))


def _curl(route: str, body: dict[str, Any]) -> str:
    return f"curl http://127.0.0.1:8080/v1/{route} \\\n  -d {shlex.quote(json.dumps(body, ensure_ascii=False))}"


@cache
def _templates() -> jinja2.Environment:
    """The report's, with the console's own beside them."""
    report = page.templates()
    assert report.loader
    environment = report.overlay(loader=jinja2.ChoiceLoader([jinja2.PackageLoader("stream.console"), report.loader]))
    environment.auto_reload = False
    environment.filters = environment.filters | {"ago": _ago, "sentence": sentence, "in_percent": in_percent}
    environment.filters |= {"sparkline": _sparkline, "json": json.dumps, "instant": format_time}
    own = {"address": address, "curl": _curl, "editor": editor, "check_title": summary.check_title}
    own |= {"describe_context": describe_context}
    environment.globals = environment.globals | own | {"TABS": TABS, "MAX_REASON": MAX_REASON}
    return environment


def compile_templates() -> None:
    """So that the first visitor does not wait for that."""
    for name in _templates().list_templates(["html"]):
        _templates().get_template(name)
