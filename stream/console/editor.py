"""An experiment as the editor's form, and back.

The form has fields for what most experiments set, and a box of TOML for the rest of the file. In the mode "file" it
has only a box, for the whole file.
"""

import tomllib
from contextlib import suppress
from typing import Any

import msgspec
import tomli_w

from stream.console.forms import Form, in_percent
from stream.errors import InputError
from stream.experiment.file import Experiment

TABLES = {
    "slots": ("slot", "variants", "control"),
    "context": ("key", "kind", "values"),
    "guardrails": ("guardrail", "at_most", "at_least"),
}


def blank_form() -> Form:
    form = Form([("window", "30m"), ("share", "100"), ("holdout", "5"), ("holdout_control", "on")])
    form.set_rows(TABLES["slots"], [("", "", "")] * 2)
    return form


def form_of(experiment: Experiment) -> Form:
    """In the mode "file" if the fields cannot hold it exactly, as with a name that ends in a space."""
    rest = _as_dict(experiment)
    control, goal, holdout = rest.pop("control", {}), rest.pop("goal", {}), rest.pop("holdout", {})
    form = Form((name, rest.pop(name)) for name in ("name", "window"))
    form["share"] = in_percent(rest.pop("share", 1))
    form["metric"], form["signals"] = goal.get("metric", ""), "\n".join(goal.get("signals", ()))
    form["value"] = "on" * goal.get("value", False)
    form["holdout"] = in_percent(holdout["share"]) if holdout else ""
    form["holdout_control"] = "on" * (holdout.get("layout") == control)
    if "layout" in holdout and not form["holdout_control"]:
        rest["holdout"] = {"layout": holdout["layout"]}
    slots, context, guardrails = (rest.pop(table, {}).items() for table in TABLES)
    form.set_rows(TABLES["slots"], [(slot, "\n".join(names), control.get(slot, "")) for slot, names in slots])
    form.set_rows(TABLES["context"], [(k, v, "") if isinstance(v, str) else (k, "", "\n".join(v)) for k, v in context])
    form.set_rows(TABLES["guardrails"], [(m, b.get("at_most", ""), b.get("at_least", "")) for m, b in guardrails])
    form["toml"] = tomli_w.dumps(rest)
    with suppress(InputError):
        if experiment_of(form) == experiment:
            return form
    return Form([("mode", "file"), ("toml", file_of(experiment))])


def experiment_of(form: Form) -> Experiment:
    """Raises InputError."""
    return Experiment.from_dict(_keys_of(form))


def file_of(experiment: Experiment) -> str:
    return tomli_w.dumps(_as_dict(experiment))


def switched(form: Form) -> Form:
    """The same experiment in the other mode. Raises InputError if it cannot be carried over."""
    if form["mode"] != "file":
        return Form([("mode", "file"), ("toml", tomli_w.dumps(_keys_of(form)))])
    if not _keys_of(form).get("slots"):
        return blank_form()
    return form_of(experiment_of(form))


def add_row(form: Form, table: str) -> str:
    """Returns the id of its first field."""
    rows = form.rows(TABLES[table])
    form.set_rows(TABLES[table], [*rows, ("", "", "")])
    return f"{TABLES[table][0]}-{len(rows)}"


def remove_row(form: Form, table: str, number: str) -> None:
    form.set_rows(TABLES[table], [row for at, row in enumerate(form.rows(TABLES[table])) if str(at) != number])


def places(form: Form) -> dict[str, str]:
    """The id of the field for each place that an error may name."""
    found = dict.fromkeys(("toml", *Experiment.__struct_fields__), "toml") | {"--reason": "reason"}
    if form["mode"] == "file":
        return found
    found |= {name: name for name in ("name", "window", "share", "holdout", *TABLES)}
    found |= {"control": "slots", "holdout.share": "holdout", "holdout.layout": "toml", "goal": "metric"}
    found |= {f"goal.{name}": name for name in ("metric", "value", "signals")}
    for table, field in (("slots", "variants"), ("context", "values"), ("guardrails", "guardrail")):
        found |= {f"{table}.{row[0].strip()}": f"{field}-{at}" for at, row in enumerate(form.rows(TABLES[table]))}
    return found | {f"control.{row[0].strip()}": f"control-{at}" for at, row in enumerate(form.rows(TABLES["slots"]))}


def _keys_of(form: Form) -> dict[str, Any]:
    """As the file would have them."""
    try:
        rest = tomllib.loads(form["toml"])
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"toml: not valid TOML: {error}") from None
    if form["mode"] == "file":
        return rest
    slots, context, guardrails = (_filled_rows(form, table) for table in TABLES)
    control = {slot: variant for slot, (_, variant) in slots.items() if variant}
    goal = {"metric": form["metric"].strip(), "value": bool(form["value"]), "signals": _lines(form["signals"])}
    optional = {
        "control": control,
        "slots": {slot: _lines(variants) for slot, (variants, _) in slots.items()},
        "context": {key: kind or _lines(values) for key, (kind, values) in context.items()},
        "goal": _given(goal),
        "guardrails": {m: _given({"at_most": most, "at_least": least}) for m, (most, least) in guardrails.items()},
    }
    keys: dict[str, Any] = {"name": form["name"].strip(), "window": form["window"].strip(), "slots": {}}
    if form["share"].strip() and (share := form.share("share")) != 1:
        keys["share"] = share
    keys |= _given(optional)
    if form["holdout"].strip():
        keys["holdout"] = {"share": form.share("holdout"), **_given({"layout": form["holdout_control"] and control})}
        if isinstance(rest.get("holdout"), dict):
            keys["holdout"] = rest.pop("holdout") | keys["holdout"]
    for key in rest.keys() & keys.keys():
        raise InputError(f"toml: {key} has a field of its own above; take it out of here")
    return keys | rest


def _filled_rows(form: Form, table: str) -> dict[str, list[str]]:
    """The other columns by the first, for each row that is not blank."""
    found: dict[str, list[str]] = {}
    for name, *others in ([text.strip() for text in row] for row in form.rows(TABLES[table])):
        if name in found or (any(others) and not name):
            raise InputError(f"{table}: give each row a name of its own")
        if name:
            found[name] = others
    return found


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


def _given(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value}


def _as_dict(experiment: Experiment) -> dict[str, Any]:
    """Without what is at its default."""
    defaults = {field.name: field.default for field in msgspec.structs.fields(experiment)}
    keys = {key: v for key, v in msgspec.to_builtins(experiment).items() if getattr(experiment, key) != defaults[key]}
    if experiment.holdout and experiment.holdout.layout is None:
        del keys["holdout"]["layout"]  # TOML has no null
    return keys
