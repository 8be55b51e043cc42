"""The Gaussian likelihood, for outcomes that are amounts: a row's total is its count times its score, plus noise."""

import numpy as np

from stream.arrays import Floats, Ints


def fit_levels(
    scores: Floats, counts: Floats, totals: Floats, bounds: Ints, levels: Floats, precisions: Floats
) -> tuple[Floats, Floats]:
    """As `probit.fit_levels`. The noise has a variance of 1 for each count, and each level is solved for exactly."""
    starts = bounds[:-1]
    rest = np.add.reduceat(totals - counts * scores, starts)
    levels[:] = (rest + precisions * levels) / (np.add.reduceat(counts, starts) + precisions)
    return totals - counts * (scores + np.repeat(levels, np.diff(bounds))), counts
