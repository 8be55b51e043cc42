"""The log-likelihood of some observations to second order in the weights, with each run's level eliminated."""

import numpy as np

from stream.arrays import Array, Floats, Ints
from stream.jit import fast_kernel
from stream.model.linear_algebra import product
from stream.model.observations import NEW_LEVEL_PRECISION, Level, Observations, within_runs
from stream.model.partition import Block


class Quadratic:
    """A step d from `weights` raises the log-likelihood by about gradient·d − d·H·d / 2.

    With c a row's curvature, x the 0s and 1s of the weights that it switches on, and x̄ the mean of x over its run
    (weighted by c), H = Σ c·(x − x̄)(x − x̄)ᵀ + link·linkᵀ. Only parts of H are ever built.
    """

    def __init__(self, observations: Observations, weights: Floats) -> None:
        self.observations, self.weights = observations, weights
        runs, before = len(observations.bounds) - 1, observations.before
        levels, precisions = np.full(runs, observations.guess), np.full(runs, NEW_LEVEL_PRECISION)
        levels[0] = start = before.at(weights)
        precisions[0] = before.usage[0]
        slope, self._curvature = observations.likelihood(
            observations.scores(weights),
            observations.trials,
            observations.successes,
            observations.bounds,
            levels,
            precisions,
        )
        self._sums, slopes = observations.sums(self._curvature), observations.sums(slope)
        self.information = float(self._sums[:, 0].sum())
        self.gradient = self._centred(slopes)
        # The first run shares its level with earlier trials, so the difference between its conversion rate and theirs
        # is one more observation. `link` is the difference between their x̄, divided by that observation's error.
        own = self._sums[0]
        scale = (1 / own[0] + 1 / before.usage[0]) ** -0.5
        self._link: Floats = (own / own[0] - before.usage / before.usage[0]) * scale
        self.gradient += self._link * scale * (levels[0] + slopes[0, 0] / own[0] - start)
        last = before if runs == 1 else Level.unknown(observations.size, levels[-1])
        self.last_level = last.plus(self._sums[-1], weights, levels[-1], slopes[-1, 0])

    def times(self, step: Floats) -> Floats:
        """H·step."""
        within = self._centred(self.observations.sums(self._curvature * self.observations.scores(step)))
        return within + self._link * float((self._link * step).sum())

    def block(self, block: Block) -> Floats:
        """H among the block's weights."""
        members = np.r_[0, block.members[block.members > 0]]  # weight 0 also stands for those outside the block
        places = np.zeros(len(self.weights), np.uint32)
        places[members] = np.arange(len(members))
        terms = block.terms[block.terms > 0] - 1  # the observations have no term for the bias
        sums = np.ascontiguousarray(self._sums[:, members])
        matrix = _block(self.observations.active, terms, places, self._curvature, sums, self._link[members])
        return matrix if len(members) == len(block.members) else matrix[1:, 1:].copy()

    def rows(self, weights: Ints) -> Floats:
        """These rows of H. They must not include weight 0."""
        places = np.full(len(self.weights), -1)
        places[weights] = np.arange(len(weights))
        rows = _rows(self.observations.active, places, self._curvature, len(weights))
        rows -= product((self._sums[:, weights] / self._sums[:, :1]).T, self._sums)
        rows[:, 0] = 0
        return rows + np.outer(self._link[weights], self._link)

    def diagonal(self) -> Floats:
        """H's diagonal."""
        return within_runs(self._sums) + self._link**2

    def square(self, step: Floats) -> float:
        """step·H·step."""
        scores = self.observations.scores(step)
        totals = np.add.reduceat(self._curvature * scores, self.observations.bounds[:-1])
        within = (self._curvature * scores**2).sum() - (totals**2 / self._sums[:, 0]).sum()
        return float(max(within, 0) + (self._link * step).sum() ** 2)

    def spread(self, step: Floats) -> float:
        """How far a step moves scores against each other: the root mean square, by information."""
        return float(np.sqrt(self.square(step) / self.information))

    def _centred(self, sums: Floats) -> Floats:
        """Turns each run's sums of value·x into the total of value·(x − x̄)."""
        centred: Floats = (sums - self._sums * (sums[:, :1] / self._sums[:, :1])).sum(axis=0)
        centred[0] = 0
        return centred


@fast_kernel
def _rows(active: Array, places: Ints, curvature: Floats, count: int) -> Floats:
    """Σ c·x·xᵀ, in the rows of the weights whose `places` are not negative."""
    rows = np.zeros((count, len(places)))
    for row in range(len(active)):
        value, on = curvature[row], active[row]
        for weight in on:
            if places[weight] >= 0:
                out = rows[places[weight]]
                for other in on:
                    out[other] += value
    return rows


@fast_kernel
def _block(active: Array, terms: Ints, places: Array, curvature: Floats, sums: Floats, link: Floats) -> Floats:
    """`places` has each weight's place in the block, by which `sums` and `link` are given."""
    matrix, on = np.zeros((len(link), len(link))), np.empty(len(terms), np.uint32)
    for row in range(len(active)):
        value = curvature[row]
        for term in range(len(terms)):
            on[term] = places[active[row, terms[term]]]
            out = matrix[on[term]]
            for earlier in range(term + 1):
                out[on[earlier]] += value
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
