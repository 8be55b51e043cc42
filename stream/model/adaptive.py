"""The default model: learned priors, a base rate free to move, and forgetting when predictions fail.

Settled outcomes wait until they fill a step, and steps end at fixed counts, so the state does not depend on how
they were split into calls. A snapshot takes one more step, on a copy, with the waiting and the open trials.
"""

from typing import ClassVar

import numpy as np

from stream.arrays import Array, Codes, Flags, Ints, Packed
from stream.experiment.features import Features
from stream.model import probit
from stream.model.base import Early
from stream.model.learned_priors import LearnedPriors
from stream.model.partition import MOST_JOINT_WEIGHTS
from stream.model.pieces import earliest, most_rows, period_labels, pieces
from stream.model.regression import Regression, RegressionEstimate
from stream.records.posterior import Posterior
from stream.records.trials import Trials

PERIOD = 1024  # outcomes that always share a base rate
_LONGEST_STEP = 8  # periods; until it is that long, a step is about an eighth of all the periods so far
# Most of the cost of a large page's step is fixed. So once it is this old, it takes longer steps if they fill quickly.
_BUSY_AGE, _BUSY_STEP = 256, 32  # periods
_BUSY_PERIOD_MS = 20_000


class Adaptive:
    learns_early: ClassVar[bool] = True

    def __init__(self, features: Features, priors: LearnedPriors | None = None, room: float = 1.0) -> None:
        self._features, self._regression = features, Regression(features, probit.fit_levels, priors, room)
        self._codes: Codes = np.zeros((0, len(features.catalog.columns)), np.uint16)
        self._converted: Flags = np.zeros(0, np.bool_)
        self._starts_ms: Ints = np.zeros(0, np.int64)  # the time of each waiting period's first trial
        self.kept = 1.0

    @property
    def unconverged(self) -> int:
        return self._regression.unconverged

    @property
    def mean_score(self) -> float:
        return self._regression.mean_score

    @property
    def wants_probe(self) -> bool:
        return self._regression.wants_probe

    def learn(self, trials: Trials) -> None:
        self.kept = 1.0
        codes = np.concatenate([self._codes, trials.codes])
        converted = np.concatenate([self._converted, trials.conversions > 0])
        self._starts_ms = np.r_[self._starts_ms, trials.time_ms[-len(self._codes) % PERIOD :: PERIOD]]
        while len(codes) >= (step := PERIOD * (periods := self._next_step())):
            self.kept *= self._regression.step(_in_periods(codes[:step], converted[:step]), periods)
            codes, converted, self._starts_ms = codes[step:], converted[step:], self._starts_ms[periods:]
        self._codes, self._converted = codes.copy(), converted.copy()

    def fold(self, trials: Trials) -> None:
        for piece in pieces(self._features, trials):
            self._regression.fold(piece)

    def posterior(self, early: Early | None = None) -> Posterior:
        return self.estimate(None if early is None else early.cells()).published()

    def estimate(self, cells: Trials | None) -> RegressionEstimate:
        """Having also seen these of `Early.cells`."""
        rows = _in_periods(self._codes, self._converted)
        settled = len(rows)
        if cells is not None and len(cells):
            after_settled = max(_LONGEST_STEP, len(self._starts_ms))
            period = cells.time_ms - cells.time_ms.min() + after_settled
            later = Trials.counted(period, cells.codes, cells.impressions, cells.conversions)
            rows = Trials.concatenated([rows, earliest(self._features, later.summed())])
        return self._regression.estimate(rows, some_open=len(rows) > settled)

    def forget(self, kept: float) -> None:
        self._regression.forget(kept)

    def grow(self, features: Features) -> None:
        self._regression.grow(features)
        self._features, self._codes = features, features.catalog.padded(self._codes)

    def state(self) -> dict[str, Packed]:
        waiting: dict[str, Array] = {"codes": self._codes, "converted": self._converted, "starts_ms": self._starts_ms}
        return self._regression.state() | {name: Packed.of(array) for name, array in waiting.items()}

    def restore(self, state: dict[str, Packed]) -> None:
        self._regression.restore(state)
        self._codes, self._converted = state["codes"].unpack(np.uint16), state["converted"].unpack(np.bool_)
        undated = np.zeros(-(-len(self._codes) // PERIOD), np.int64)  # in a checkpoint of 0.1.0
        self._starts_ms = state["starts_ms"].unpack(np.int64) if "starts_ms" in state else undated

    def _next_step(self) -> int:
        """How many periods it takes."""
        age, starts_ms = self._regression.periods, self._starts_ms[:_LONGEST_STEP]
        is_busy = len(starts_ms) > 1 and np.diff(starts_ms).mean() < _BUSY_PERIOD_MS
        is_long = is_busy and age >= _BUSY_AGE and self._features.size > MOST_JOINT_WEIGHTS and not self.wants_probe
        periods = _BUSY_STEP if is_long else min(_LONGEST_STEP, 1 + age // _LONGEST_STEP)
        return min(periods, most_rows(self._features) // PERIOD)


def _in_periods(codes: Codes, converted: Flags) -> Trials:
    """Single trials summed in periods of `PERIOD`."""
    period = period_labels(len(codes), PERIOD)
    return Trials.counted(period, codes, np.ones(len(codes), np.int64), converted).summed()
