"""What an experiment is for: its goal, the signals that may foretell it, and the guardrails that it must keep."""

import re
from collections.abc import Mapping

import msgspec

from stream.errors import InputError

MAX_METRICS = 16  # that an experiment heeds, its goal included
MAX_METRIC_NAME = 100
NO_METRIC = ""  # stands for the conversions that name none

_PERCENT = re.compile(r"\s*([-+−]?)\s*(\d{1,6}(?:\.\d{1,6})?)\s*%\s*")


class Goal(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    metric: str = NO_METRIC
    value: bool = False  # maximise the value for each trial, and not the rate
    signals: tuple[str, ...] = ()


class Guardrail(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Bounds on a metric's rate, as changes from the control's such as "+20%"."""

    at_most: str | None = None
    at_least: str | None = None

    @property
    def highest_ratio(self) -> float | None:
        """To the control's rate: 1.2 for "+20%"."""
        return None if self.at_most is None else _ratio(self.at_most, "at_most")

    @property
    def lowest_ratio(self) -> float | None:
        return None if self.at_least is None else _ratio(self.at_least, "at_least")


def check_metrics(goal: Goal, guardrails: Mapping[str, Guardrail]) -> None:
    """Raises InputError."""
    named = [("goal.signals", name) for name in goal.signals] + [("guardrails", name) for name in guardrails]
    for place, name in [*named, *([("goal.metric", goal.metric)] if goal.metric else [])]:
        if not name or name != name.strip() or len(name) > MAX_METRIC_NAME or not name.isprintable():
            raise InputError(f"{place}: {name[:40]!r} must be 1 to {MAX_METRIC_NAME} characters, with no outer spaces")
    if len(set(goal.signals)) < len(goal.signals) or goal.metric in goal.signals:
        raise InputError("goal.signals: name each one once, and not the goal's own metric")
    if (count := len({goal.metric, *goal.signals, *guardrails})) > MAX_METRICS:
        raise InputError(f"goal: with its signals and guardrails it names {count} metrics; keep to {MAX_METRICS}")
    for name, guardrail in guardrails.items():
        try:
            _check_bounds(guardrail)
        except InputError as error:
            raise InputError(f"guardrails.{name}: {error}") from None


def _check_bounds(guardrail: Guardrail) -> None:
    highest, lowest = guardrail.highest_ratio, guardrail.lowest_ratio
    if highest is None and lowest is None:
        raise InputError('give a bound, such as { at_most = "+20%" } or { at_least = "-10%" }')
    if highest is not None and highest < 1:
        raise InputError('at_most must allow the control\'s own rate; write a rise, such as "+20%"')
    if lowest is not None and not 0 < lowest <= 1:
        raise InputError('at_least must allow the control\'s own rate; write a fall of under 100%, such as "-10%"')


def _ratio(text: str, key: str) -> float:
    found = _PERCENT.fullmatch(text)
    # With no sign, "2%" could as well be meant as the rate itself.
    if found is None or (not found[1] and float(found[2])):
        raise InputError(
            f'{key} is a change from the control\'s rate, with its sign, such as "+20%"; not {text[:40]!r}'
        )
    return 1 + float(found[2]) / (100 if found[1] == "+" else -100)
