"""Cutting a table into pieces that a model can fit in bounded time and memory."""

from collections.abc import Iterator

import numpy as np

from stream.experiment.features import Features
from stream.records.trials import Trials

_MOST_ENTRIES = 8_000_000  # rows times terms: a fit holds one weight number for each


def most_rows(features: Features) -> int:
    """How many rows one fit may take."""
    return _MOST_ENTRIES // len(features.terms)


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
