"""Which signals the visitors who convert have sent, and what that implies about the signals' effects.

If a variant changes only how many visitors send a signal, and those who send it convert as before, then its effect on
the goal is its effect on the signal times a slope. That slope is the regression coefficient of one trial's goal on
its signals, taken to probits. A few dozen conversions measure it. The same coefficient says how much of the chance
error in the goal's estimates is also in the signal's, since both come from the same trials.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stream.arrays import Flags, Floats
from stream.records.trials import Trials

_GUESS = 0.8  # before any conversion, the signals' correlations with the goal add up to this share of the most possible
_GUESS_CONVERSIONS = 2.0  # what that guess counts as
_MOST_CONVERSIONS = 4_000  # past this the counts are halved, so that they follow a change
_RIDGE = 0.01  # lets two signals be the same event
_MOST_EXPLAINED = 0.9  # of the goal's variance, so that the goal always has some noise of its own
_LINKED = 0.3  # a signal is `linked` if its coefficient is this share of the highest that it could have


class Funnel(NamedTuple):
    """Counts of the single trials that observed every signal."""

    # Index 0 stands for any trial, 1 for the goal, and 2 + k for signal k. Entry (i, j) counts the trials with both.
    counts: Floats

    @classmethod
    def empty(cls, signals: int) -> "Funnel":
        return cls(np.zeros((signals + 2, signals + 2)))

    @property
    def conversions(self) -> float:
        return float(self.counts[0, 1])

    def plus(self, trials: Trials, signals: Sequence[int]) -> "Funnel":
        """`signals` are indices in the catalog's metrics."""
        if trials.observed is None:
            return self
        wanted = sum(1 << index for index in signals)
        complete = trials.observed & wanted == wanted
        sent = np.zeros(len(trials), np.int64) if trials.metrics is None else trials.metrics.astype(np.int64) & wanted
        kinds, counts = np.unique((sent * 2 + (trials.conversions > 0))[complete], return_counts=True)
        had = np.column_stack([np.ones_like(kinds), kinds & 1, *(kinds >> index + 1 & 1 for index in signals)])
        return Funnel(self.counts + (had.T * counts) @ had)

    def faded(self) -> "Funnel":
        # Whole numbers, so that later sums are exact however the trials are split.
        return Funnel(self.counts // 2) if self.conversions > _MOST_CONVERSIONS else self

    def regression(self, goal_rate: float, signal_rates: Floats) -> "FunnelRegression":
        """The rates are those that the models have found, which also know tables and allow for delays."""
        odds = goal_rate / (1 - goal_rate)
        highest = np.exp(-np.abs(np.log(odds * (1 - signal_rates) / signal_rates)) / 2)

        trials, conversions = self.counts[0, 0], self.conversions
        sent = self.counts[0, 2:] / max(trials, 1)
        covariance = self.counts[2:, 2:] / max(trials, 1) - np.outer(sent, sent)
        sd = np.sqrt(covariance.diagonal() + 1 / (trials + 1))
        among = covariance / np.outer(sd, sd)
        np.fill_diagonal(among, 1 + _RIDGE)

        surplus = self.counts[1, 2:] - conversions * sent  # senders among those who converted, beyond chance
        guess = _GUESS_CONVERSIONS * _GUESS * highest / len(sent)
        with_goal = (np.sqrt(odds) * surplus / sd + guess) / (conversions + _GUESS_CONVERSIONS)
        partial = np.linalg.solve(among, with_goal)
        shrink = np.sqrt(_MOST_EXPLAINED / max(partial @ with_goal, _MOST_EXPLAINED))
        return FunnelRegression(partial * shrink, among, highest)


class FunnelRegression(NamedTuple):
    """Of the regression of a trial's goal on its signals, with each scaled to a variance of 1."""

    partial: Floats
    among: Floats  # the signals' correlations with each other
    highest: Floats  # the coefficient that each would have alone, if everyone who converts sent it

    @property
    def linked(self) -> Flags:
        """The signals that are so plainly on the way to the goal that a change in them is taken for one in it."""
        return np.abs(self.partial) > _LINKED * self.highest

    @property
    def overlap(self) -> float:
        """The variance of the signals' weighted sum, as a multiple of what it would be if they were independent."""
        return float((self.partial @ self.among @ self.partial + 1e-12) / (self.partial @ self.partial + 1e-12))

    def explained(self, shares: Floats) -> float:
        """The share of the goal's variance that the signals explain, if these shares of their trials are the goal's."""
        partial = self.partial * np.sqrt(shares)
        return min(float(partial @ self.among @ partial), _MOST_EXPLAINED)
