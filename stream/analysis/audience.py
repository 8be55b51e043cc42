"""The contexts that the traffic came in, and smaller sets that stand for them."""

from functools import cached_property

import numpy as np

from stream.analysis.cell_outcomes import CellOutcomes
from stream.analysis.design import Design
from stream.arrays import Codes, Flags, Floats, Ints
from stream.grouping import group_rows, sums
from stream.jit import kernel

# `few` has every context if there are no more than the first of these. Otherwise it makes so many picks from so many.
_FEW_LISTED, _FEW_CHOSEN, _CHOICES = 64, 32, 512


class Audience:
    """Contexts, as rows of the catalog with no layout, and their shares of the impressions."""

    def __init__(self, codes: Codes, impressions: Floats) -> None:
        self.codes, self.impressions = codes, impressions / impressions.sum()

    @classmethod
    def of(cls, design: Design, outcomes: CellOutcomes) -> "Audience":
        keys = np.array([not column.is_slot for column in design.catalog.columns])
        context, one = group_rows(codes=outcomes.cells[:, keys])
        return cls(outcomes.cells[one] * keys, sums(context, outcomes.by_cell(outcomes.traffic)))

    def thinned(self, scores: Floats, most: int) -> "Audience":
        """At most that many contexts, spread evenly from those who score lowest to those who score highest."""
        if len(self.codes) <= most:
            return self
        order = np.argsort(scores)
        picks, counts = np.unique(_spread(self.impressions[order], most), return_counts=True)
        return Audience(self.codes[order[picks]], counts.astype(np.float64))

    def where(self, rows: Flags) -> "Audience":
        return Audience(self.codes[rows], self.impressions[rows])

    def shares(self, design: Design) -> Floats:
        """Each level's share of the impressions; zero for variants."""
        return np.concatenate(
            [sums(c, self.impressions, n + 1)[1:] for c, n in zip(self.codes.T, design.sizes, strict=True)]
        )

    @cached_property
    def few(self) -> tuple[Ints, Floats]:
        """Row numbers and shares of a few contexts, in which each value is about as common as in all."""
        if len(self.codes) <= _FEW_LISTED:
            return np.arange(len(self.codes)), self.impressions
        choices = np.unique(_spread(self.impressions, _CHOICES))
        size = int(self.codes.max()) + 1
        shares = np.array([sums(column, self.impressions, size) for column in self.codes.T])
        picks, counts = np.unique(_herd(self.codes[choices], shares, _FEW_CHOSEN), return_counts=True)
        return choices[picks], counts / _FEW_CHOSEN


def _spread(shares: Floats, count: int) -> Ints:
    return np.searchsorted(np.cumsum(shares), (np.arange(count) + 0.5) / count)


@kernel
def _herd(codes: Codes, shares: Floats, count: int) -> Ints:
    """Kernel herding. Picks one row at a time: the one whose values the picks so far lack most."""
    lacking, picks = shares.copy(), np.zeros(count, np.int64)
    for pick in range(count):
        most = -np.inf
        for row in range(len(codes)):
            gain = 0.0
            for column in range(codes.shape[1]):
                gain += lacking[column, codes[row, column]]
            if gain > most:
                most, picks[pick] = gain, row
        lacking += shares
        for column in range(codes.shape[1]):
            lacking[column, codes[picks[pick], column]] -= 1
    return picks
