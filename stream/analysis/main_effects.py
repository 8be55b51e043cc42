"""A quick fit of each period's, variant's and context value's own effect, one column at a time (backfitting).

It needs no Hessian, so its time grows only in proportion to the columns, however many values they have.
"""

from typing import NamedTuple

import numpy as np

from stream.analysis.cell_outcomes import CellOutcomes
from stream.analysis.laplace import log_factors
from stream.arrays import Codes, Floats
from stream.experiment.catalog import Catalog
from stream.grouping import sums

_SWEEPS = 3
_WIDE_SD = np.array([1.0])
_KEY_SD = np.array([0.0, 0.02, 0.05, 0.12, 0.3, 0.8])  # each key gets the likeliest, so most idle ones get none
_WALK = 6  # with this variance from end to end, a random walk has a variance of 1 around its mean
_LONGEST_STEP = 1.0  # in probits


class MainEffects(NamedTuple):
    effects: list[Floats]  # for each column, by code
    # For each row of the outcomes:
    codes: Codes  # transposed
    slope: Floats
    curvature: Floats

    @classmethod
    def of(cls, catalog: Catalog, outcomes: CellOutcomes) -> "MainEffects":
        family, impressions, totals = outcomes.family, outcomes.impressions, outcomes.totals
        codes = np.ascontiguousarray(outcomes.cells[outcomes.cell].T)
        scores = family.score(outcomes.by_period(totals) / outcomes.by_period(impressions))[outcomes.period]
        effects = [np.zeros(size + 1) for size in catalog.sizes]
        for _ in range(_SWEEPS):
            _, slope, curvature = family.fit(scores, impressions, totals)
            for column, own, effect in zip(catalog.columns, codes, effects, strict=True):
                own = own.astype(np.intp)
                information = sums(own, curvature, len(effect))
                score = sums(own, slope, len(effect)) + information * effect
                score -= information * score.sum() / (information.sum() + 1e-12)  # the periods hold the mean
                if column.kind == "number":
                    wanted = _smoothed(score, information, len(column.edges) + 1)
                else:
                    wanted = _shrunk(score, information, _WIDE_SD if column.is_slot else _KEY_SD)
                if (step := (wanted - effect).clip(-_LONGEST_STEP, _LONGEST_STEP)).any():
                    effect += step
                    scores += (by_row := step.take(own))
                    slope -= curvature * by_row
            scores += (outcomes.by_period(slope) / (outcomes.by_period(curvature) + 1))[outcomes.period]
        return cls(effects, codes, *family.fit(scores, impressions, totals)[1:])


def _shrunk(score: Floats, information: Floats, choices: Floats) -> Floats:
    """Independent effects, under the prior that suits them best."""
    variance = choices[log_factors(score, information, choices).sum(axis=0).argmax()] ** 2
    return np.asarray(score * variance / (1 + information * variance))


def _smoothed(score: Floats, information: Floats, ranges: int) -> Floats:
    """For a number, whose effect is a random walk over its ranges.

    Each range alone would be shrunk a long way, and a bandit that serves by the number would be credited with the rest.
    """
    steps = np.eye(len(score))  # a column for each independent effect
    steps[1 : 1 + ranges, 1 : 1 + ranges] = np.tri(ranges) * (_WALK / ranges) ** 0.5
    steps -= information @ steps / (information.sum() + 1e-12)
    along, axes = np.linalg.eigh(steps.T @ (information[:, None] * steps))
    steps = steps @ axes
    return np.asarray(steps @ _shrunk(score @ steps, along.clip(0), _KEY_SD))
