"""Whether variants' effects changed during the experiment, and when.

The times tried are whole days back from the end, so that a taste that follows the hour of the day is no change.
"""

import math
from functools import cached_property

import numpy as np
from scipy.special import expit, softmax

from stream.analysis.change_evidence import ChangeEvidence
from stream.analysis.joint import Joint, JointDraws
from stream.arrays import Ints
from stream.experiment.durations import DAY_MS

_CONVINCING_BAYES_FACTOR = 30.0
_USUAL_DOUBT = 0.45  # data can seldom rule out a change on its last day
_MAX_TIMES = 40  # at which a change is tried
_WEEK = 7  # days
_SURE = 0.95  # that the trials which are kept came after the change
_KINDS_DRAWN = 20  # a kind of change is a time, a set of weights and a size


class ChangeTest:
    def __init__(self, joint: Joint, labels_in_order: bool) -> None:
        self._joint, self._order = joint, np.argsort(in_time_order(joint.outcomes.starts))
        self._times = times = joint.outcomes.starts[self._order]
        # A change can come before any dated period, or labelled one if their order is known.
        self._possible = possible = np.flatnonzero((times[1:] > 0) | (labels_in_order and times[-1] < 0)) + 1
        self._cuts = _evenly(possible)
        days = (times[-1] - times[possible[0]]) // DAY_MS if len(possible) else 0
        if days >= 3:
            back = np.arange(1, days + 2, -(-days // _MAX_TIMES))
            self._cuts = np.intersect1d(np.searchsorted(times, times[-1] - back * DAY_MS, "right"), possible)
        self._evidence = ChangeEvidence(joint, self._order, self._cuts) if len(self._cuts) else None
        if self._evidence and _WEEK <= days <= _MAX_TIMES and self._is_weekly(self._evidence):
            self._evidence = None
        self.log_bayes_factor = (
            float(np.logaddexp.reduce(self._evidence.log_weights, axis=None)) if self._evidence else -math.inf
        )

    def _is_weekly(self, evidence: ChangeEvidence) -> bool:
        """Whether the likeliest change is under a week old, and the same weekdays of earlier weeks were like it.

        In a longer experiment such jumps are so many that they widen the test enough.
        """
        ends = self._times[np.r_[self._cuts, len(self._times)] - 1]
        back = (self._times[-1] - ends + DAY_MS // 2) // DAY_MS  # for each span, whole days from the end
        late = np.arange(len(back)) > softmax(evidence.log_weights).sum(axis=(1, 2, 3)).argmax()
        alike = ~late & np.isin(back % _WEEK, back[late])
        return bool(alike.any() and not (late | alike).all() and evidence.came_before(late, alike))

    @cached_property
    def since(self) -> int | None:
        """If the evidence is convincing, the first of the trials' periods that came after the change."""
        if self._evidence is None or self.log_bayes_factor < math.log(_CONVINCING_BAYES_FACTOR):
            return None
        edges = np.r_[0, self._cuts, len(self._times)][_last_likely(self._evidence) :]
        fine = _evenly(self._possible[(edges[0] < self._possible) & (self._possible < edges[2])])
        return int(self._times[fine[_last_likely(ChangeEvidence(self._joint, self._order, fine))]])

    @property
    def chance(self) -> float:
        """How far a change is allowed for: its chance at even prior odds, less the doubt that always remains."""
        return max(0.0, (float(expit(self.log_bayes_factor)) - _USUAL_DOUBT) / (1 - _USUAL_DOUBT))

    def draws(self) -> JointDraws:
        """The fit's draws of what holds now: in the share `chance` of them, effects have changed."""
        draws, rng = self._joint.draws, np.random.default_rng(0)
        each = round(self.chance * len(draws.base_shift)) // _KINDS_DRAWN
        if self._evidence is None or not each:
            return draws
        weights, base_shift = draws.weights.copy(), draws.base_shift.copy()
        cumulative = np.cumsum(softmax(self._evidence.log_weights.ravel()))
        kinds = np.searchsorted(cumulative, (np.arange(_KINDS_DRAWN) + 0.5) / _KINDS_DRAWN)
        for kind, chosen in zip(kinds.tolist(), rng.choice(len(base_shift), (_KINDS_DRAWN, each), False), strict=True):
            to_weights, to_bases = self._evidence.draws(kind, each, rng)
            weights[:, chosen] += to_weights
            base_shift[chosen] += to_bases
        return JointDraws(weights, base_shift, draws.base)


def in_time_order(periods: Ints) -> Ints:
    """Keys to sort periods by. Labels are numbered -1, -2, ..., and imports without dates come before all dates."""
    return np.where(periods < 0, -periods - 2**40, periods)


def _evenly(times: Ints) -> Ints:
    return times[:: max(1, -(-len(times) // _MAX_TIMES))]


def _last_likely(evidence: ChangeEvidence) -> int:
    return int(np.searchsorted(np.cumsum(softmax(evidence.log_weights).sum(axis=(1, 2, 3))), _SURE))
