"""Shipping by context: rules that give some contexts a layout of their own.

A visitor gets the layout of the first rule that their context matches, and otherwise the shipped layout. So a plain
`ship` is the case with no rules. A rule holds its own range or text, so it does not depend on the learner's bins.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import msgspec

from stream.errors import InputError, suggest
from stream.experiment.columns import range_text
from stream.experiment.file import MAX_NAME, Declared, Experiment, Layout, is_printable_name, spell
from stream.experiment.readings import number_readings

MAX_CONTEXT_RULES = 256  # with the shipped layout, which counts as the last rule
MAX_RULES_BYTES = 900_000  # a command is one Kafka record
_MAX_UNLISTED_BYTES = 60_000  # of ranges and texts, which a snapshot holds beside its weights


class Range(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Of a "number" key. None leaves that end open. Numbers are compared as they are stored, in single precision."""

    at_least: float | None = None
    below: float | None = None

    @property
    def readings(self) -> tuple[int, int]:
        """Of its ends; 0 for an open one."""
        low, high = number_readings([self.at_least, self.below]).tolist()
        return low, high


# By key: a listed value or a text; a range; or None, for a number or text that is missing.
RuleContext: TypeAlias = dict[str, str | Range | None]


class ContextLayout(msgspec.Struct, frozen=True):
    context: RuleContext  # a visitor matches if they meet all of it
    layout: Layout


def unlisted(experiment: Experiment, context: RuleContext) -> RuleContext:
    """The part that is about "number" and "text" keys."""
    return {key: wanted for key, wanted in context.items() if isinstance(experiment.context.get(key), str)}


def check_shipped(experiment: Experiment, layout: Layout, by_context: Sequence[ContextLayout], place: str) -> None:
    """Raises InputError unless the experiment has every name in these, and allows every layout."""
    if len(by_context) >= MAX_CONTEXT_RULES:
        raise InputError(f"{place}: {len(by_context) + 1:,} rules by context; keep to {MAX_CONTEXT_RULES}")
    if len(msgspec.msgpack.encode(by_context)) > MAX_RULES_BYTES:
        raise InputError(f"{place}: the rules by context take over {MAX_RULES_BYTES:,} bytes; use fewer")
    if len(msgspec.msgpack.encode([unlisted(experiment, rule.context) for rule in by_context])) > _MAX_UNLISTED_BYTES:
        raise InputError(f"{place}: the rules' ranges and texts take over {_MAX_UNLISTED_BYTES:,} bytes; use fewer")
    experiment.check_layout(layout, place)
    for rule in by_context:
        if not rule.context:
            raise InputError(f"{place}: a rule with no context matches everyone, so it must be the last")
        own_place = f"{place} for {describe_context(rule.context)}"
        for key, wanted in rule.context.items():
            if key not in experiment.context:
                raise InputError(f"{own_place}: {key!r} is not a context key; {suggest(key, experiment.context)}")
            if fault := _fault(key, experiment.context[key], wanted):
                raise InputError(f"{own_place if own_place.isprintable() else place}: {fault}")
        experiment.check_layout(rule.layout, own_place)


def _fault(key: str, declared: Declared, wanted: str | Range | None) -> str | None:
    if not isinstance(declared, str):
        if not isinstance(wanted, str):
            return f"{key!r} lists its values, so name one of them"
        return None if wanted in declared else f"{wanted!r} is not a value; {suggest(wanted, declared)}"
    if wanted is None:
        return None
    if declared == "text":
        fits = isinstance(wanted, str) and is_printable_name(wanted)
        return None if fits else f"{key!r} is text; give 1 to {MAX_NAME} characters, none a control character"
    if isinstance(wanted, str):
        return f'{key!r} is a number; give a range, such as {{"at_least": 50, "below": 100}}'
    if not all(end is None or math.isfinite(end) for end in (wanted.at_least, wanted.below)):
        return "a range's ends must be finite; leave one out to have no limit on that side"
    low, high = wanted.readings
    return "no number is in that range; make 'below' larger than 'at_least'" if 0 < high <= low else None


def describe_context(context: Mapping[str, str | Range | None], name: Callable[[Layout], str] = spell) -> str:
    """Such as "device=mobile and basket is 50 to under 100". `name` writes a key that has one value."""
    return " and ".join(
        name({key: wanted})
        if isinstance(wanted, str)
        else f"{key} is {range_text(*wanted.readings) if wanted else 'missing'}"
        for key, wanted in context.items()
    )


def describe_shipped(layout: Layout, by_context: Sequence[ContextLayout]) -> list[str]:
    """A line for each rule, in order."""
    lines = [f"{spell(rule.layout)} to {describe_context(rule.context)}" for rule in by_context]
    return [*lines, spell(layout) + " to everyone else" * bool(by_context)]


def ship_command(name: str, layout: Layout) -> str:
    """As it is typed in a shell."""
    end_of_options = "-- " * any(slot.startswith("-") for slot in layout)
    return f"mvt-stream ship {name} {end_of_options}{spell(layout)}"
