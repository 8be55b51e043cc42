"""Whether each arm and each variant got the impressions that were meant for it.

Impressions are seldom lost at random. A slow variant loses those of the visitors who leave at once, and then seems to
convert better than it does. So a proven imbalance always withholds the verdict.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stream.arrays import Floats
from stream.health.imbalance import Imbalance, find_imbalance
from stream.health.periods import Periods
from stream.records.health import Finding

TWINS = 2  # decisions for made-up visitors that each replayed decision is compared with
ASSUMED_REPEATS = 4.0  # where visitors are not named, so that it cannot be measured
_EDITED_ODDS = 1.5
_LEAST_MISMATCHES = 200
_MISMATCH_SHARE = 0.7


class ArmCounts(NamedTuple):
    """For each period. `least` and `most` differ if the share was edited, or if some impressions name no arm."""

    named: Floats  # impressions that name their arm
    held: Floats  # those in the holdout
    least: Floats  # how many of them were expected
    most: Floats


class Replays(NamedTuple):
    """By period and column; see learn/replay.py."""

    excess: Floats  # how much more often the policy chose it for the visitors who were seen than for their twins
    variance: Floats  # of that, if every visitor came once

    def imbalance(self, repeats: float) -> Imbalance | None:
        information = self.variance / (1 + 1 / TWINS)
        return find_imbalance(self.excess, information * (repeats + 1 / TWINS), information)


def holdout_share(arms: ArmCounts, periods: Periods, repeats: float, replayed: Imbalance | None = None) -> Finding:
    """`repeats` is the factor by which returning visitors raise the variance of a count.

    `replayed` is what the replays found. They still hold after the share was edited, when `arms` allow a wide range.
    """
    if not arms.most.any():
        return Finding("holdout_share", "ok", "There are no trials with an arm and a holdout to compare.")
    expected = np.clip(arms.held, arms.least, arms.most)
    information = (expected * (1 - expected / np.maximum(arms.named, 1))).clip(0)[:, None]
    if found := find_imbalance((arms.held - expected)[:, None], repeats * information, information):
        held, meant, named = (each[found.periods].sum() for each in (arms.held, expected, arms.named))
        seen = (
            f"The holdout has {held / named:.1%} of the impressions {periods.when(found.periods)}, "
            f"and should have {min(meant / named, 1):.1%}."
        )
        if periods.experiment is None and _looks_edited(found, len(arms.held)):
            return Finding("holdout_share", "warning", f"{seen} Unless its share was different then, leave those out.")
    elif found := replayed:
        seen = f"The holdout has {_amount(found)} impressions than were chosen for it {periods.when(found.periods)}."
    else:
        share = arms.held.sum() / max(arms.named.sum(), 1)
        return Finding("holdout_share", "ok", f"The holdout has {share:.1%} of the impressions, which fits its share.")
    short = "bandit" if found.log_odds > 0 else "holdout"
    cause = f"Find why impressions of the {short} arm are lost, or the other's are doubled"
    other = " If `holdout.share` is not the share that was used, correct it." * (periods.experiment is None)
    return Finding("holdout_share", "fault", f"{seen} {cause}; then {periods.remedy(found.periods)}.{other}")


def variant_traffic(
    replays: Replays, names: Sequence[str], periods: Periods, repeats: float, mismatches: tuple[float, float]
) -> Finding:
    """`mismatches`: how many slots showed another variant than the replayed decision, and how many would by chance."""
    if found := replays.imbalance(repeats):
        fault = "lost, rejected or late" if found.log_odds < 0 else "sent more than once, with different ids"
        detail = (
            f"{names[found.column]} has {_amount(found)} impressions than the policy chose for it "
            f"{periods.when(found.periods)}. Find why they are {fault}; then {periods.remedy(found.periods)}."
        )
        return Finding("traffic", "fault", detail)
    if mismatches[1] >= _LEAST_MISMATCHES and mismatches[0] >= _MISMATCH_SHARE * mismatches[1]:
        detail = (
            "The layouts shown are mostly not those that the policy chooses for these visitors, so lost impressions "
            "would go unnoticed. Show what was decided, and send the decision's `visitor`, `id` and `context`."
        )
        return Finding("traffic", "warning", detail)
    if not replays.variance.any():
        return Finding("traffic", "ok", "There are too few impressions to compare with the policy's choices.")
    return Finding("traffic", "ok", "Each variant's impressions fit what the policy chose.")


def _amount(found: Imbalance) -> str:
    return f"about {abs(math.expm1(min(found.log_odds, 5))):.0%} {'fewer' if found.log_odds < 0 else 'more'}"


def _looks_edited(found: Imbalance, periods: int) -> bool:
    """A table does not say what the share used to be. A large step to the right share is far likelier an edit."""
    return found.periods.start == 0 and found.periods.stop < periods and abs(found.log_odds) >= math.log(_EDITED_ODDS)
