"""The checks of unmatched, late and rejected events."""

import math
from collections.abc import Sequence

import numpy as np

from stream.arrays import Flags, Ints
from stream.experiment.file import Experiment
from stream.health.lost_conversions import OtherGroups, SettledCounts, Suspect, find_suspect
from stream.health.period_counts import PeriodCounts
from stream.health.periods import Periods
from stream.health.quality import is_many, part_of
from stream.records.health import Check, Finding

_WARNING_SHARE = 0.01
_TRIALS_FOR_A_CONVERSION = 1_000  # with fewer, a sound experiment may well have none while other groups have theirs
_CURES: dict[Check, str] = {
    "unmatched": "If buyers change their id, as by logging in, send an `alias` record for each",
    "late": "Send events sooner, or raise `grace`",
    "rejected": "Mend what `mvt-stream dead-letters` shows",
}


def lost_events(
    experiment: Experiment, evidence: PeriodCounts, periods: Periods, known: Flags, names: Sequence[str], slots: Ints
) -> list[Finding]:
    """`known` marks the periods whose outcomes count. A variant whose slot is -1 can no longer be served."""
    lost = evidence.unmatched, evidence.late_conversions, evidence.rejected_conversions
    unmatched, late, rejected = totals = [float(each.sum()) for each in lost]
    converted, impressions = float(evidence.converted.sum()), float(evidence.impressions.sum())
    impressions += (late_impressions := float(evidence.late_impressions.sum()))
    conversions = converted + sum(totals)
    elsewhere = float(min(evidence.unnamed.sum(), evidence.foreign.sum()))
    findings = [_unmatched(unmatched, elsewhere, conversions, converted, float(evidence.trials.sum()))]
    others: tuple[tuple[Check, float, float, float], ...] = (
        ("late", late_impressions, late, impressions),
        ("rejected", (refused := float(evidence.rejected_impressions.sum())), rejected, impressions + refused),
    )
    for check, own_impressions, own_conversions, sent in others:
        seen = (
            f"{part_of(own_impressions, sent, 'impressions')} and "
            f"{part_of(own_conversions, conversions, 'conversions')} were {check}."
        )
        many = is_many(own_impressions, sent, _WARNING_SHARE) or is_many(own_conversions, conversions, _WARNING_SHARE)
        findings.append(Finding(check, "warning", f"{seen} {_CURES[check]}.") if many else Finding(check, "ok", seen))

    served = np.flatnonzero(slots >= 0)
    totals_by_period = (each[known] for each in (evidence.trials, evidence.converted, evidence.earned))
    by_variant = (each[known][:, served] for each in (evidence.variant_trials, evidence.variant_earned))
    outcomes, all_lost = SettledCounts(*totals_by_period, *by_variant), np.sum(lost, axis=0)
    other_groups = OtherGroups(evidence.foreign[known], elsewhere)
    if suspect := find_suspect(all_lost[known], outcomes, slots[served], experiment.expect_unmatched, other_groups):
        cause, where = int(np.argmax(totals)), np.flatnonzero(all_lost)
        check = list(_CURES)[cause]
        seen = f"{part_of(totals[cause], conversions, 'conversions')} {'were ' + check if cause else 'match nothing'}"
        cure = f"{_CURES[check]}; then {periods.remedy(slice(where[0], where[-1] + 1))}."
        share = min(math.ceil(sum(totals) / conversions * 20 + 0.2) / 20, 0.999)
        findings[cause] = Finding(
            check, suspect.level, _blame(suspect, names[served[suspect.variant]], seen, cure, share)
        )
    return findings


def _unmatched(unmatched: float, elsewhere: float, conversions: float, converted: float, trials: float) -> Finding:
    """`elsewhere` of the unmatched conversions could belong to other groups' experiments."""
    seen = f"{part_of(unmatched, conversions, 'conversions')} match nothing"
    own = unmatched if trials >= _TRIALS_FOR_A_CONVERSION else unmatched - elsewhere
    if trials and not converted and is_many(own, conversions, 0):
        advice = "Send the same `impression` or `visitor` with them as with the impressions, or an `alias` record."
        return Finding("unmatched", "warning", f"{seen}, and no trial has converted. {advice}")
    if elsewhere > unmatched / 2:
        advice = "Name the `experiment` in conversions to tell them apart."
        return Finding("unmatched", "ok", f"{seen}; they may be for other groups' experiments. {advice}")
    return Finding(
        "unmatched",
        "ok",
        f"{seen}; they do not seem to be those of a variant that they would put ahead." if unmatched else f"{seen}.",
    )


def _blame(suspect: Suspect, variant: str, seen: str, cure: str, share: float) -> str:
    follow = f"{seen}, and they rise and fall with the traffic of {variant}, whose buyers seem to go uncounted"
    if suspect.level == "warning":
        return f"{follow}. So far they are not enough to put it ahead. {cure}"
    harmless = (
        "If they come from people who never saw the page, or who bought after the window, "
        f"set `expect_unmatched = {share:g}` in the experiment file and apply it."
    )
    if suspect.level == "fault":
        return f"{follow}. They could put it ahead. {cure} {harmless}"
    return (
        f"{seen}. If they are buyers who saw {variant}, it could be the best, "
        f"and the data cannot rule that out. {cure} {harmless}"
    )
