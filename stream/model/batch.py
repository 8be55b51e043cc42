"""What a batch of outcomes says about the weights, as a quadratic around a guess at them.

A run of periods shares a level (a base rate), which is fitted and then eliminated. So weights are learned only from
layouts that ran at one level, and a night or a sale that moves them all says nothing about any of them.
"""

from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Floats, Ints
from stream.experiment.features import Features
from stream.jit import fast_kernel
from stream.model.probit import expand
from stream.records.trials import Trials

_VAGUE = 0.05  # the precision of a new level's prior; it only keeps the level finite
_MOVED = 2.0  # standard errors; splitting in vain costs little
_MOVED_ALONE = 4.0  # for a period with one layout, which says nothing unless it is joined to others
_MOST_PERIODS = 2_000  # beyond either limit, neighbouring periods are merged
_MOST_SUMS = 4_000_000  # periods times weights


class Level(NamedTuple):
    """What is known of a base rate. It is kept as a function of the weights, since they go on moving."""

    usage: Floats  # its information, then the part of that which had each weight on
    total: float  # information times mean score

    @classmethod
    def unknown(cls, size: int, guess: float = 0.0) -> "Level":
        return cls(np.r_[_VAGUE, np.zeros(size - 1)], _VAGUE * guess)

    def at(self, weights: Floats) -> float:
        return float((self.total - (self.usage[1:] * weights[1:]).sum()) / self.usage[0])

    def plus(self, usage: Floats, weights: Floats, level: float, slope: float) -> "Level":
        """With outcomes whose log-likelihood has this slope and curvature at these weights and this level."""
        total = usage[0] * level + (usage[1:] * weights[1:]).sum() + slope
        return Level(self.usage + usage, self.total + total)

    def capped(self, information: float) -> "Level":
        share = min(1.0, information / self.usage[0])
        return Level(self.usage * share, self.total * share)


class Batch:
    """Cells in order of period. `bounds` marks the runs; the first run goes on from the level `before`."""

    def __init__(self, features: Features, cells: Trials) -> None:
        cells = cells[np.argsort(cells.time_ms, kind="stable")]
        self.size = features.size
        self.trials, self.successes = cells.impressions.astype(np.float64), cells.conversions.astype(np.float64)
        # The bias is left to the levels, and its place takes the absent weights.
        self.active = np.maximum(features.active(cells.codes)[:, 1:], 0).view(np.uint32)
        starts = np.flatnonzero(np.r_[True, np.diff(cells.time_ms) != 0])
        stride = 1 + len(starts) // min(_MOST_PERIODS, _MOST_SUMS // self.size)
        self.bounds: Ints = np.r_[starts[::stride], len(self.trials)]
        self.before = Level.unknown(self.size)
        self.guess = 0.0  # where the search for a new level starts

    def join_periods(self, weights: Floats, known: Floats, before: Level, self_contained: bool) -> None:
        """Joins each period to the run before it, unless like for like its base rate has moved.

        `known` is the information behind each of `weights`: a change of layouts explains any jump that it leaves
        open. If `self_contained`, what the periods themselves will tell counts as known, which joins fewer.
        """
        start = before.at(weights)
        self.guess, slope, curvature = self._at_one_level(weights, start, _VAGUE)
        sums, slopes = self.sums(curvature), np.add.reduceat(slope, self.bounds[:-1])
        doubt = 1 / (1 + known + (_within(sums) if self_contained else 0))
        doubt[0] = 0
        usage = before.usage
        pull, starts = usage[0] * (start - self.guess), []
        for period, (own, cells) in enumerate(zip(sums, np.diff(self.bounds), strict=True)):
            variance = 1 / own[0] + 1 / usage[0] + ((own / own[0] - usage / usage[0]) ** 2 * doubt).sum()
            jump = abs(slopes[period] / own[0] - pull / usage[0]) / np.sqrt(variance)
            if jump > (_MOVED if cells > 1 else _MOVED_ALONE):
                usage, pull = np.zeros(self.size), 0.0
                starts.append(period)
            usage, pull = usage + own, pull + slopes[period]
        self.before = Level.unknown(self.size, self.guess) if starts[:1] == [0] else before
        self.bounds = self.bounds[np.unique([0, *starts, len(sums)])]

    def overall(self, weights: Floats, before: Level) -> Level:
        """`before` having also seen every cell, as if the base rate never moved."""
        level, slope, curvature = self._at_one_level(weights, before.at(weights), before.usage[0])
        return before.plus(
            _sums(self.active, curvature, self.bounds[[0, -1]], self.size)[0], weights, level, slope.sum()
        )

    def scores(self, weights: Floats) -> Floats:
        """Each cell's score without the bias."""
        return _gather(self.active, np.r_[0.0, weights[1:]])

    def sums(self, values: Floats) -> Floats:
        """For each run and weight, the sum of `values` over the cells that switch the weight on."""
        return _sums(self.active, values, self.bounds, self.size)

    def _at_one_level(self, weights: Floats, level: float, precision: float) -> tuple[float, Floats, Floats]:
        levels, bounds = np.array([level]), self.bounds[[0, -1]]
        parts = expand(self.scores(weights), self.trials, self.successes, bounds, levels, np.array([precision]))
        return float(levels[0]), *parts


class Quadratic:
    """The log-likelihood's gain for a step d from `weights`: gradient·d − d·H·d / 2."""

    def __init__(self, batch: Batch, weights: Floats) -> None:
        self.batch, self.weights = batch, weights
        runs, before = len(batch.bounds) - 1, batch.before
        levels, precisions = np.full(runs, batch.guess), np.full(runs, _VAGUE)
        levels[0] = start = before.at(weights)
        precisions[0] = before.usage[0]
        slope, self._curvature = expand(
            batch.scores(weights), batch.trials, batch.successes, batch.bounds, levels, precisions
        )
        self._sums, slopes = batch.sums(self._curvature), batch.sums(slope)
        self.information = float(self._sums[:, 0].sum())
        self.gradient = self._centred(slopes)
        # Going on from an earlier run compares this mix of layouts with that one: H gains link·linkᵀ.
        own = self._sums[0]
        scale = (1 / own[0] + 1 / before.usage[0]) ** -0.5
        self._link: Floats = (own / own[0] - before.usage / before.usage[0]) * scale
        self.gradient += self._link * scale * (levels[0] + slopes[0, 0] / own[0] - start)
        last = before if runs == 1 else Level.unknown(batch.size, levels[-1])
        self.last_level = last.plus(self._sums[-1], weights, levels[-1], slopes[-1, 0])

    def times(self, step: Floats) -> Floats:
        """H·step."""
        within = self._centred(self.batch.sums(self._curvature * self.batch.scores(step)))
        return within + self._link * float((self._link * step).sum())

    def matrix(self) -> Floats:
        """H."""
        return _matrix(self.batch.active, self._curvature, self._sums, self._link)

    def diagonal(self) -> Floats:
        """H's diagonal."""
        return _within(self._sums) + self._link**2

    def square(self, step: Floats) -> float:
        """step·H·step."""
        scores = self.batch.scores(step)
        totals = np.add.reduceat(self._curvature * scores, self.batch.bounds[:-1])
        within = (self._curvature * scores**2).sum() - (totals**2 / self._sums[:, 0]).sum()
        return float(max(within, 0) + (self._link * step).sum() ** 2)

    def spread(self, step: Floats) -> float:
        """How far a step moves scores against each other: the root mean square, by information."""
        return float(np.sqrt(self.square(step) / self.information))

    def _centred(self, sums: Floats) -> Floats:
        """The total over runs, less the part that their levels take up."""
        centred: Floats = (sums - self._sums * (sums[:, :1] / self._sums[:, :1])).sum(axis=0)
        centred[0] = 0
        return centred


def _within(sums: Floats) -> Floats:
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
        total = 1e-12  # it is divided by
        for row in range(bounds[run], bounds[run + 1]):
            value = values[row]
            total += value
            for term in range(active.shape[1]):
                sums[run, active[row, term]] += value
        sums[run, 0] = total
    return sums


@fast_kernel
def _matrix(active: Array, curvature: Floats, sums: Floats, link: Floats) -> Floats:
    matrix = np.zeros((len(link), len(link)))
    for row in range(len(active)):
        value = curvature[row]
        for term in range(active.shape[1]):
            for earlier in range(term + 1):
                matrix[active[row, term], active[row, earlier]] += value
    for i in range(len(link)):
        for run in range(len(sums)):
            share = sums[run, i] / sums[run, 0]
            for j in range(i + 1 if share else 0):
                matrix[i, j] -= share * sums[run, j]
        matrix[i, 0] = 0
        for j in range(i + 1):
            matrix[i, j] += link[i] * link[j]
            matrix[j, i] = matrix[i, j]
    return matrix
