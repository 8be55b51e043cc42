"""The forms that change an experiment, step by step: filled in, reviewed, and sent to Kafka."""

import time
from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from xxhash import xxh3_64_hexdigest

from stream.console import editor
from stream.console.controls import CONTROLS, PLACES
from stream.console.forms import Form, FormError, sentence
from stream.console.pages import Pages
from stream.console.view import View
from stream.control.admin import Admin
from stream.control.planning import Options, account
from stream.control.sending import Result
from stream.errors import Conflict, InputError, Unavailable
from stream.experiment.file import Experiment

_SNAPSHOT_SECONDS = 3.0


class FormHandlers:
    """Each method takes the form that was posted, or None to show a new one. Posting waits for Kafka."""

    def __init__(self, pages: Pages) -> None:
        self._pages, self._mirror = pages, pages.mirror

    def control(self, request: Request, form: Form | None) -> Response:
        if (name := request.path_params["control"]) not in CONTROLS:
            raise HTTPException(404)
        view, control = self._pages.view(request), CONTROLS[name]

        def page(form: Form, status: int = 200, problem: FormError | None = None, review: Any = None) -> Response:
            context = {"view": view, "control": name, "form": form, "problem": problem, "review": review}
            return self._pages.render(request, "controls.html", status, **context)

        if form is None:
            form = Form((field, request.query_params.get(field, "")) for field in ("tab", "choice"))
            form["version"] = str(view.standing.version)
            if control.fill:
                control.fill(view, form)
            return page(form)
        if (step := form.take("step")) == "back":
            return page(form)
        try:
            if control.review and step != "confirm":
                _check_version(view, form)
                return page(form, review=control.review(view, form))
            return self._after(control.run(self._mirror.admin, view, form, _who(request, form)), form["tab"])
        except Conflict:
            view = self._current(request)
            form["version"] = str(view.standing.version)  # the form now shows how things stand
            return page(form, 409, FormError(f"{_stale(view)} Check that you still want this."))
        except (InputError, Unavailable) as error:
            return page(form, *_refusal(error, PLACES))

    def edit(self, request: Request, form: Form | None) -> Response:
        """Also creates an experiment, if the address names none."""
        view = self._pages.view(request) if "name" in request.path_params else None

        def page(form: Form, status: int = 200, problem: FormError | None = None, **more: Any) -> Response:
            context = {"view": view, "form": form, "problem": problem, "review": None, "focus": ""} | more
            return self._pages.render(request, "editor.html", status, **context)

        if form is None:
            form = editor.form_of(view.experiment) if view else editor.blank_form()
            form["version"], form["base"] = (str(view.standing.version), _digest(view)) if view else ("0", "")
            return page(form)
        try:
            match form.take("step").split():
                case ["add", table] if table in editor.TABLES:
                    return page(form, focus=editor.add_row(form, table))
                case ["remove", table, number] if table in editor.TABLES:
                    editor.remove_row(form, table, number)
                    return page(form, focus=f"add-{table}")
                case ["switch"]:
                    other = editor.switched(form)
                    other.fields |= {name: [form[name]] for name in ("version", "base", "reason")}
                    return page(other)
                case ["back"]:
                    return page(form)
                case step:
                    experiment, is_review = _edited(view, form), step != ["confirm"]
                    options = _who(request, form) | Options(dry_run=is_review)
                    (result,) = self._admin_for(view).apply([experiment], **options)
                    if is_review:
                        return page(form, review=result.changes, experiment=experiment)
                    return self._after(result, "setup" if view else "")
        except Conflict:
            if view is None:
                taken = "name: an experiment has this name already; choose another"
                return page(form, 409, FormError.of(taken, editor.places(form)))
            view = self._current(request)
            if form["base"] != _digest(view):  # sending the form again would undo the other edit
                return page(form, 409, FormError(f"{_stale(view)} Open the editor again to start from that."))
            form["version"] = str(view.standing.version)
            return page(form, 409, FormError(f"{_stale(view)} Review your changes again if you still want them."))
        except (InputError, Unavailable) as error:
            return page(form, *_refusal(error, editor.places(form)))

    def _admin_for(self, view: View | None) -> Admin:
        """`apply` acts for its own group, and the console shows every group's experiments."""
        admin, settings = self._mirror.admin, self._mirror.settings
        if view is None or view.definition.group == settings.group:
            return admin
        return Admin(settings.in_group(view.definition.group))

    def _after(self, result: Result, tab: str) -> Response:
        """The learner's snapshot comes a moment after its answer, and the next page must not call the change queued."""
        deadline = time.monotonic() + _SNAPSHOT_SECONDS
        self._mirror.refresh()
        while result.happened and self._lacks_snapshot(result.name) and time.monotonic() < deadline:
            time.sleep(0.2)
            self._mirror.refresh()
        return self._pages.after(result, tab)

    def _lacks_snapshot(self, name: str) -> bool:
        state = self._mirror.state
        if name not in state.standings:
            return name in state.deleted
        return state.standings[name].learner_running and self._pages.view_of(name, state).is_queued

    def _current(self, request: Request) -> View:
        self._mirror.refresh()
        return self._pages.view(request)


def _edited(view: View | None, form: Form) -> Experiment:
    experiment = editor.experiment_of(form)
    if view is None:
        form["version"] = "0"
    elif experiment.name != view.name:
        raise InputError(f"name: must stay {view.name!r}; for another name, create a new experiment")
    else:
        _check_version(view, form)
    return experiment


def _who(request: Request, form: Form) -> Options:
    by = f"{request.scope['user'] or account()} (console)"
    return Options(by=by, reason=form["reason"].strip(), if_version=_version(form))


def _version(form: Form) -> int:
    """A form that does not say what it was made from is stale."""
    return int(form["version"]) if form["version"].isdecimal() and len(form["version"]) < 20 else 0


def _check_version(view: View, form: Form) -> None:
    """So that nobody reviews what will be refused. `Admin` has the last word."""
    if _version(form) != view.standing.version:
        raise Conflict(view.name)


def _digest(view: View) -> str:
    return xxh3_64_hexdigest(msgspec.msgpack.encode(view.experiment))


def _stale(view: View) -> str:
    last = next(event for event in reversed(view.standing.history) if event.by != "learner")
    return f"Nothing was changed, because this page is out of date. The latest change was by {last.by}: {last.what}."


def _refusal(error: Exception, places: Mapping[str, str]) -> tuple[int, FormError]:
    if isinstance(error, Unavailable):
        return 503, FormError(
            f"Kafka did not confirm this, so do not count on it. It is safe to try again. {sentence(str(error))}"
        )
    return 422, FormError.of(str(error), places)
