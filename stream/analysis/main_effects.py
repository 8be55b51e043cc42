"""A quick fit of each period's, variant's and context value's own effect, one column at a time (backfitting).

It needs no Hessian, so its time grows only in proportion to the columns, however many values they have.
"""

from typing import NamedTuple

import numpy as np

from stream.analysis.laplace import log_factors
from stream.analysis.outcomes import Outcomes
from stream.arrays import Codes, Floats
from stream.experiment.catalog import Catalog
from stream.grouping import sums

_SWEEPS = 3
_WIDE_SD = np.array([1.0])
_KEY_SD = np.array([0.0, 0.02, 0.05, 0.12, 0.3, 0.8])  # each key gets the likeliest, so most idle ones get none
_LONGEST_STEP = 1.0


class MainEffects(NamedTuple):
    effects: list[Floats]  # for each column, by code
    # For each row of the outcomes:
    codes: Codes  # transposed
    slope: Floats
    curvature: Floats

    @classmethod
    def of(cls, catalog: Catalog, outcomes: Outcomes) -> "MainEffects":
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
                wanted = _shrunk(score, information, _WIDE_SD if column.is_slot else _KEY_SD)
                if (step := (wanted - effect).clip(-_LONGEST_STEP, _LONGEST_STEP)).any():
                    effect += step
                    scores += (by_row := step.take(own))
                    slope -= curvature * by_row
            scores += (outcomes.by_period(slope) / (outcomes.by_period(curvature) + 1))[outcomes.period]
        return cls(effects, codes, *family.fit(scores, impressions, totals)[1:])


def _shrunk(score: Floats, information: Floats, choices: Floats) -> Floats:
    """Effects around their mean, under the prior that suits them best."""
    score = score - information * score.sum() / (information.sum() + 1e-12)
    variance = choices[log_factors(score, information, choices).sum(axis=0).argmax()] ** 2
    return np.asarray(score * variance / (1 + information * variance))
