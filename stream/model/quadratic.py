"""The log-likelihood of some observations to second order in the weights, with each run's level eliminated."""

import numpy as np

from stream.arrays import Array, Floats
from stream.jit import fast_kernel
from stream.model.observations import NEW_LEVEL_PRECISION, Level, Observations, within_runs


class Quadratic:
    """A step d from `weights` raises the log-likelihood by about gradient·d − d·H·d / 2.

    With c a row's curvature, x the 0s and 1s of the weights that it switches on, and x̄ the mean of x over its run
    (weighted by c), H = Σ c·(x − x̄)(x − x̄)ᵀ + link·linkᵀ. H is built only on small pages.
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

    def matrix(self) -> Floats:
        """H."""
        return _matrix(self.observations.active, self._curvature, self._sums, self._link)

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
