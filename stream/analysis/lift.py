"""Lift over the holdout, with an interval that holds however often one looks."""

import math

import numpy as np
from msgspec.structs import astuple, replace

from stream.analysis.intervals import radius
from stream.analysis.result import Estimate, HoldoutLift
from stream.arrays import Array, Floats
from stream.experiment.arm import Arm
from stream.records.trials import Trials


def holdout_lift(trials: Trials, dispersion: float) -> HoldoutLift | None:
    """Compares the arms within each period (Mantel and Haenszel), so a changed share or a sale cannot pose as lift."""
    counts = _by_arm(trials, trials.conversions)
    if not counts.size:
        return None
    shown, won, held, held_won = counts
    total = shown + held
    bandit, holdout = (won * held / total).sum(), (held_won * shown / total).sum()
    spread = ((shown * held * (won + held_won) - won * held_won * total) / total**2).sum()
    lift = earned = None
    if min(bandit, holdout, spread) > 0:
        reach = math.exp(min(radius(dispersion * spread / (bandit * holdout)), 20))  # Greenland and Robins' variance
        ratio = float(bandit / holdout)
        lift = Estimate(ratio - 1, ratio / reach - 1, ratio * reach - 1)
        earned = Estimate(*(float(won.sum()) * each / (1 + each) for each in astuple(lift)))
    return HoldoutLift(int(shown.sum()), int(won.sum()), int(held.sum()), int(held_won.sum()), lift, earned=earned)


def holdout_value_lift(counts: HoldoutLift, trials: Trials, squares: Floats, dispersion: float) -> HoldoutLift:
    """The same comparison in value. `squares` has each row's sum of squared values."""
    arms = _by_arm(trials, trials.values, np.abs(trials.values), squares)
    shown, value, size, squared = arms.reshape(2, 4, -1).swapaxes(0, 1)  # each by arm and period
    counts = replace(
        counts, lift=None, earned=None, bandit_value=float(value[0].sum()), holdout_value=float(value[1].sum())
    )
    if not size.any(axis=1).all():
        return counts
    weight = shown.prod(axis=0) / shown.sum(axis=0)
    share = weight / weight.sum() / shown  # of one trial in its arm's mean
    bandit, holdout = (share * value).sum(axis=1).tolist()
    # A small arm has often not had its large orders yet, so each is taken to be at least as uneven as both together.
    own, pooled = ((share**2 * each).sum(axis=1) for each in (squared, size * (squared.sum() / size.sum())))
    second_moment = np.maximum(own, pooled)
    variances = second_moment - (share**2 * shown).sum(axis=1) * (value.sum(axis=1) / shown.sum(axis=1)) ** 2
    of_bandit, of_holdout = (dispersion * np.maximum(variances, 1e-9 * second_moment)).tolist()
    relative = (of_bandit + of_holdout) / float((share * size).sum(axis=1).mean()) ** 2
    z_squared = radius(relative) ** 2 / relative
    gain, reach = bandit - holdout, math.sqrt(z_squared * (of_bandit + of_holdout))
    each = gain, gain - reach, gain + reach
    counts = replace(counts, gain=Estimate(*each), earned=Estimate(*(counts.bandit_impressions * x for x in each)))
    # Fieller's interval: the ratios r for which bandit − r × holdout cannot be told from zero.
    ratio, of_bandit, of_holdout = bandit / (holdout or math.inf), z_squared * of_bandit, z_squared * of_holdout
    if (room := holdout**2 - of_holdout) <= 0:
        return counts
    half = math.sqrt(of_bandit / room + of_holdout / room * bandit**2 / room)
    middle, sign = bandit * holdout / room, math.copysign(1, holdout)
    return replace(counts, lift=Estimate(sign * (ratio - 1), sign * (middle - 1) - half, sign * (middle - 1) + half))


def _by_arm(trials: Trials, *columns: Array) -> Floats:
    """Sums of impressions and of each column, for the bandit and then the holdout, in each period that had both."""
    periods, period = np.unique(trials.period, return_inverse=True)
    sums = np.array(
        [
            np.bincount(period, column * (trials.arm == arm), len(periods))
            for arm in (Arm.BANDIT, Arm.HOLDOUT)
            for column in (trials.impressions, *columns)
        ],
        np.float64,
    )
    return sums[:, (sums[0] > 0) & (sums[len(columns) + 1] > 0)]
