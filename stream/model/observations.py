"""The trials of one fit, divided into runs of periods that share a base rate.

A run's base rate, in probits, is called its level. It takes the place of the bias: a row's score is its run's level
plus the weights that the row switches on. Levels are fitted and then eliminated, so weights are learned only by
comparing layouts within a run, and a night or a sale that moves all layouts alike says nothing about any of them.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from stream.arrays import Array, Floats, Ints
from stream.experiment.features import Features
from stream.jit import fast_kernel
from stream.model.probit import fit_levels
from stream.records.trials import Trials

# `probit.fit_levels` or `gaussian.fit_levels`: all that a fit needs of a likelihood.
FitLevels: TypeAlias = Callable[[Floats, Floats, Floats, Ints, Floats, Floats], tuple[Floats, Floats]]

NEW_LEVEL_PRECISION = 0.05  # of a new level's prior, which is only there to keep the level finite
# A jump of this many standard errors in the base rate starts a new run. A needless split loses little, unless the
# period saw only one layout: in a run of its own it would compare nothing.
_JUMP = 2.0
_JUMP_WITH_ONE_LAYOUT = 4.0
_MOST_PERIODS = 2_000  # beyond this limit or the next, neighbouring periods are merged
_MOST_SUMS = 4_000_000  # periods times weights


class Level(NamedTuple):
    """What earlier trials say about a level, in a form that stays right when the weights change.

    The trials fix their own mean score, which is the level plus the weights that were on. So for any weights,
    level = (total − Σ usage[i]·weights[i]) / usage[0], summed from i = 1.
    """

    usage: Floats  # the trials' Fisher information; then, for each weight, that of the trials which had it on
    total: float  # their information times their mean score

    @classmethod
    def unknown(cls, size: int, guess: float = 0.0) -> "Level":
        return cls(np.r_[NEW_LEVEL_PRECISION, np.zeros(size - 1)], NEW_LEVEL_PRECISION * guess)

    @property
    def mean_score(self) -> float:
        return float(self.total / self.usage[0])

    def at(self, weights: Floats) -> float:
        return float((self.total - (self.usage[1:] * weights[1:]).sum()) / self.usage[0])

    def plus(self, usage: Floats, weights: Floats, level: float, slope: float) -> "Level":
        """With outcomes whose log-likelihood has this slope and curvature at these weights and this level."""
        total = usage[0] * level + (usage[1:] * weights[1:]).sum() + slope
        return Level(self.usage + usage, self.total + total)

    def capped(self, information: float) -> "Level":
        share = min(1.0, information / self.usage[0])
        return Level(self.usage * share, self.total * share)


class LevelRuns(NamedTuple):
    """Which rows share a level. Run r is rows `bounds[r]` up to `bounds[r + 1]`."""

    bounds: Ints
    continued: bool  # whether the first run shares the level of the trials before it


class Observations:
    """Rows in order of period, which their `time_ms` labels.

    Run r is rows `bounds[r]` up to `bounds[r + 1]`. At first each period is a run; see `join_periods`. The first run
    shares its level with the earlier trials that `before` describes.
    """

    def __init__(self, features: Features, rows: Trials, likelihood: FitLevels = fit_levels) -> None:
        rows = rows[np.argsort(rows.time_ms, kind="stable")]
        self.size, self.likelihood = features.size, likelihood
        self.trials, self.successes = rows.impressions.astype(np.float64), rows.conversions.astype(np.float64)
        # Levels replace the bias, so its term is dropped and weight 0 is always taken as zero. Terms that are absent
        # from a row (-1) point at weight 0, which spares the kernels a branch.
        self.active = np.maximum(features.active(rows.codes)[:, 1:], 0).view(np.uint32)
        starts = np.flatnonzero(np.r_[True, np.diff(rows.time_ms) != 0])
        stride = 1 + len(starts) // min(_MOST_PERIODS, _MOST_SUMS // self.size)
        self.bounds: Ints = np.r_[starts[::stride], len(self.trials)]
        self.before = Level.unknown(self.size)
        self.guess = 0.0  # where the search for a new level starts

    def join_periods(self, weights: Floats, known: Floats, before: Level, count_own_information: bool) -> LevelRuns:
        """Joins each period to the run before it, unless its base rate has moved after allowing for its layouts.

        `known` is the information behind each of `weights`. If a period showed other layouts than the run, and their
        weights are uncertain, that may explain a jump, so the jump's variance includes that uncertainty. With
        `count_own_information`, what these rows will tell about the weights counts as known, which splits more often.
        """
        start = before.at(weights)
        self.guess, slope, curvature = self._at_one_level(weights, start, NEW_LEVEL_PRECISION)
        sums, slopes = self.sums(curvature), np.add.reduceat(slope, self.bounds[:-1])
        weight_variance = 1 / (1 + known + (within_runs(sums) if count_own_information else 0))
        weight_variance[0] = 0
        usage = before.usage
        run_slope, starts = usage[0] * (start - self.guess), []
        for period, (own, rows) in enumerate(zip(sums, np.diff(self.bounds), strict=True)):
            variance = 1 / own[0] + 1 / usage[0] + ((own / own[0] - usage / usage[0]) ** 2 * weight_variance).sum()
            jump = abs(slopes[period] / own[0] - run_slope / usage[0]) / np.sqrt(variance)
            if jump > (_JUMP if rows > 1 else _JUMP_WITH_ONE_LAYOUT):
                usage, run_slope = np.zeros(self.size), 0.0
                starts.append(period)
            usage, run_slope = usage + own, run_slope + slopes[period]
        return self._joined(LevelRuns(self.bounds[np.unique([0, *starts, len(sums)])], starts[:1] != [0]), before)

    def join_as(self, runs: LevelRuns, weights: Floats, before: Level) -> None:
        """Takes the runs that `join_periods` found for another outcome of the same rows."""
        self.guess, _, _ = self._at_one_level(weights, before.at(weights), NEW_LEVEL_PRECISION)
        self._joined(runs, before)

    def overall(self, weights: Floats, before: Level) -> Level:
        """`before` having also seen every row, as if the base rate never moved."""
        level, slope, curvature = self._at_one_level(weights, before.at(weights), before.usage[0])
        return before.plus(
            _sums(self.active, curvature, self.bounds[[0, -1]], self.size)[0], weights, level, slope.sum()
        )

    def scores(self, weights: Floats) -> Floats:
        """Each row's score without the bias."""
        return _gather(self.active, np.r_[0.0, weights[1:]])

    def sums(self, values: Floats) -> Floats:
        """For each run and weight, the sum of `values` over the rows that have it on. Column 0 sums all rows."""
        return _sums(self.active, values, self.bounds, self.size)

    def _joined(self, runs: LevelRuns, before: Level) -> LevelRuns:
        self.bounds, self.before = runs.bounds, before if runs.continued else Level.unknown(self.size, self.guess)
        return runs

    def _at_one_level(self, weights: Floats, level: float, precision: float) -> tuple[float, Floats, Floats]:
        levels, bounds = np.array([level]), self.bounds[[0, -1]]
        parts = self.likelihood(
            self.scores(weights), self.trials, self.successes, bounds, levels, np.array([precision])
        )
        return float(levels[0]), *parts


def within_runs(sums: Floats) -> Floats:
    """Each weight's information from comparisons within runs, given `Observations.sums` of the curvature."""
    diagonal: Floats = (sums * np.maximum(1 - sums / sums[:, :1], 0)).sum(axis=0)
    return diagonal


@fast_kernel
def _gather(active: Array, weights: Floats) -> Floats:
    scores = np.empty(len(active))
    for row in range(len(active)):
        score = 0.0
        for term in range(active.shape[1]):
            score += weights[active[row, term]]
        scores[row] = score
    return scores


@fast_kernel
def _sums(active: Array, values: Floats, bounds: Ints, size: int) -> Floats:
    sums = np.zeros((len(bounds) - 1, size))
    for run in range(len(sums)):
        total = 1e-12  # not 0, since callers divide by it
        for row in range(bounds[run], bounds[run + 1]):
            value = values[row]
            total += value
            for term in range(active.shape[1]):
                sums[run, active[row, term]] += value
        sums[run, 0] = total
    return sums
