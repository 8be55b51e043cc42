"""Noticing that the true weights have changed.

Two alternatives to the current weights are tested: moving them the way that recent prediction errors point, and
shrinking them towards zero. For each, every step of the model gives a log-likelihood ratio against the current
weights. The ratios are summed, and the sum is reset whenever it falls below zero (Page's CUSUM). A large sum is an
alarm, and the model then forgets part of its evidence.

Late in an experiment almost all traffic sees one layout, which says little about the others. So when a sum is halfway
to the alarm, the model asks for a probe of two steps (see learn/reactor.py). The learner itself watches for a fall in
the rate of conversions. For amounts it does not, so their model also asks when their level is the lowest of late.
"""

from typing import NamedTuple

import numpy as np

from stream.arrays import Flags, Floats
from stream.experiment.features import Features, Group
from stream.model.evidence import Fit
from stream.model.quadratic import Quadratic

_ALARM = 8.0  # nats
_DECAY = 0.85  # of the recent errors, for each step
_CHANGE_SD = 0.1  # how far a weight is expected to move, in probits
# The alternatives go only this share of the way. Recent errors overstate a change, since one variant's gain also
# shows as the others' loss, and effects seldom vanish entirely.
_DAMPING = 0.6
_KEPT = 4.0  # an alarm scales the evidence down until the alternative is only this many squared standard errors away
_CLEAR = 25.0  # squared standard errors, summed over a term's weights after the prior has shrunk them
_PROBE_AT = 4.0  # nats
_SMOOTHING = np.array([1, 0.25])  # two moving averages of the base rate: one for sudden falls, one for small ones
_FLOOR_DECAY = 0.02  # for each step: slow enough that last night's low is remembered
_FALL = 3.0  # standard errors
_PROBE_STEPS = 2
_ENOUGH_CONTRAST = 8.0  # no probe is needed if one step alone measures the effects to this many squared standard errors


class ChangeDetector(NamedTuple):
    errors: Floats  # the decayed sum of recent steps' gradients
    information: Floats  # the same sum of their information, for each weight
    cusums: Floats  # the CUSUM of each alternative
    levels: Floats  # the base rate's moving averages, in probits; 0 before the first step
    floors: Floats  # the lowest that each has been lately
    probing: int  # steps left of a probe

    @classmethod
    def fresh(cls, size: int) -> "ChangeDetector":
        return cls(np.zeros(size), np.zeros(size), np.zeros(2), np.zeros(2), np.full(2, np.inf), 0)

    def after(
        self, step: Quadratic, fit: Fit, features: Features, mature: bool, probes_falls: bool
    ) -> tuple["ChangeDetector", float]:
        """The detector after one more step, and the share of the evidence to keep, which is 1 unless it alarms.

        `fit` already includes the step. Until the model is `mature`, its estimate of the base rate moves as it learns
        the weights, so no probe is started.
        """
        # Outside a probe, use the errors that remain after the fit. The errors before it are large whenever a layout
        # is tried for the first time, which is no change.
        errors = step.gradient if self.probing else step.gradient - step.times(fit.mean - step.weights)
        tested = np.isin(features.group_of, [Group.VARIANT, Group.VARIANT_CONTEXT])
        suggested = tested * self.errors / (self.information + _CHANGE_SD**-2)
        corrections = _DAMPING * suggested, -_DAMPING * step.weights * _established(fit, features)
        gains = [(correction * errors).sum() - step.square(correction) / 2 for correction in corrections]
        cusums = np.maximum(self.cusums + gains, 0)
        if cusums.max() > _ALARM:
            surprise = fit.evidence.square(corrections[cusums.argmax()])
            return ChangeDetector.fresh(len(errors)), _KEPT / max(surprise, 2 * _KEPT)

        started = np.isfinite(self.floors)
        levels = self.levels + np.where(self.levels == 0, 1, _SMOOTHING) * (step.observations.guess - self.levels)
        error = np.sqrt(_SMOOTHING / (2 - _SMOOTHING) / (step.information + 1))
        fell = started & (levels < self.floors - _FALL * error)
        risen = self.floors * (1 - _FLOOR_DECAY) + levels * _FLOOR_DECAY
        floors = np.where(started, np.minimum(levels + error, risen), levels - error)
        suspect = mature and ((probes_falls and fell.any()) or self.cusums.max() < _PROBE_AT <= cusums.max())
        probing = _PROBE_STEPS if suspect and step.square(step.weights) < _ENOUGH_CONTRAST else max(self.probing - 1, 0)
        recent = self.errors * _DECAY + errors, self.information * _DECAY + step.diagonal()
        return ChangeDetector(*recent, cusums, levels, floors if mature else self.floors, probing), 1.0


def _established(fit: Fit, features: Features) -> Flags:
    """The weights that the second alternative shrinks. On a large page, a context's term must have a clear effect.

    Thousands of weights that do not matter each fit a little noise. Together they predict worse than zeros would,
    though nothing has changed.
    """
    if fit.evidence.information.partition.is_joint:
        return np.ones(features.size, np.bool_)
    squares = np.bincount(features.term_of, fit.mean**2 * fit.evidence.diagonal)
    established: Flags = (squares > _CLEAR)[features.term_of] | (features.group_of <= Group.PAIR)
    return established
