"""Which correlations between weights a page can afford to keep.

A small page keeps them all. On a larger one, most of the correlation goes through the variants: whoever has a pair or
a variant × context weight on has that variant's own weight on too. So the variants form a *core*, whose link to every
weight is kept. The context's weights are also put in *blocks*, as large as there is room for, within which every link
is kept. Beyond that, weights are taken to be independent given the core.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stream.arrays import Ints
from stream.experiment.features import Features, Group
from stream.model.basis import Basis
from stream.model.blocks import Blocks

MOST_JOINT_WEIGHTS = 320  # beyond this a draw with every correlation is too slow
CORE, ALONE = -2, -1  # labels of the weights that are in no block

_MOST_LINKS = 300_000  # each takes four bytes of a checkpoint
_MOST_CORE_LINKS = 250_000
_LEAST_BLOCK = 32  # weights; it holds the ranges of one number


class _Table(NamedTuple):
    """The weights of a context key by itself, or of the key with one slot."""

    weights: Ints  # a row for each variant, or just one; a column for each of the key's values
    key: int
    has_variants: bool
    ranges: int  # how many of the first columns are a number's ranges, in order


class Partition:
    """`labels` has each weight's block, or `CORE` or `ALONE`."""

    def __init__(self, features: Features, labels: Ints) -> None:
        self.labels, self.core = labels, np.flatnonzero(labels == CORE)
        self.is_joint = not labels.any()
        self.is_independent = bool((labels == ALONE).all())
        self.by_variant = [table.weights for table in _tables(features) if table.has_variants]  # variants × values
        ordered, centred = [], []
        for table in () if self.is_independent else _tables(features):
            if table.ranges > 1:
                ordered += [row for row in table.weights[:, : table.ranges] if _in_one_block(labels[row])]
            if table.has_variants and _in_one_block(labels[table.weights]):
                centred += list(table.weights.T)
        self.basis, self.blocks = Basis(ordered, centred), Blocks(labels)
        # The same basis, for a stack of the blocks.
        self.block_basis = Basis(*(list(map(self.blocks.rows_of, sets)) for sets in (ordered, centred)))

    @classmethod
    def joint(cls, features: Features) -> "Partition":
        return cls(features, np.zeros(features.size, np.int64))

    @classmethod
    def independent(cls, features: Features) -> "Partition":
        return cls(features, np.full(features.size, ALONE))

    @classmethod
    def of(cls, features: Features, room: float = 1.0) -> "Partition":
        """`room` is its share of the links that one model may keep."""
        most_links = int(room * _MOST_LINKS)
        size, groups = features.size, features.group_of
        if size <= MOST_JOINT_WEIGHTS:
            return cls.joint(features)
        labels, variants = np.full(size, ALONE), groups == Group.VARIANT
        if variants.sum() * size <= room * _MOST_CORE_LINKS:
            labels[variants] = CORE
        in_context = np.isin(groups, [Group.CONTEXT, Group.VARIANT_CONTEXT]).sum()
        if 0 < in_context * _LEAST_BLOCK / 2 <= most_links:
            left = most_links - (labels == CORE).sum() * size
            largest, block, filled = max(2 * left // in_context, _LEAST_BLOCK), 0, 0
            for piece in _pieces(features, largest):
                if filled + piece.size > largest:
                    block, filled = block + 1, 0
                labels[piece], filled = block, filled + piece.size
        return cls(features, labels)


def _pieces(features: Features, largest: int) -> Iterator[Ints]:
    """Sets of weights that belong in one block: all of a key's if they fit, or else a term's, or else a variant's."""
    tables = list(_tables(features))
    for key in sorted({table.key for table in tables}):
        own = [table.weights for table in tables if table.key == key]
        if sum(weights.size for weights in own) <= largest:
            yield np.concatenate(own)
            continue
        for weights in own:
            if weights.size <= largest:
                yield weights
            elif weights.shape[1] <= largest:
                yield from weights
            else:  # a key with very many values, which are then independent of each other
                yield from (
                    part for column in weights.T for part in np.split(column, range(largest, len(column), largest))
                )


def _tables(features: Features) -> Iterator[_Table]:
    columns = features.catalog.columns
    for first, a, b, width in features.terms[1:].tolist():
        if features.group_of[first] in (Group.CONTEXT, Group.VARIANT_CONTEXT):
            weights = first + np.arange(len(columns[a].values) * width).reshape(-1, width)
            key = b if columns[a].is_slot else a
            ranges = len(columns[key].edges) + 1 if columns[key].kind == "number" else 0
            yield _Table(weights if key == b else weights.T, key, b >= 0, ranges)


def _in_one_block(labels: Ints) -> bool:
    return bool(0 <= labels.min() == labels.max())
