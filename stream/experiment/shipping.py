"""Shipping by context: rules that give some contexts a layout of their own.

A visitor gets the layout of the first rule that their context matches, and otherwise the shipped layout. So a plain
`ship` is the case with no rules.
"""

from collections.abc import Sequence

import msgspec

from stream.errors import InputError, suggest
from stream.experiment.file import Experiment, Layout, spell

MAX_CONTEXT_RULES = 256  # with the shipped layout, which counts as the last rule
MAX_RULES_BYTES = 900_000  # a command is one Kafka record


class ContextLayout(msgspec.Struct, frozen=True):
    context: dict[str, str]  # a visitor matches if they have all of these values
    layout: Layout


def check_shipped(experiment: Experiment, layout: Layout, by_context: Sequence[ContextLayout], place: str) -> None:
    """Raises InputError unless the experiment has every name in these, and allows every layout."""
    if len(by_context) >= MAX_CONTEXT_RULES:
        raise InputError(f"{place}: {len(by_context) + 1:,} rules by context; keep to {MAX_CONTEXT_RULES}")
    if len(msgspec.msgpack.encode(by_context)) > MAX_RULES_BYTES:
        raise InputError(f"{place}: the rules by context take over {MAX_RULES_BYTES:,} bytes; use fewer")
    experiment.check_layout(layout, place)
    for rule in by_context:
        if not rule.context:
            raise InputError(f"{place}: a rule with no context matches everyone, so it must be the last")
        own_place = f"{place} for {spell(rule.context)}"
        for key, value in rule.context.items():
            if key not in experiment.context:
                raise InputError(f"{own_place}: {key!r} is not a context key; {suggest(key, experiment.context)}")
            if value not in experiment.context[key]:
                raise InputError(f"{own_place}: {value!r} is not a value; {suggest(value, experiment.context[key])}")
        experiment.check_layout(rule.layout, own_place)


def describe_shipped(layout: Layout, by_context: Sequence[ContextLayout]) -> list[str]:
    """A line for each rule, in order."""
    lines = [f"{spell(rule.layout)} to {spell(rule.context)}" for rule in by_context]
    return [*lines, spell(layout) + " to everyone else" * bool(by_context)]


def ship_command(name: str, layout: Layout) -> str:
    """As it is typed in a shell."""
    end_of_options = "-- " * any(slot.startswith("-") for slot in layout)
    return f"mvt-stream ship {name} {end_of_options}{spell(layout)}"
