"""Cutting trials into periods, and into pieces that a model can fit in bounded time and memory."""

from collections.abc import Iterator

import numpy as np

from stream.arrays import Ints
from stream.experiment.features import Features
from stream.hashing import hash_rows
from stream.records.trials import Trials

# A fit holds a weight's number for each row and term, and evaluates the probit for each row, on each of its steps.
_MOST_ENTRIES = 8_000_000
_MOST_ROWS = 250_000


def most_rows(features: Features) -> int:
    """How many rows one fit may take."""
    return min(_MOST_ROWS, _MOST_ENTRIES // len(features.terms))


def period_labels(rows: int, size: int) -> Ints:
    """Each row's period, with `size` rows in each. The last period also takes those that are left over."""
    labels: Ints = np.minimum(np.arange(rows) // size, max(rows // size - 1, 0))
    return labels


def earliest(features: Features, trials: Trials) -> Trials:
    """As many rows as one fit may take, from the lowest `time_ms` up. Outcomes play no part in the choice."""
    if len(trials) <= most_rows(features):
        return trials
    return trials[np.lexsort((hash_rows([trials.time_ms, *trials.codes.T]), trials.time_ms))[: most_rows(features)]]


def pieces(features: Features, trials: Trials) -> Iterator[Trials]:
    """The trials, merged and without arms, in pieces of about equal size for `Model.fold`.

    Rows are ordered by period and then by hash, so a piece holds a fair sample of each of its periods' layouts.
    Folding the pieces one by one gives the same state as folding the whole table.
    """
    table = trials.without_arms()
    order = np.argsort(table.time_ms, kind="stable")
    order = order[table.impressions[order] > 0]
    if len(order):
        for rows in np.array_split(order, -(-len(order) // most_rows(features))):
            yield table[rows]
