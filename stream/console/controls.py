"""What each control asks of `Admin`. Its form is the template of the same name in `templates/controls.html`."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import msgspec

from stream.console.forms import Form, in_percent
from stream.console.traffic import impressions_within
from stream.console.view import View
from stream.control.admin import Admin, Options, Result
from stream.errors import InputError
from stream.experiment.actions import Command, Ignore, Ship
from stream.experiment.revisions import carry_out
from stream.experiment.spans import Span, parse_span
from stream.records.withdrawals import shipping_notes
from stream.report.summary import advice

# The form's field for each place that an error may name.
PLACES = {"--from": "from", "--to": "to", "--reason": "reason"} | {
    name: name for name in ("share", "confirm", "choice")
}


class ControlForm(NamedTuple):
    run: Callable[[Admin, View, Form, Options], Result]
    fill: Callable[[View, Form], None] | None = None  # gives the form its first values
    review: Callable[[View, Form], dict[str, Any]] | None = None  # for what is shown before it asks again


def _pause(admin: Admin, view: View, form: Form, who: Options) -> Result:
    """It is the emergency stop, so it is never refused for being stale."""
    return admin.pause(view.name, by=who["by"], reason=who["reason"])


def _fill_share(view: View, form: Form) -> None:
    form["share"] = in_percent(view.experiment.share)


def _fill_ship(view: View, form: Form) -> None:
    """With what the report advises, or else its best guess. The plan goes in the form, so what is seen is shipped."""
    report, experiment = view.report, view.experiment
    advised = report and advice(report)
    has_guess = report and report.expected_loss is not None and report.decision not in ("fix_data", "no_difference")
    layout = advised.layout if advised else report.best if report and has_guess else experiment.control_layout
    form.fields["variant"] = [(layout or {}).get(slot, names[0]) for slot, names in experiment.slots.items()]
    form.fields["slot"] = list(experiment.slots)
    form["what"] = "plan" if advised and advised.by_context else "layout"
    if report and report.context_plan and report.decision != "fix_data":
        form["plan"] = msgspec.json.encode(report.context_plan.rules).decode()


def _to_ship(form: Form) -> Any:
    if form["what"] == "plan":
        return _decoded(form, "plan", list[Any])
    return {row[0]: row[1] for row in form.rows(("slot", "variant"))}


def _review_ship(view: View, form: Form) -> dict[str, Any]:
    ship = Ship.of(_to_ship(form))
    _changes(view, ship)
    is_advised = view.report is not None and advice(view.report) == ship
    return {"ship": ship, "is_advised": is_advised, "notes": shipping_notes(ship, view.withdrawn, view.reactions)}


def _fill_ignore(view: View, form: Form) -> None:
    """With the last hour."""
    now = datetime.now(UTC)
    form["from"], form["to"] = (f"{time:%Y-%m-%dT%H:%M}" for time in (now - timedelta(hours=1), now))


def _span(form: Form) -> Span:
    """The fields are in UTC, and do not say so."""
    for name in ("from", "to"):
        if not form[name]:
            raise InputError(f"--{name}: give a date and a time")
    return parse_span(f"{form['from']}Z", f"{form['to']}Z")


def _review_ignore(view: View, form: Form) -> dict[str, Any]:
    span, findings = _span(form), view.analysis.findings
    count = impressions_within(findings.traffic, span) if findings and findings.traffic else None
    return {"changes": _changes(view, Ignore(span)), "impressions": count}


def _choice(form: Form) -> tuple[str, str]:
    slot, variant = _decoded(form, "choice", tuple[str, str])
    return slot, variant


def _named(view: View, form: Form) -> str:
    """What cannot be undone is confirmed by typing the experiment's name."""
    if form["confirm"].strip() != view.name:
        raise InputError(f"confirm: type {view.name} to go on")
    return view.name


def _changes(view: View, action: Ship | Ignore) -> list[str]:
    """Raises InputError if it would be refused."""
    return carry_out(Command(view.name, action, group=view.definition.group), view.definition)[1]


def _decoded(form: Form, field: str, shape: Any) -> Any:
    try:
        return msgspec.json.decode(form[field], type=shape)
    except (msgspec.DecodeError, RecursionError):
        raise InputError(f"{field}: choose one from the list") from None


CONTROLS = {
    "pause": ControlForm(_pause),
    "resume": ControlForm(lambda admin, view, form, who: admin.resume(view.name, **who)),
    "share": ControlForm(
        lambda admin, view, form, who: admin.set_share(view.name, form.share("share"), **who), _fill_share
    ),
    "ship": ControlForm(
        lambda admin, view, form, who: admin.ship(view.name, _to_ship(form), **who), _fill_ship, _review_ship
    ),
    "unship": ControlForm(lambda admin, view, form, who: admin.ship(view.name, None, **who)),
    "withdraw": ControlForm(lambda admin, view, form, who: admin.withdraw(view.name, *_choice(form), **who)),
    "restore": ControlForm(lambda admin, view, form, who: admin.restore(view.name, *_choice(form), **who)),
    "ignore": ControlForm(
        lambda admin, view, form, who: admin.ignore(view.name, *_span(form), **who), _fill_ignore, _review_ignore
    ),
    "unignore": ControlForm(
        lambda admin, view, form, who: admin.ignore(
            view.name, *_decoded(form, "choice", tuple[int, int]), undo=True, **who
        )
    ),
    "relearn": ControlForm(lambda admin, view, form, who: admin.relearn(view.name, **who)),
    "reset": ControlForm(lambda admin, view, form, who: admin.reset(_named(view, form), **who)),
    "delete": ControlForm(lambda admin, view, form, who: admin.delete(_named(view, form), **who)),
}
