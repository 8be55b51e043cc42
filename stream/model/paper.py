"""The paper's model: independent weights with N(0, 1) priors, updated one outcome at a time."""

from typing import ClassVar

import numpy as np

from stream.arrays import Packed
from stream.experiment.features import Features
from stream.model.base import Early
from stream.model.evidence import TABLE_TOLERANCE, Evidence, absorb
from stream.model.information import Information
from stream.model.observations import Level, Observations
from stream.model.partition import WeightBlocks
from stream.model.pieces import most_rows, pieces
from stream.model.probit import filter_outcomes
from stream.model.quadratic import Quadratic
from stream.records.posterior import Posterior
from stream.records.trials import Trials

_ROWS = 8192  # coded at a time, which bounds the memory


class Paper:
    learns_early: ClassVar[bool] = False
    wants_probe: ClassVar[bool] = False

    def __init__(self, features: Features) -> None:
        self.unconverged, self.kept = 0, 1.0
        self._features = features
        self._mean = np.zeros(features.size)
        self._variance = np.ones(features.size)

    def learn(self, trials: Trials) -> None:
        for start in range(0, len(trials), step := min(_ROWS, most_rows(self._features))):
            rows = slice(start, start + step)
            active = self._features.active(trials.codes[rows])
            filter_outcomes(self._mean, self._variance, active, trials.conversions[rows] > 0)

    def fold(self, trials: Trials) -> None:
        for piece in pieces(self._features, trials):
            self._fold(Observations(self._features, piece))

    def _fold(self, observations: Observations) -> None:
        precision, prior = 1 / self._variance, np.ones(len(self._mean))
        information = Information.none(WeightBlocks.independent(self._features))._replace(alone=precision - 1)
        evidence = Evidence(information, precision * self._mean)
        observations.join_periods(self._mean, evidence.diagonal, Level.unknown(len(prior)), count_own_information=True)
        start = Quadratic(observations, np.r_[0, self._mean[1:]])
        fit, _, _, converged = absorb(evidence, start, start.weights, prior, lambda _: prior, TABLE_TOLERANCE)
        self.unconverged += not converged
        # The fit had a level for each run of periods and no bias. The bias is the one level that suits all rows.
        level = observations.overall(fit.mean, Level.unknown(len(prior)))
        self._mean, self._variance = np.r_[level.at(fit.mean), fit.mean[1:]], 1 / (precision + level.usage)

    def posterior(self, early: Early | None = None) -> Posterior:
        return Posterior(self._mean.astype(np.float32), np.sqrt(self._variance).astype(np.float32))

    def grow(self, features: Features) -> None:
        places = features.places_of(self._features)
        mean, variance = np.zeros(features.size), np.ones(features.size)
        mean[places], variance[places] = self._mean, self._variance
        self._features, self._mean, self._variance = features, mean, variance

    def state(self) -> dict[str, Packed]:
        return {"mean": Packed.of(self._mean), "variance": Packed.of(self._variance)}

    def restore(self, state: dict[str, Packed]) -> None:
        self._mean, self._variance = state["mean"].unpack(np.float64), state["variance"].unpack(np.float64)
