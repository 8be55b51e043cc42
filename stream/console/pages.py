"""Turns what is in memory into pages and JSON. Nothing here waits for Kafka or for the analysis."""

import secrets
import time
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from stream.console import api
from stream.console.access import Access
from stream.console.analyses import Analyses, Analysis
from stream.console.forms import Form, sentence
from stream.console.mirror import Mirror, Mirrored
from stream.console.templating import TABS, address, templates
from stream.console.view import View
from stream.control.admin import Result
from stream.errors import suggest
from stream.experiment.spans import format_time
from stream.report.axes import Scale

FILTERS: dict[str, Callable[[View], bool]] = {
    "": lambda view: True,
    "running": lambda view: view.state == "running",
    "decidable": lambda view: view.is_decidable,
    "attention": lambda view: view.needs_attention,
}
_LISTED = 50  # experiments on a page, since a browser takes long over many rows
_RESULT_SECONDS = 15.0  # for which a page shows what came of a control


class Pages:
    def __init__(self, mirror: Mirror, analyses: Analyses, access: Access, worker_url: str) -> None:
        self.mirror, self.access, self._analyses = mirror, access, analyses
        self._worker_url = worker_url.rstrip("/")
        self._results: dict[str, tuple[float, Result]] = {}  # by a random id, with the time

    def experiments(self, request: Request) -> Response:
        views, show, search = self._views(), request.query_params.get("show", ""), request.query_params.get("q", "")
        kinds = {name: list(filter(test, views)) for name, test in FILTERS.items()}
        found = [view for view in kinds.get(show, views) if search.strip().casefold() in view.name.casefold()]
        last_page = max(0, len(found) - 1) // _LISTED
        page = min(_number(request, "page"), last_page)
        shown = found[page * _LISTED : (page + 1) * _LISTED]
        lifts = {view.name: lift for view in shown if (lift := view.lift)}
        scale = Scale.around(lift.bar for lift in lifts.values() if lift.bar)
        context: dict[str, Any] = {"kinds": kinds, "show": show, "search": search, "shown": shown, "lifts": lifts}
        context |= {
            "scale": scale,
            "page": page,
            "last_page": last_page,
            "skipped": page * _LISTED,
            "found": len(found),
        }
        return self.render(request, "experiments.html", **context)

    def experiment(self, request: Request) -> Response:
        if (tab := request.path_params.get("tab", "")) not in TABS:
            raise HTTPException(404)
        skipped = _number(request, "older")
        return self.render(request, f"{tab or 'overview'}.html", view=self.view(request), tab=tab, skipped=skipped)

    def experiments_json(self, request: Request) -> Response:
        experiments, deleted = list(map(api.list_entry, self._views())), self.mirror.state.deleted
        return json_response({"kafka": self._kafka(), "experiments": experiments, "deletions_queued": deleted})

    def experiment_json(self, request: Request) -> Response:
        return json_response({"kafka": self._kafka(), **api.details(self.view(request))})

    def view(self, request: Request) -> View:
        """Of the experiment that the address names. Raises HTTPException."""
        name, state = request.path_params["name"], self.mirror.state
        if state.heard_ms is None:
            raise HTTPException(503, "The console has not read the experiments from Kafka yet.")
        if name not in state.standings:
            hint = f"; {suggest(name, state.standings)}" if state.standings else ""
            raise HTTPException(404, sentence(f"no experiment is called {name[:100]!r}{hint}"))
        self._analyses.watch(name)
        return self.view_of(name, state)

    def render(self, request: Request, template: str, status: int = 200, **context: Any) -> Response:
        user = request.scope.get("user")
        at, result = self._results.get(request.query_params.get("result", ""), (0.0, None))
        common = {
            "access": self.access,
            "user": user,
            "mirror": None if user is None else self.mirror,
            "state": self.mirror.state,
            "result": result if user is not None and time.monotonic() < at + _RESULT_SECONDS else None,
            "worker_url": self._worker_url,
            "form": Form(),
            "problem": None,
        }
        return HTMLResponse(templates().get_template(template).render(common | context), status)

    def after(self, result: Result, tab: str = "") -> Response:
        """Leads to a page that shows the result. Only its id is in the address, so no link can make up a result."""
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
        return [self.view_of(name, state) for name in sorted(state.standings, key=str.casefold)]

    def view_of(self, name: str, state: Mirrored) -> View:
        snapshot, rate = state.snapshots.get(name), None if self.mirror.trouble else self.mirror.rates.get(name)
        analysis = self._analyses.of(snapshot) if snapshot else Analysis()
        return View(state.standings[name], snapshot, analysis, rate.per_minute if rate else None)

    def _kafka(self) -> dict[str, Any]:
        heard_ms, trouble = self.mirror.state.heard_ms, self.mirror.trouble
        last_answer = heard_ms and format_time(heard_ms)
        return {"connected": bool(heard_ms and not trouble), "trouble": trouble, "last_answer": last_answer}


def _number(request: Request, name: str) -> int:
    """From the query, or 0."""
    text = request.query_params.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")
