"""Finds a count that has strayed from what was expected of it, by a test that holds however often one looks.

For each column and each run of periods, the excess X of the count over its expectation is taken to be normal, with
mean θ·I and variance S. Here θ is the log of the odds ratio, and I is what the count's variance would be if every
visitor came once. The test is Robbins' mixture likelihood ratio, with a normal prior on θ. While θ is 0, the chance
that this ratio ever reaches 1/α is at most α (Ville's inequality), wherever the run ends. α is shared among the
columns and the periods in which a run may start.
"""

import math
from typing import NamedTuple

import numpy as np

from stream.arrays import Floats

MAX_PERIODS = 48
_ALPHA = 0.004
_PRIOR_SD = 0.3
_LEAST_LOG_ODDS = 0.03  # a smaller imbalance is let pass, however certain it is


class Imbalance(NamedTuple):
    column: int
    periods: slice
    log_odds: float  # below zero if the count is too low


def find_imbalance(excess: Floats, variance: Floats, information: Floats) -> Imbalance | None:
    """The clearest one, if any is proven. Each argument has a row for each period and a column for each count."""
    if not information.any():
        return None
    first, last = np.triu_indices(len(excess))
    sums = (np.vstack([np.zeros(each.shape[1]), each.cumsum(axis=0)]) for each in (excess, variance, information))
    x, s, i = (each[last + 1] - each[first] for each in sums)
    s, i = np.maximum(s, 1e-9), np.maximum(i, 1e-9)
    signal = _PRIOR_SD**2 * i**2 / s
    log_ratio = (x**2 / s * signal / (1 + signal) - np.log1p(signal)) / 2
    # Half of α goes to the runs that start with the experiment, since most faults are there from the start.
    needed = math.log(2 * excess.shape[1] / _ALPHA) + math.log(MAX_PERIODS) * (first > 0)
    margin = np.where(np.abs(x) >= _LEAST_LOG_ODDS * i, log_ratio - needed[:, None], -1.0)
    if margin.max() < 0:
        return None
    # Of two variants, one's loss is the other's gain. Losses are far commoner, so the one that is short is named.
    run, column = np.unravel_index(np.argmax(margin * np.where(x < 0, 1.001, 1)), margin.shape)
    periods = slice(int(first[run]), int(last[run]) + 1)
    return Imbalance(int(column), periods, float(x[run, column] / i[run, column]))
