"""Draws of a layout's conversion rate, or value for each trial, had it been shown to all the traffic in the report."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from stream.analysis.design import Design
from stream.analysis.joint import Joint
from stream.analysis.outcomes import Outcomes
from stream.analysis.result import Estimate
from stream.arrays import Array, Codes, Floats, Ints
from stream.grouping import group_rows, sums

_MAX_ROWS = 8_192  # layouts × contexts
_FEWEST_CONTEXTS = 8


class Audience(NamedTuple):
    """Contexts, as rows of the catalog with no layout, and their impressions."""

    codes: Codes
    impressions: Floats

    @classmethod
    def of(cls, design: Design, outcomes: Outcomes) -> "Audience":
        keys = np.array([not column.is_slot for column in design.catalog.columns])
        context, one = group_rows(codes=outcomes.cells[:, keys])
        return cls(outcomes.cells[one] * keys, sums(context, outcomes.by_cell(outcomes.traffic)))

    def where(self, column: int, code: int) -> "Audience":
        rows = self.codes[:, column] == code
        return Audience(self.codes[rows], self.impressions[rows])

    def shares(self, design: Design) -> Floats:
        """Each level's share of the impressions; zero for variants."""
        counts = [np.bincount(c, self.impressions, n + 1)[1:] for c, n in zip(self.codes.T, design.sizes, strict=True)]
        return np.asarray(np.concatenate(counts) / self.impressions.sum())


class Rates:
    def __init__(self, design: Design, joint: Joint, outcomes: Outcomes) -> None:
        self._design, self._joint = design, joint
        self._curve = outcomes.family.curve(joint.base, outcomes.by_period(outcomes.traffic), outcomes.all_traffic)
        self.ratio = outcomes.family.ratio

    def of_layouts(self, layouts: Codes, audience: Audience, *, fewest_contexts: bool = False) -> Floats:
        """A row of draws for each layout. The more layouts there are, the fewer contexts stand for the audience."""
        most = _FEWEST_CONTEXTS if fewest_contexts else max(_FEWEST_CONTEXTS, _MAX_ROWS // max(8, len(layouts)))
        contexts, shares = self._thinned(audience, most)
        rates = np.zeros((len(layouts), len(self._joint.level)))
        for context, share in zip(contexts, shares, strict=True):
            rates += share * self.of_scores(self._rows(layouts + context) @ self._joint.weights)
        return rates

    def mean_scores(self, layouts: Codes, shares: Floats) -> Floats:
        """Each layout's posterior mean score, up to a constant, for an audience with these shares."""
        mean = self._design.with_average_context(self._joint.weights.mean(axis=1)[None], shares)[0]
        return np.asarray(self._rows(layouts) @ mean)

    def of_scores(self, scores: Array) -> Floats:
        """Takes draws of a sum of weights along the last axis."""
        return self._curve(scores, self._joint.level)

    def _rows(self, codes: Codes) -> "csr_array[np.float32]":
        active = self._design.active(codes)
        starts = np.arange(0, active.size + 1, active.shape[1])
        parts = (active >= 0).astype(np.float32).ravel(), active.clip(0).ravel(), starts
        return csr_array(parts, shape=(len(codes), self._design.size))

    def _thinned(self, audience: Audience, most: int) -> tuple[Codes, Floats]:
        """At most that many contexts, spread evenly from those who convert least to those who convert most."""
        shares = audience.impressions / audience.impressions.sum()
        if len(shares) <= most:
            return audience.codes, shares
        order: Ints = np.argsort(self._rows(audience.codes) @ self._joint.weights.mean(axis=1))
        picks = np.searchsorted(np.cumsum(shares[order]), (np.arange(most) + 0.5) / most)
        picks, counts = np.unique(picks, return_counts=True)
        return audience.codes[order[picks]], counts / most


def estimate(draws: Floats) -> Estimate:
    low, middle, high = np.quantile(draws, [0.025, 0.5, 0.975]).tolist()
    return Estimate(middle, low, high)
