"""The log-likelihood of some observations to second order in the weights, with each run's level eliminated."""

import numpy as np

from stream.arrays import Array, Floats, Ints
from stream.jit import fast_kernel
from stream.model.blocks import Blocks
from stream.model.linear_algebra import product
from stream.model.observations import NEW_LEVEL_PRECISION, Level, Observations, within_runs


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

    def stack(self, blocks: Blocks) -> Floats:
        """H within each block."""
        stack, labels = blocks.zeros(), blocks.labels.copy()
        if stack.size:
            labels[0] = -1  # weight 0 stands for absent terms
            _add_pairs(stack, self.observations.active, labels, blocks.places.view(np.uint64), self._curvature)
            _centre_blocks(stack, blocks.members, self._sums, self._link)
        return stack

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
    has_rows = np.zeros(active.shape[1], np.bool_)
    for row in range(len(active)):
        for term in range(len(has_rows)):
            has_rows[term] |= places[active[row, term]] >= 0
    for term in range(len(has_rows)):  # a term at a time, so that its rows stay in the cache
        if has_rows[term]:
            for row in range(len(active)):
                value, on = curvature[row], active[row]
                if places[on[term]] >= 0:
                    out = rows[places[on[term]]]
                    for other in on:
                        out[other] += value
    return rows


@fast_kernel
def _add_pairs(stack: Floats, active: Array, labels: Ints, places: Array, curvature: Floats) -> None:
    """Adds Σ c·x·xᵀ to the lower triangles. A row's weights come in order, and so do their places in a block."""
    on, counts = np.empty((len(stack), active.shape[1]), np.uint64), np.zeros(len(stack), np.uint64)
    for row in range(len(active)):
        value = curvature[row]
        for weight in active[row]:
            if labels[weight] >= 0:
                block = np.uint64(labels[weight])
                count, place = counts[block], places[weight]
                on[block, count], counts[block] = place, count + np.uint64(1)
                for earlier in range(count + np.uint64(1)):
                    stack[block, place, on[block, earlier]] += value
        for each in range(len(counts)):
            counts[each] = 0


@fast_kernel
def _centre_blocks(stack: Floats, members: Ints, sums: Floats, link: Floats) -> None:
    """Turns lower triangles of Σ c·x·xᵀ into whole blocks of H."""
    own = np.empty(stack.shape[1])
    for block in range(len(stack)):
        matrix, weights = stack[block], members[block]
        for run in range(len(sums) + 1):  # the link comes last
            vector, scale = (sums[run], -1 / sums[run, 0]) if run < len(sums) else (link, 1.0)
            for i in range(len(own)):
                own[i] = vector[weights[i]] if weights[i] else 0.0
                share, out = scale * own[i], matrix[i]
                for j in range(i + 1 if share else 0):
                    out[j] += share * own[j]
        for i in range(len(own)):
            for j in range(i):
                matrix[j, i] = matrix[i, j]
