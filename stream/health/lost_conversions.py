"""Whether the conversions that reached no trial could be those of a variant that seems to be losing.

Conversions are lost if they match nothing, come too late or are rejected. Most shops have many that match nothing,
from buyers who never saw the page or who bought after the window. Those do no harm. The harm is done when they come
from one variant, as when it makes its buyers log in. Two things tell the cases apart:

1. How many there are. A variant lacks a certain number of conversions to draw level with the best of its slot. If
   fewer than that are lost, they cannot change the order.
2. When they came. Harmless ones come in proportion to all the traffic, and a variant's own in proportion to its
   traffic, which the bandit keeps moving. So the lost conversions of period t are taken to be Poisson, with a mean
   in proportion to (1 − f) × all traffic in t + f × the variant's traffic in t, each as a share of its total.

If f is proven to be above 0, and is large enough to matter, that is a fault. It is a doubt if the variant is clearly
behind and "nearly all" fits better than "none", or if its share of the traffic is fixed, so that nothing can tell.

A conversion that names no experiment may have matched in another group. So where other groups share the topics, "all
traffic" is whichever mix of this experiment's and theirs fits best, and those that could be theirs raise no doubt.
"""

import math
from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Flags, Floats, Ints
from stream.records.health import SEVERITIES, Severity

_SHARES = np.linspace(0, 0.98, 50)  # the values of f that are tried
_NEARLY_ALL = 0.9
_LEAST_LOST = 5
_LEAST_DOUBTED = 20  # fewer cannot show where they came from, however harmless they are
_LEAST_FIXED = 100  # a bandit has moved its traffic long before this many are lost
_LEAST_SHARE = 0.05  # of a variant's conversions; fewer do not matter, however close it is to the best
_MARGIN = 2  # what a variant lacks is only an estimate, so a proven loss of half as much is a fault
_ALPHA = 0.001
_AMPLE = 1.25  # for a doubt, the lost ones must do more than just bring the variant level
_CLEAR = 2.5  # standard errors
_FIXED_SPREAD = 0.05  # of a variant's share of the traffic, relative to its mean


class SettledCounts(NamedTuple):
    """Settled trials by period. `earned` is in value if the goal has one, and otherwise in conversions."""

    trials: Floats
    converted: Floats
    earned: Floats
    variant_trials: Floats  # with a column for each variant
    variant_earned: Floats


class OtherGroups(NamedTuple):
    impressions: Floats  # by period
    conversions: float  # the most of the lost ones that could be theirs


class Suspect(NamedTuple):
    level: Severity
    variant: int
    share: float  # of the lost conversions, that seem to be its own


def find_suspect(
    lost: Floats, outcomes: SettledCounts, slots: Ints, expected_share: float, other_groups: OtherGroups
) -> Suspect | None:
    """`slots` has each variant's slot. `expected_share` of all conversions is known to be lost for harmless reasons."""
    lost = np.where(outcomes.trials > 0, lost, 0)
    total, converted = lost.sum(), outcomes.converted.sum()
    if total < _LEAST_LOST or not converted:
        return None
    unexplained = total - converted * expected_share / (1 - expected_share)
    lacking, behind = _lacking(outcomes, slots)
    rivals = np.flatnonzero(lacking <= _MARGIN * total)
    periods = outcomes.trials > 0
    trials, doubted = outcomes.trials[periods], unexplained - other_groups.conversions
    harmless = _best_mix(lost[periods], trials, other_groups.impressions[periods], other_groups.conversions / total)
    suspects = []
    for variant in rivals.tolist():
        own = outcomes.variant_trials[periods, variant]
        fit = _Fit(lost[periods], harmless, own)
        if fit.is_proven(_ALPHA / len(slots)):
            enough = _MARGIN * min(fit.share * total, unexplained) >= lacking[variant]
            suspects.append(Suspect("fault" if enough else "warning", variant, fit.share))
        elif doubted >= lacking[variant]:
            could_overturn = behind[variant] and doubted >= max(_AMPLE * lacking[variant], _LEAST_DOUBTED)
            if _is_fixed(trials, own):
                is_doubt = could_overturn or total >= _LEAST_FIXED
            else:
                is_doubt = could_overturn and fit.favours_nearly_all
            if is_doubt:
                suspects.append(Suspect("doubt", variant, fit.share))
    return max(suspects, key=lambda each: (SEVERITIES.index(each.level), each.share), default=None)


def _lacking(outcomes: SettledCounts, slots: Ints) -> tuple[Floats, Flags]:
    """How many conversions each variant lacks to draw level, and whether it is clearly behind.

    That is infinite for a slot's best, and for one never shown. Each variant is compared with what all traffic earned
    in its periods, since rates and the split both move.
    """
    size = max(outcomes.earned.sum() / outcomes.converted.sum(), 1e-300)
    own = outcomes.variant_earned.sum(axis=0) / size
    usual = outcomes.earned / np.maximum(outcomes.trials, 1) @ outcomes.variant_trials / size
    ratio, surely = (each / np.maximum(usual, 1e-9) for each in (own, own - 2 * np.sqrt(np.abs(own) + 1)))
    lacking, behind = np.full(len(slots), np.inf), np.zeros(len(slots), np.bool_)
    for slot in np.unique(slots):
        variants = np.flatnonzero((slots == slot) & (usual > 0))
        if len(variants):
            best = variants[surely[variants].argmax()]
            level = ratio[best] * usual[variants]
            lacking[variants] = np.maximum(level - own[variants], np.maximum(_LEAST_SHARE * level, _LEAST_LOST))
            behind[variants] = level - own[variants] > _CLEAR * np.sqrt(
                np.abs(level) * (1 + usual[variants] / usual[best])
            )
            lacking[best] = np.inf
    return lacking, behind


def _best_mix(lost: Floats, trials: Floats, foreign: Floats, most_share: float) -> Floats:
    """The traffic that the lost conversions follow most closely, if at most this share of them follow `foreign`."""
    if not foreign.any():
        return trials
    mixes = _mixes(trials, foreign)[: _SHARES.searchsorted(most_share, "right")]
    best: Floats = mixes[(np.log(mixes) @ lost).argmax()]
    return best


def _mixes(one: Floats, other: Floats) -> Floats:
    """A row for each of `_SHARES`, in which `other` has that share of the total. Each row sums to 1."""
    mixes: Floats = np.outer(1 - _SHARES, one / one.sum()) + np.outer(_SHARES, other / other.sum())
    return mixes


def _is_fixed(trials: Floats, own: Floats) -> bool:
    """Whether a variant's share of the traffic hardly moves, beyond what chance does to it in each period."""
    share = own.sum() / trials.sum()
    variance = ((own - share * trials) ** 2 / trials - share * (1 - share)).sum() / trials.sum()
    return bool(variance < (_FIXED_SPREAD * share) ** 2)


class _Fit:
    """The likelihood of each f, for one variant."""

    def __init__(self, lost: Floats, harmless: Floats, own: Floats) -> None:
        means = lost.sum() * _mixes(harmless, own)
        self._gains: Array = np.log(means) @ lost
        self._gains -= self._gains[0]
        best = int(self._gains.argmax())
        self.share = float(_SHARES[best])
        self._residuals = (lost - means[best]) / np.sqrt(means[best])
        self._freedom = len(lost) - 2
        self.favours_nearly_all = bool(self._gains[_SHARES >= _NEARLY_ALL].max() > 0)

    def is_proven(self, alpha: float) -> bool:
        """Harmless ones have their own good days and seasons. So the gain must also stand out from the residuals."""
        if self._freedom < 1:
            return False
        gain, squares = float(self._gains.max()), float(self._residuals @ self._residuals) + 1e-9
        lagged = min(max(float(self._residuals[1:] @ self._residuals[:-1]) / squares, 0), 0.9)
        against_residuals = self._freedom / 2 * math.log1p(2 * gain / squares * (1 - lagged) / (1 + lagged))
        return min(gain, against_residuals) >= -math.log(alpha)
