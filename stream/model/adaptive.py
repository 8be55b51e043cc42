"""The default model: learned priors, a base rate free to move, and forgetting when predictions fail.

Settled outcomes wait until they fill a step, and steps end at fixed counts, so the state does not depend on how
they were split into calls. A snapshot takes one more step, on a copy, with the waiting and the open trials.
"""

from typing import ClassVar, NamedTuple

import numpy as np

from stream.arrays import Array, Codes, Flags, Floats, Packed
from stream.experiment.features import Features, Group
from stream.model.base import Early
from stream.model.change import ChangeDetector
from stream.model.evidence import STREAM_TOLERANCE, TABLE_TOLERANCE, Evidence, Fit, absorb
from stream.model.observations import Level, Observations
from stream.model.pieces import earliest, most_rows, pieces
from stream.model.priors import Priors
from stream.model.quadratic import Quadratic
from stream.model.serving import WIDTHS, with_probe
from stream.records.posterior import Posterior
from stream.records.trials import Trials

_MOST_JOINT_WEIGHTS = 320  # beyond this a draw with correlations is too slow, and their matrix too large
_PERIOD = 1024  # outcomes that always share a base rate
_LONGEST_STEP = 8  # periods
_WARM_UP = 48  # periods before a fall in the base rate can start a probe
_LEVEL_MEMORY = 50_000.0  # information; the base rate is then known to about 1%
# A draw's spread as a multiple of the posterior's (second list), by log10 of the information per weight (first list).
# Early on, plain Thompson sampling explores more than pays. Later, wide draws are cheap and dislodge a wrong leader.
_WIDTH_BY_DECADE = ([1.5, 3.0, 4.0], [0.7, 0.82, 1.2])
_PAIR_WIDTH = 0.78  # pairs are many, and trying them all costs more than it finds


class Belief(NamedTuple):
    evidence: Evidence
    prior: Floats  # each weight's prior variance
    mean: Floats  # entry 0 is not used: the levels take the place of the bias
    recent: Level  # the base rate since it last moved
    overall: Level  # its long-run average, for reporting rates
    seen: float  # all the information taken in and not forgotten


class Adaptive:
    learns_early: ClassVar[bool] = True

    def __init__(self, features: Features) -> None:
        size, self.unconverged = features.size, 0
        self._features, self._priors = features, Priors(features, np.zeros(size))
        evidence, prior = Evidence.none(size, size <= _MOST_JOINT_WEIGHTS), self._priors.start()
        self._belief = Belief(evidence, prior, np.zeros(size), Level.unknown(size), Level.unknown(size), 0.0)
        self._detector = ChangeDetector.fresh(size)
        self._periods = 0  # learned from since the start or the last change
        self._codes: Codes = np.zeros((0, len(features.catalog.columns)), np.uint16)
        self._converted: Flags = np.zeros(0, np.bool_)

    def learn(self, trials: Trials) -> None:
        codes = np.concatenate([self._codes, trials.codes])
        converted = np.concatenate([self._converted, trials.conversions > 0])
        longest = min(_LONGEST_STEP, most_rows(self._features) // _PERIOD)
        while len(codes) >= (step := _PERIOD * min(longest, 1 + self._periods // _LONGEST_STEP)):
            self._periods += step // _PERIOD
            self._step(_in_periods(codes[:step], converted[:step]))
            codes, converted = codes[step:], converted[step:]
        self._codes, self._converted = codes.copy(), converted.copy()

    def fold(self, trials: Trials) -> None:
        for piece in pieces(self._features, trials):
            # A past test shares no base rate with live traffic, before it or after.
            apart = self._belief._replace(recent=Level.unknown(self._features.size))
            belief, _, _ = self._updated(apart, piece, TABLE_TOLERANCE, count_own_information=True)
            self._belief = belief._replace(recent=self._belief.recent)

    def posterior(self, early: Early | None = None) -> Posterior:
        rows = _in_periods(self._codes, self._converted)
        settled = len(rows)
        if early is not None and len(cells := early.cells()):
            period = cells.time_ms - cells.time_ms.min() + _LONGEST_STEP  # after those of the settled trials
            later = Trials.counted(period, cells.codes, cells.impressions, cells.conversions)
            rows = Trials.concatenated([rows, earliest(self._features, later.summed())])
        if not len(rows):
            return _published(self._belief, Fit.of(self._belief.evidence, self._belief.prior), self._detector)
        belief, fit, _ = self._updated(self._belief, rows, STREAM_TOLERANCE, count_own_information=len(rows) > settled)
        return _published(belief, fit, self._detector)

    def grow(self, features: Features) -> None:
        places, old = features.places_of(self._features), self._belief

        def moved(values: Floats) -> Floats:
            return np.bincount(places, values, features.size).astype(np.float64)

        self._features, self._priors = features, self._priors.grown(features, moved(old.mean))
        prior = self._priors.start()
        prior[places] = old.prior
        evidence = old.evidence.moved(places, features.size, features.size <= _MOST_JOINT_WEIGHTS, old.mean, old.prior)
        recent, overall = (Level(moved(level.usage), level.total) for level in (old.recent, old.overall))
        self._belief = Belief(evidence, prior, moved(old.mean), recent, overall, old.seen)
        self._detector = ChangeDetector.fresh(features.size)
        self._codes = features.catalog.padded(self._codes)

    def state(self) -> dict[str, Packed]:
        (evidence, prior, mean, recent, overall, seen), detector = self._belief, self._detector
        vectors = [evidence.shift, prior, mean, recent.usage, overall.usage, detector.errors, detector.information]
        arrays: dict[str, Array] = {
            "information": evidence.information[np.tri(len(mean), dtype=np.bool_) if evidence.joint else slice(None)],
            "vectors": np.array(vectors),
            "own": self._priors.own,
            "numbers": np.array([recent.total, overall.total, seen, self._periods, detector.probing]),
            "watch": np.array([detector.sums, detector.levels, detector.floors]),
            "codes": self._codes,
            "converted": self._converted,
        }
        return {name: Packed.of(array) for name, array in arrays.items()}

    def restore(self, state: dict[str, Packed]) -> None:
        shift, prior, mean, recent, overall, errors, error_information = state["vectors"].unpack(np.float64)
        recent_total, overall_total, seen, periods, probing = state["numbers"].unpack(np.float64).tolist()
        information = state["information"].unpack(np.float64)
        if len(mean) <= _MOST_JOINT_WEIGHTS:
            triangle, lower, information = information, np.tri(len(mean), dtype=np.bool_), np.empty((len(mean),) * 2)
            information[lower] = information.T[lower] = triangle
        levels = Level(recent, recent_total), Level(overall, overall_total)
        self._belief = Belief(Evidence(information, shift), prior, mean, *levels, seen)
        self._priors = Priors(self._features, state["own"].unpack(np.float64))
        sums, smoothed, floors = state["watch"].unpack(np.float64)
        self._detector = ChangeDetector(errors, error_information, sums, smoothed, floors, int(probing))
        self._periods = int(periods)
        self._codes, self._converted = state["codes"].unpack(np.uint16), state["converted"].unpack(np.bool_)

    def _step(self, rows: Trials) -> None:
        old = self._belief
        belief, fit, quadratic = self._updated(old, rows, STREAM_TOLERANCE, count_own_information=False)
        tested = np.isin(self._features.group_of, [Group.VARIANT, Group.VARIANT_CONTEXT])
        self._detector, kept = self._detector.after(quadratic, fit, tested, self._periods > _WARM_UP)
        if kept < 1:  # the weights have changed, so take the step again from less evidence
            self._periods = int(self._periods * kept)
            overall = old.overall.capped(max(1.0, old.overall.usage[0] * kept))
            recent = Level.unknown(len(old.mean), quadratic.observations.guess)
            faded = Belief(old.evidence.scaled(kept), old.prior, old.mean, recent, overall, old.seen * kept)
            belief, _, _ = self._updated(faded, rows, STREAM_TOLERANCE, count_own_information=False)
        self._belief = belief

    def _updated(
        self, old: Belief, rows: Trials, tolerance: float, *, count_own_information: bool
    ) -> tuple[Belief, Fit, Quadratic]:
        observations = Observations(self._features, rows)
        observations.join_periods(old.mean, old.evidence.diagonal, old.recent, count_own_information)
        start = Quadratic(observations, old.mean)
        fit, quadratic, converged = absorb(old.evidence, start, old.prior, self._priors.learn, tolerance)
        self.unconverged += not converged
        overall = observations.overall(fit.mean, old.overall).capped(_LEVEL_MEMORY)
        prior, seen = self._priors.learn(fit), old.seen + quadratic.information
        return Belief(fit.evidence, prior, fit.mean, quadratic.last_level, overall, seen), fit, quadratic


def _published(belief: Belief, fit: Fit, detector: ChangeDetector) -> Posterior:
    """Puts the long-run base rate in as the bias."""
    usage, factor, variance = belief.overall.usage, fit.root.T.astype(np.float32, order="C"), fit.variance.copy()
    variance[0] = 1 / usage[0]
    if factor.size:  # bias = mean score − Σ share·weight, so its error is correlated with theirs
        factor[0] = -np.einsum("ij,j->i", fit.root[:, 1:], usage[1:] / usage[0])
        factor[0, 0] = np.sqrt(variance[0])
        variance[0] = (factor[0] ** 2).sum()
    mean = np.r_[belief.overall.at(fit.mean), fit.mean[1:]]
    widths = np.full(WIDTHS, np.interp(np.log10(1 + belief.seen / len(mean)), *_WIDTH_BY_DECADE), np.float32)
    posterior = Posterior(mean.astype(np.float32), np.sqrt(variance).astype(np.float32), factor, widths, _PAIR_WIDTH)
    return with_probe(posterior) if detector.probing else posterior


def _in_periods(codes: Codes, converted: Flags) -> Trials:
    """Single trials summed in periods of `_PERIOD`. The last period also takes those that are left over."""
    period = np.minimum(np.arange(len(codes)) // _PERIOD, max(len(codes) // _PERIOD - 1, 0))
    return Trials.counted(period, codes, np.ones(len(codes), np.int64), converted).summed()
