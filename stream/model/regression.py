"""One set of weights, learned step by step: learned priors, a base level free to move, and forgetting after a change.

It works for any likelihood. Rows are `Trials` whose `time_ms` labels their period.
"""

import copy
from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Floats, Packed
from stream.experiment.features import Features
from stream.grouping import sums
from stream.model.change_detector import ChangeDetector
from stream.model.evidence import STREAM_TOLERANCE, TABLE_TOLERANCE, Evidence, Fit, absorb
from stream.model.exploration import PAIR_WIDTH, widths
from stream.model.information import Information
from stream.model.learned_priors import LearnedPriors
from stream.model.linear_algebra import column_squares
from stream.model.observations import FitLevels, Level, LevelRuns, Observations
from stream.model.partition import WeightBlocks
from stream.model.quadratic import Quadratic
from stream.model.spread import context_width, independent_variances, joint_factor
from stream.records.posterior import Posterior, triangle_of
from stream.records.trials import Trials

_WARM_UP = 48  # periods before a fall in the base rate can start a probe
_LEVEL_MEMORY = 50_000.0  # information; the base rate is then known to about 1%


class Belief(NamedTuple):
    evidence: Evidence
    prior: Floats  # each coefficient's prior variance
    coefficients: Floats
    mean: Floats  # of the weights. Entry 0 is not used: the levels take the place of the bias
    recent: Level  # the base rate since it last moved
    overall: Level  # its long-run average, for reporting rates
    seen: float  # all the information taken in and not forgotten

    def rounded(self) -> "Belief":
        """To the precision that is stored, so that a restart changes nothing."""
        return self._replace(evidence=self.evidence.rounded(self.mean))

    def faded(self, kept: float, recent: Level) -> "Belief":
        overall = self.overall.capped(max(1.0, self.overall.usage[0] * kept))
        evidence = self.evidence.scaled(kept)
        return self._replace(evidence=evidence, recent=recent, overall=overall, seen=self.seen * kept).rounded()


class RegressionEstimate(NamedTuple):
    """All that goes into a snapshot."""

    belief: Belief
    fit: Fit
    unexplained: Floats | float = 1.0  # on a large page, the share of each weight's variance that signals leave

    @property
    def decade(self) -> float:
        """log10 of the information per weight."""
        return float(np.log10(1 + self.belief.seen / len(self.fit.mean)))

    def widened(self, variances: Floats) -> "RegressionEstimate":
        """With these added to the prior's."""
        if not variances.any():
            return self
        return self._replace(fit=Fit.of(self.fit.evidence, self.fit.coefficients.prior + variances))

    def published(self) -> Posterior:
        """Puts the long-run base rate in as the bias."""
        fit, overall = self.fit, self.belief.overall
        usage, partition = overall.usage, fit.evidence.information.partition
        if partition.is_joint:
            exact = joint_factor(fit.coefficients, partition).copy()
            # bias = mean score − Σ share·weight, so its error is correlated with theirs
            exact[0] = -np.einsum("ij,i->j", exact[1:], usage[1:] / usage[0])
            exact[0, 0] = usage[0] ** -0.5
            triangle, variance = triangle_of(exact), column_squares(exact.T)
        else:
            triangle, variance = np.zeros(0, np.float32), independent_variances(fit) * self.unexplained
            variance[0] = 1 / usage[0]
        mean = np.r_[overall.at(fit.mean), fit.mean[1:]].astype(np.float32)
        sd, spread = np.sqrt(variance).astype(np.float32), widths(self.belief.seen, partition.variants)
        return Posterior(mean, sd, triangle, spread, PAIR_WIDTH, context_width=context_width(fit, usage, self.decade))


class Regression:
    def __init__(
        self,
        features: Features,
        likelihood: FitLevels,
        priors: LearnedPriors | None = None,
        room: float = 1.0,
        *,
        probes_falls: bool = False,
    ) -> None:
        """`room` is as for `WeightBlocks.of`. With `probes_falls`, a fall of the base level also asks for a probe."""
        self._probes_falls = probes_falls
        size, self.unconverged, self._room = features.size, 0, room
        self.periods = 0  # learned from since the start or the last change
        self._features, self._likelihood, self._priors = features, likelihood, priors or LearnedPriors(features)
        evidence, prior = Evidence.none(WeightBlocks.of(features, room)), self._priors.start()
        zeros, unknown = np.zeros(size), Level.unknown(size)
        self._belief = Belief(evidence, prior, zeros, zeros, unknown, unknown, 0.0)
        self._detector = ChangeDetector.fresh(size)

    @property
    def mean_score(self) -> float:
        """Of the rows learned from, in the long run."""
        return self._belief.overall.mean_score

    @property
    def wants_probe(self) -> bool:
        return self._detector.probing > 0

    def runs(self, rows: Trials, *, of_table: bool = False) -> LevelRuns:
        """Which of these rows share a level. The other methods work this out unless they are given it."""
        old, observations = self._belief, Observations(self._features, rows, self._likelihood)
        before = Level.unknown(self._features.size) if of_table else old.recent
        return observations.join_periods(old.mean, old.evidence.diagonal, before, count_own_information=of_table)

    def step(self, rows: Trials, periods: int, runs: LevelRuns | None = None) -> float:
        """Takes the next settled rows, which count as this many periods.

        Returns the share of the earlier evidence that it kept, which is 1 unless it noticed a change.
        """
        self.periods += periods
        old = self._belief
        belief, fit, quadratic = self._updated(old, rows, runs, STREAM_TOLERANCE, count_own_information=False)
        self._detector, kept = self._detector.after(
            quadratic, fit, self._features, self.periods > _WARM_UP, self._probes_falls
        )
        if kept < 1:  # the weights have changed, so take the step again from less evidence
            self.periods = int(self.periods * kept)
            faded = old.faded(kept, Level.unknown(len(old.mean), quadratic.observations.guess))
            belief, _, _ = self._updated(faded, rows, runs, STREAM_TOLERANCE, count_own_information=False)
        self._belief = belief.rounded()
        return kept

    def forget(self, kept: float) -> None:
        """Keeps this share of the evidence, after a change that was noticed elsewhere."""
        size, old = self._features.size, self._belief
        self._belief = old.faded(kept, Level.unknown(size, old.recent.at(old.mean)))
        self._detector, self.periods = ChangeDetector.fresh(size), int(self.periods * kept)

    def fold(self, rows: Trials, runs: LevelRuns | None = None) -> None:
        """Takes rows of a table. A past test shares no level with live traffic, before it or after."""
        apart = self._belief._replace(recent=Level.unknown(self._features.size))
        belief, _, _ = self._updated(apart, rows, runs, TABLE_TOLERANCE, count_own_information=True)
        self._belief = belief._replace(recent=self._belief.recent).rounded()

    def estimate(self, rows: Trials, runs: LevelRuns | None = None, *, some_open: bool = False) -> RegressionEstimate:
        """Having also seen these rows, which it does not keep."""
        if not len(rows):
            return RegressionEstimate(self._belief, Fit.of(self._belief.evidence, self._belief.prior))
        belief, fit, _ = self._updated(self._belief, rows, runs, STREAM_TOLERANCE, count_own_information=some_open)
        return RegressionEstimate(belief, fit)

    def rescaled(self, factor: float) -> "Regression":
        """A copy that has learned from outcomes `factor` times as large. Only for the Gaussian likelihood."""
        new, old, detector = copy.copy(self), self._belief, self._detector
        evidence = old.evidence._replace(shift=old.evidence.shift * factor)
        recent, overall = (level._replace(total=level.total * factor) for level in (old.recent, old.overall))
        new._belief = Belief(
            evidence, old.prior, old.coefficients * factor, old.mean * factor, recent, overall, old.seen
        )
        new._detector = detector._replace(
            errors=detector.errors * factor, levels=detector.levels * factor, floors=detector.floors * factor
        )
        return new

    def grow(self, features: Features) -> None:
        places, old = features.places_of(self._features), self._belief

        def moved(values: Floats) -> Floats:
            return sums(places, values, features.size)

        self._features, self._priors = features, self._priors.grown(features, moved(old.mean))
        prior = self._priors.start()
        prior[places] = old.prior
        evidence = old.evidence.moved(places, WeightBlocks.of(features, self._room), old.mean)
        recent, overall = (Level(moved(level.usage), level.total) for level in (old.recent, old.overall))
        self._belief = Belief(
            evidence, prior, moved(old.coefficients), moved(old.mean), recent, overall, old.seen
        ).rounded()
        self._detector = ChangeDetector.fresh(features.size)

    def state(self) -> dict[str, Packed]:
        (evidence, prior, coefficients, mean, recent, overall, seen), detector = self._belief, self._detector
        vectors = [evidence.shift, prior, mean, recent.usage, overall.usage, detector.errors, detector.information]
        arrays: dict[str, Array] = {
            "vectors": np.array(vectors),
            "own": self._priors.own,
            "numbers": np.array([recent.total, overall.total, seen, self.periods, detector.probing]),
            "watch": np.array([detector.cusums, detector.levels, detector.floors]),
        }
        if not np.array_equal(coefficients, mean):
            arrays["coefficients"] = coefficients
        return evidence.information.state() | {name: Packed.of(array) for name, array in arrays.items()}

    def restore(self, state: dict[str, Packed]) -> None:
        shift, prior, mean, recent, overall, errors, error_information = state["vectors"].unpack(np.float64)
        recent_total, overall_total, seen, periods, probing = state["numbers"].unpack(np.float64).tolist()
        evidence = Evidence(Information.restored(state, self._features), shift)
        partition = WeightBlocks.of(self._features, self._room)
        if not np.array_equal(evidence.information.partition.labels, partition.labels):  # stored by an earlier version
            evidence = evidence.moved(np.arange(len(mean)), partition, mean).rounded(mean)
        coefficients = state["coefficients"].unpack(np.float64) if "coefficients" in state else mean
        levels = Level(recent, recent_total), Level(overall, overall_total)
        self._belief = Belief(evidence, prior, coefficients, mean, *levels, seen)
        self._priors = self._priors.with_own(state["own"].unpack(np.float64))
        cusums, smoothed, floors = state["watch"].unpack(np.float64)
        self._detector = ChangeDetector(errors, error_information, cusums, smoothed, floors, int(probing))
        self.periods = int(periods)

    def _updated(
        self, old: Belief, rows: Trials, runs: LevelRuns | None, tolerance: float, *, count_own_information: bool
    ) -> tuple[Belief, Fit, Quadratic]:
        observations = Observations(self._features, rows, self._likelihood)
        if runs is None:
            observations.join_periods(old.mean, old.evidence.diagonal, old.recent, count_own_information)
        else:
            observations.join_as(runs, old.mean, old.recent)
        start = Quadratic(observations, old.mean)
        fit, quadratic, prior, converged = absorb(
            old.evidence, start, old.coefficients, old.prior, self._priors.learn, tolerance
        )
        self.unconverged += not converged
        overall = observations.overall(fit.mean, old.overall).capped(_LEVEL_MEMORY)
        seen = old.seen + quadratic.information
        belief = Belief(fit.evidence, prior, fit.coefficients.mean, fit.mean, quadratic.last_level, overall, seen)
        return belief, fit, quadratic
