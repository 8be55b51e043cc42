"""Counts the open trials by arm and variant, for the report's provisional figures."""

from collections.abc import Iterator, Sequence

import numpy as np

from stream.arrays import Array, Codes, Ints
from stream.experiment.arm import Arm
from stream.experiment.revisions import Definition
from stream.jit import kernel
from stream.join.join import OpenTrials
from stream.learn.selection import within
from stream.records.health import OpenCounts
from stream.records.trials import Trials


class OpenCounter:
    """Reading the open trials is slow, so it counts them while the model reads them, if the model does."""

    def __init__(self, open_trials: OpenTrials, definition: Definition) -> None:
        self._open_trials, self._definition = open_trials, definition
        self._counts: Ints | None = None  # by column (the last is the arm) and code: trials, and converted ones

    def read(self) -> Iterator[Trials]:
        """An `OpenTrials`."""
        sizes, ignored = self._definition.catalog.sizes, self._definition.ignored
        counts = np.zeros((len(sizes) + 1, max(*sizes, len(Arm)) + 1, 2), np.int64)
        for trials in self._open_trials():
            if self._counts is None:
                kept = trials[~within(trials.time_ms, ignored)] if ignored else trials
                _count(kept.codes, kept.arm, kept.conversions, counts)
            yield trials
        if self._counts is None:
            self._counts = counts

    def counts(self, variants: Sequence[tuple[int, int]]) -> OpenCounts:
        """`variants` has the catalog's column and code of those that are wanted."""
        for _ in self.read() if self._counts is None else ():
            pass
        assert self._counts is not None
        counts = self._counts.tolist()
        by_variant = [(at, code, own[0], own[1]) for at, code in variants if (own := counts[at][code])[0]]
        return OpenCounts([tuple(counts[-1][arm]) for arm in Arm], by_variant)


@kernel
def _count(codes: Codes, arms: Array, conversions: Ints, counts: Ints) -> None:
    last = len(counts) - 1
    for row in range(len(arms)):
        for column in range(min(codes.shape[1], last)):
            counts[column, codes[row, column], 0] += 1
            counts[column, codes[row, column], 1] += conversions[row]
        counts[last, arms[row], 0] += 1
        counts[last, arms[row], 1] += conversions[row]
