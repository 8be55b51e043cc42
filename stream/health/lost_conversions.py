"""Whether the conversions that reached no trial could be those of a variant that seems to be losing.

Conversions are lost if they match nothing, come too late or are rejected. Most shops have many that match nothing,
from buyers who never saw the page or who bought after the window. Those do no harm. The harm is done when they come
from one variant, as when it makes its buyers log in. Two things tell the cases apart:

1. How many there are. A variant lacks a certain number of conversions to draw level with the best of its slot. If
   fewer than that are lost, they cannot change the order.
2. When they came. Harmless ones come in proportion to all the traffic, and a variant's own in proportion to its
   traffic, which the bandit keeps moving. So the lost conversions of period t are taken to be Poisson, with a mean
   in proportion to (1 − f) × all traffic in t + f × the variant's traffic in t, each as a share of its total.

If f is proven to be above 0, and is large enough to matter, that is a fault. If nearly all of them may still be the
variant's, as when the split has hardly moved, that is a doubt.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Floats, Ints
from stream.records.health import Level

_SHARES = np.linspace(0, 0.98, 50)  # the values of f that are tried
_NEARLY_ALL = 0.9
_LEAST_LOST = 30
_LEAST_SHARE = 0.05  # of a variant's conversions; fewer do not matter, however close it is to the best
_ALPHA = 0.001
_CLEARING_ODDS = 20


class Outcomes(NamedTuple):
    """Settled trials by period. `earned` is in value if the goal has one, and otherwise in conversions."""

    trials: Floats
    converted: Floats
    earned: Floats
    variant_trials: Floats  # with a column for each variant
    variant_earned: Floats


class Suspect(NamedTuple):
    level: Level
    variant: int
    share: float  # of the lost conversions, that seem to be its own


def find_suspect(lost: Floats, outcomes: Outcomes, slots: Ints, expected_share: float = 0.0) -> Suspect | None:
    """`slots` has each variant's slot. `expected_share` of all conversions is known to be lost for harmless reasons."""
    lost = np.where(outcomes.trials > 0, lost, 0)
    total, converted = lost.sum(), outcomes.converted.sum()
    if total < _LEAST_LOST or not converted:
        return None
    unexplained = total - converted * expected_share / (1 - expected_share)
    lacking = _lacking(outcomes, slots)
    rivals = np.flatnonzero(lacking <= total)
    periods = outcomes.trials > 0
    suspects = []
    for variant in rivals.tolist():
        fit = _Fit(lost[periods], outcomes.trials[periods], outcomes.variant_trials[periods, variant])
        matters = unexplained >= lacking[variant]
        if fit.is_proven(_ALPHA / len(slots)):
            enough = matters and 2 * fit.share * total >= lacking[variant]  # twice, since f is only an estimate
            suspects.append(Suspect("fault" if enough else "warning", variant, fit.share))
        elif matters and fit.may_be_nearly_all():
            suspects.append(Suspect("doubt", variant, fit.share))
    order: Sequence[Level] = ("warning", "doubt", "fault")
    return max(suspects, key=lambda each: (order.index(each.level), each.share), default=None)


def _lacking(outcomes: Outcomes, slots: Ints) -> Floats:
    """How many conversions each variant lacks to draw level. Infinite for a slot's best, and for one never shown.

    Each variant is compared with what all traffic earned in its periods, since rates and the split both move.
    """
    size = max(outcomes.earned.sum() / outcomes.converted.sum(), 1e-300)
    own = outcomes.variant_earned.sum(axis=0) / size
    usual = outcomes.earned / np.maximum(outcomes.trials, 1) @ outcomes.variant_trials / size
    ratio, surely = (each / np.maximum(usual, 1e-9) for each in (own, own - 2 * np.sqrt(own + 1)))
    lacking = np.full(len(slots), np.inf)
    for slot in np.unique(slots):
        variants = np.flatnonzero((slots == slot) & (usual > 0))
        if len(variants):
            best = variants[surely[variants].argmax()]
            level = ratio[best] * usual[variants]
            lacking[variants] = np.maximum(level - own[variants], np.maximum(_LEAST_SHARE * level, _LEAST_LOST))
            lacking[best] = np.inf
    return lacking


class _Fit:
    """The likelihood of each f, for one variant."""

    def __init__(self, lost: Floats, trials: Floats, own: Floats) -> None:
        means = lost.sum() * (np.outer(1 - _SHARES, trials / trials.sum()) + np.outer(_SHARES, own / own.sum()))
        self._gains: Array = np.log(means) @ lost
        self._gains -= self._gains[0]
        best = int(self._gains.argmax())
        self.share = float(_SHARES[best])
        self._residuals = (lost - means[best]) / np.sqrt(means[best])
        self._freedom = len(lost) - 2

    def is_proven(self, alpha: float) -> bool:
        """Harmless ones have their own good days and seasons. So the gain must also stand out from the residuals."""
        if self._freedom < 1:
            return False
        gain, squares = float(self._gains.max()), float(self._residuals @ self._residuals) + 1e-9
        lagged = min(max(float(self._residuals[1:] @ self._residuals[:-1]) / squares, 0), 0.9)
        against_residuals = self._freedom / 2 * math.log1p(2 * gain / squares * (1 - lagged) / (1 + lagged))
        return min(gain, against_residuals) >= -math.log(alpha)

    def may_be_nearly_all(self) -> bool:
        spread = max(1.0, float(self._residuals @ self._residuals) / max(self._freedom, 1))
        return bool(self._gains[_SHARES >= _NEARLY_ALL].max() / spread > -math.log(_CLEARING_ODDS))
