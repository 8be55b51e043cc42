"""How two versions of an experiment differ, in words."""

from collections.abc import Iterator

import msgspec

from stream.experiment.durations import format_duration
from stream.experiment.file import Experiment, spell


def describe_edit(old: Experiment, new: Experiment) -> list[str]:
    """A line for each change, so it is empty if they mean the same."""
    return [*_setting_changes(old, new), *_name_changes(old, new)]


def changes_only_names(old: Experiment, new: Experiment) -> bool:
    return not any(_setting_changes(old, new))


def _setting_changes(old: Experiment, new: Experiment) -> Iterator[str]:
    if old.window_ms != new.window_ms:
        yield f"set window to {new.window}, for trials from now on"
    if old.grace_ms != new.grace_ms:
        yield f"set grace to {new.grace}"
    if old.clock_skew_ms != new.clock_skew_ms:
        yield f"set clock_skew to {new.clock_skew or format_duration(new.clock_skew_ms)}"
    if any(old.min_duration_ms(live=live) != new.min_duration_ms(live=live) for live in (True, False)):
        yield f"set min_duration to {new.min_duration or 'its default'}"
    if old.expect_unmatched != new.expect_unmatched:
        yield f"expect up to {new.expect_unmatched * 100:g}% of conversions to match nothing"
    if old.model != new.model:
        yield f"relearn with the {new.model.preset} model, {'with' if new.model.interactions else 'without'} pairs"
    if old.propensities != new.propensities:
        yield f"{'start' if new.propensities else 'stop'} recording propensities"
    if old.share != new.share:
        yield f"set the share of visitors who take part to {new.share * 100:g}%"
    if old.control != new.control:
        yield f"set the control to {spell(new.control)}" if new.control else "remove the control"
    yield from _list_changes("signal", "", sorted(old.goal.signals), sorted(new.goal.signals))
    yield from (f"remove the guardrail on {metric}" for metric in old.guardrails if metric not in new.guardrails)
    for metric, guardrail in new.guardrails.items():
        if guardrail != old.guardrails.get(metric):
            bounds = (f"{key.replace('_', ' ')} {text}" for key, text in msgspec.to_builtins(guardrail).items())
            yield f"keep {metric} {' and '.join(bounds)}"


def _name_changes(old: Experiment, new: Experiment) -> Iterator[str]:
    for kind, item, before, after in (
        ("slot", "variant", old.slots, new.slots),
        ("context key", "value", old.context, new.context),
    ):
        yield from _list_changes(kind, "", list(before), list(after))
        for column in (column for column in after if column in before and before[column] != after[column]):
            yield from _list_changes(item, f"{column}=", list(before[column]), list(after[column]))
    yield from (f"forbid {spell(rule)}" for rule in new.forbid if rule not in old.forbid)
    yield from (f"allow {spell(rule)}" for rule in old.forbid if rule not in new.forbid)
    if new.holdout is None and old.holdout is not None:
        yield "remove the holdout"
    elif new.holdout is not None and new.holdout != old.holdout:
        shown = spell(new.holdout.layout) if new.holdout.layout else "random layouts"
        yield f"hold out {new.holdout.share * 100:g}% on {shown}"


def _list_changes(kind: str, prefix: str, before: list[str], after: list[str]) -> Iterator[str]:
    yield from (f"add {kind} {prefix}{name}" for name in after if name not in before)
    yield from (f"remove {kind} {prefix}{name}" for name in before if name not in after)
    if [name for name in before if name in after] != [name for name in after if name in before]:
        yield f"reorder {kind}s: {prefix}{', '.join(after)}"
