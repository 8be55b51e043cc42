"""Counts the open trials by arm and variant, for the report's provisional figures."""

from collections.abc import Sequence

import numpy as np

from stream.arrays import Array, Codes, Ints
from stream.experiment.arm import Arm
from stream.experiment.revisions import Definition
from stream.jit import kernel
from stream.join.open_trials import OpenTrials
from stream.learn.selection import within
from stream.records.health import OpenCounts


def count_open(open_trials: OpenTrials, definition: Definition, variants: Sequence[tuple[int, int]]) -> OpenCounts:
    """`variants` has the catalog's column and code of those that are wanted."""
    sizes, ignored = definition.catalog.sizes, definition.ignored
    # By column (the last is the arm) and code: trials, and converted ones.
    table = np.zeros((len(sizes) + 1, max(*sizes, len(Arm)) + 1, 2), np.int64)
    for trials in open_trials.sample():
        kept = trials[~within(trials.time_ms, ignored)] if ignored else trials
        _count(kept.codes, kept.arm, kept.conversions, table)
    table *= open_trials.stride
    counts = table.tolist()
    by_variant = [(at, code, own[0], own[1]) for at, code in variants if (own := counts[at][code])[0]]
    return OpenCounts([(own[0], own[1]) for own in counts[-1][: len(Arm)]], by_variant)


@kernel
def _count(codes: Codes, arms: Array, conversions: Ints, counts: Ints) -> None:
    last = len(counts) - 1
    for row in range(len(arms)):
        for column in range(min(codes.shape[1], last)):
            counts[column, codes[row, column], 0] += 1
            counts[column, codes[row, column], 1] += conversions[row]
        counts[last, arms[row], 0] += 1
        counts[last, arms[row], 1] += conversions[row]
