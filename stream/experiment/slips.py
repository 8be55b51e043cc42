"""The usual slips in an experiment file, for which msgspec's own message would not give the fix."""

from collections.abc import Mapping, Sequence
from typing import Any

from stream.errors import InputError, suggest
from stream.experiment.goal import Guardrail


def check_for_slips(fields: Mapping[str, Any], top: Sequence[str], tables: Mapping[str, Sequence[str]]) -> None:
    """Raises InputError. `top` has the file's keys, and `tables` those of each table whose keys are fixed."""
    for key, value in fields.items():
        if key not in top:
            raise InputError(f"{key!r}: unknown key; {suggest(key, top)}")
        for inner, given in value.items() if isinstance(value, dict) else ():
            if not (inner in tables[key] if key in tables else _looks_right(key, given)):
                _refuse_entry(key, inner, given, top, tables)
    for key in ("name", "window", "slots"):
        if key not in fields:
            raise InputError(f"{key}: missing; every experiment needs name, window and [slots]")
    for key in ("window", "grace", "clock_skew", "min_duration"):
        if not isinstance(fields.get(key, ""), str if key in ("window", "grace") else str | None):
            raise InputError(f'{key}: must be a quoted duration with a unit, such as "30m"')
    model = fields.get("model")
    for place, value, choices in (
        ("attribution", fields.get("attribution"), ("impression", "visitor")),
        ("model.preset", model.get("preset") if isinstance(model, dict) else None, ("adaptive", "paper")),
    ):
        if value is not None and value not in choices:
            raise InputError(f"{place}: {value!r} is unknown; {suggest(str(value), choices)}")


def not_declared(key: str) -> InputError:
    return InputError(f'context: {key!r} must be a list of quoted names, such as ["a", "b"], or "number" or "text"')


def _looks_right(table: str, given: object) -> bool:
    """For an entry of a table whose keys are the user's own names."""
    is_list = isinstance(given, list | tuple) and all(isinstance(name, str) for name in given)
    match table:
        case "slots":
            return is_list
        case "context":
            return is_list or given in ("number", "text")
        case "control":
            return isinstance(given, str)
        case "guardrails" if isinstance(given, dict):
            return all(key in Guardrail.__struct_fields__ and isinstance(text, str) for key, text in given.items())
    return False


def _refuse_entry(table: str, key: str, given: object, top: Sequence[str], tables: Mapping[str, Sequence[str]]) -> None:
    """Where there is nothing better to say, it leaves the entry to msgspec."""
    if table == "guardrails" and (isinstance(given, dict) or key not in top):
        raise InputError(f'guardrails: write {key!r} as {{ at_most = "+20%" }} or {{ at_least = "-10%" }}')
    if key in top:
        raise InputError(f"{table}.{key}: belongs at the top of the file, above every [table]")
    if table in tables:
        raise InputError(f"{table}: {key!r} is an unknown key; {suggest(key, tables[table])}")
    if table == "context":
        raise not_declared(key)
    if table == "slots":
        raise InputError(f'{table}: {key!r} must be a list of quoted names, such as ["a", "b"]')
