"""Checks of things that blur a result or slow it down, but that favour no layout. None withholds the verdict."""

from collections.abc import Mapping, Sequence

from stream.experiment.file import Experiment
from stream.records.health import Finding

_LEAST = 10  # fewer than this many of anything is no cause for a warning
_MIXED_SHARE = 0.1
_MISSING_SHARE = 0.1
_GAPS_SHARE = 0.9  # of a number or text key, where a gap is a value like any other
_CAPPED_TRIALS_SHARE = 0.05
_CAPPED_ORDERS_SHARE = 0.05
_LISTED = 3


def no_conversions(spans: Sequence[str], remedy: str) -> Finding:
    """`spans` describes each one, the oldest first."""
    if not spans:
        return Finding("no_conversions", "ok", "No span lacks its conversions.")
    earlier = f", and in {len(spans) - _LISTED:,} earlier spans" * (len(spans) > _LISTED)
    detail = f"Conversions are missing {'; '.join(spans[-_LISTED:])}{earlier}. {remedy}"
    return Finding("no_conversions", "warning", detail)


def several_layouts(mixed: float, trials: float) -> Finding:
    seen = f"In {part_of(mixed, trials, 'trials')} the visitor saw more than one layout."
    if not is_many(mixed, trials, _MIXED_SHARE):
        return Finding("several_layouts", "ok", seen)
    advice = "The first gets the credit, so differences look smaller. Keep a visitor's layout for the whole window."
    return Finding("several_layouts", "warning", f"{seen} {advice}")


def missing_context(experiment: Experiment, missing: Mapping[str, float], impressions: float) -> Finding:
    """`missing` has every declared key."""
    lacking = sorted((key for key in experiment.context if missing[key]), key=lambda key: -missing[key])
    if not lacking:
        return Finding("context", "ok", "No impression lacks a context value.")
    unlisted = {key for key in lacking if isinstance(experiment.context[key], str)}
    many = [k for k in lacking if is_many(missing[k], impressions, _GAPS_SHARE if k in unlisted else _MISSING_SHARE)]
    keys = many or lacking
    seen = [f"{key!r} is missing from {part_of(missing[key], impressions, 'impressions')}" for key in keys[:_LISTED]]
    seen += [f"{len(keys) - _LISTED} more from fewer"] * (len(keys) > _LISTED)
    advice = []
    if set(many) - unlisted:
        advice.append(
            " Those get no layout of their own. Send the key with every impression, and declare each of its values."
        )
    if set(many) & unlisted:
        advice.append(" Check that the key is spelled as it is declared, and that a number is sent as 1234.5.")
    return Finding("context", "warning" if many else "ok", f"The context key {'; '.join(seen)}.{''.join(advice)}")


def capped(trials: int, of_trials: int, orders: int, of_orders: int) -> Finding:
    """`trials` are those beyond their visitor's daily weight, and `orders` count for less than their amount."""
    seen, advice = [], []
    if trials:
        seen.append(f"{part_of(trials, of_trials, 'trials')} are beyond their visitor's daily weight, and are left out")
    if orders:
        seen.append(f"{part_of(orders, of_orders, 'orders')} count for less than their amount")
    if is_many(trials, of_trials, _CAPPED_TRIALS_SHARE):
        advice.append(" Look for bots and monitors, and for visitors who share one id.")
    if is_many(orders, of_orders, _CAPPED_ORDERS_SHARE):
        advice.append(" Check the largest amounts; if they are real, a layout that wins such orders is underrated.")
    detail = f"{'; '.join(seen) or 'No visitor or value is capped'}.{''.join(advice)}"
    return Finding("capped", "warning" if advice else "ok", detail)


def is_many(count: float, total: float, share: float) -> bool:
    return count >= max(_LEAST, share * total)


def part_of(count: float, total: float, things: str) -> str:
    total = max(total, count)
    return f"{count:,.0f} of {total:,.0f} {things}" + (f" ({count / total:.1%})" if count else "")
