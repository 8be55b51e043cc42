"""Lift over the holdout, with an interval that holds however often one looks."""

import math

import numpy as np

from stream.analysis.result import Estimate, HoldoutLift
from stream.experiment.arm import Arm
from stream.records.trials import Trials

_ALPHA = 0.05
_TYPICAL_LOG_LIFT = 0.15  # decides only where the interval is tightest: near 400 conversions in the holdout


def holdout_lift(tallies: Trials, dispersion: float) -> HoldoutLift | None:
    """Compares the arms within each period (Mantel and Haenszel), so a changed share or a sale cannot pose as lift."""
    periods, period = np.unique(tallies.period, return_inverse=True)
    counts = np.array(
        [
            np.bincount(period, column * (tallies.arm == arm), len(periods))
            for arm in (Arm.BANDIT, Arm.HOLDOUT)
            for column in (tallies.impressions, tallies.conversions)
        ]
    )
    counts = counts[:, (counts[0] > 0) & (counts[2] > 0)]
    if not counts.size:
        return None
    shown, won, held, held_won = counts
    total = shown + held
    bandit, holdout = (won * held / total).sum(), (held_won * shown / total).sum()
    spread = ((shown * held * (won + held_won) - won * held_won * total) / total**2).sum()
    lift = None
    if min(bandit, holdout, spread) > 0:
        reach = math.exp(min(_radius(dispersion * spread / (bandit * holdout)), 20))  # Greenland and Robins' variance
        ratio = float(bandit / holdout)
        lift = Estimate(ratio - 1, ratio / reach - 1, ratio * reach - 1)
    return HoldoutLift(int(shown.sum()), int(won.sum()), int(held.sum()), int(held_won.sum()), lift)


def _radius(variance: float) -> float:
    """Robbins' normal-mixture confidence sequence, around an estimate with this variance."""
    information = _TYPICAL_LOG_LIFT**2 / variance
    return math.sqrt(variance * (1 + 1 / information) * math.log((1 + information) / _ALPHA**2))
