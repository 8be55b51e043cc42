"""Listing the combinations that forbid rules allow."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from stream.arrays import Array, Codes, Flags
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment

ForbidRule: TypeAlias = Mapping[int, int]  # the value in each of some columns; a row that has them all is forbidden


def allowed_layouts(experiment: Experiment, catalog: Catalog) -> Codes:
    """Every layout that may be served today, as rows of the catalog with no context. For small pages only."""
    choices = [
        [column.values.index(name) + 1 for name in experiment.slots.get(column.name, ())] or [0]
        for column in catalog.columns
    ]
    return allowed_rows(choices, coded_rules(experiment, catalog)).astype(np.uint16)


def coded_rules(experiment: Experiment, catalog: Catalog) -> list[ForbidRule]:
    """The experiment's rules over the catalog's columns and codes."""
    rows = (catalog.encode(rule).tolist() for rule in experiment.forbid)
    return [{column: code for column, code in enumerate(row) if code} for row in rows]


def allowed_rows(choices: Sequence[Sequence[int]], rules: Sequence[ForbidRule] = (), most: int = 2**24) -> Array:
    """Every row with one of each column's choices that no rule forbids. The last column changes fastest.

    Rows grow a column at a time and are dropped as soon as a rule applies, so heavy rules keep the list short.
    Raises OverflowError if it would hold more than `most` rows on the way.
    """
    rows = np.zeros((1, 0), np.int32)
    for column, values in enumerate(choices):
        if len(rows) * len(values) > most:
            raise OverflowError(f"over {most:,} combinations")
        rows = np.column_stack([rows.repeat(len(values), axis=0), np.tile(np.array(values, np.int32), len(rows))])
        rows = rows[~forbidden(rows, [rule for rule in rules if max(rule) == column])]
    return rows


def forbidden(rows: Array, rules: Sequence[ForbidRule]) -> Flags:
    """Which rows break a rule."""
    broken = np.zeros(len(rows), np.bool_)
    for rule in rules:
        broken |= (rows[:, list(rule)] == list(rule.values())).all(axis=1)
    return broken
