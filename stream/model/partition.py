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
_MOST_CORE_LINKS = 500_000  # enough for fifteen variants with as many bins as an experiment may have
_LEAST_BLOCK = 32  # weights; with less room than this, only numbers get blocks


class KeyWeights(NamedTuple):
    """The weights of a context key by itself, or of the key with one slot."""

    weights: Ints  # a row for each variant, or just one; a column for each of the key's values
    key: int
    has_variants: bool
    ranges: int  # how many of the first columns are a number's ranges, in order


class WeightBlocks:
    """`labels` has each weight's block, or `CORE` or `ALONE`."""

    def __init__(self, features: Features, labels: Ints) -> None:
        self.labels, self.core = labels, np.flatnonzero(labels == CORE)
        self.variants = int((features.group_of == Group.VARIANT).sum())
        self.is_joint = not labels.any()
        self.is_independent = bool((labels == ALONE).all())
        self.by_variant = [table for table in _tables(features) if table.has_variants]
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
    def joint(cls, features: Features) -> "WeightBlocks":
        return cls(features, np.zeros(features.size, np.int64))

    @classmethod
    def independent(cls, features: Features) -> "WeightBlocks":
        return cls(features, np.full(features.size, ALONE))

    @classmethod
    def of(cls, features: Features, room: float = 1.0) -> "WeightBlocks":
        """`room` is its share of the links that one model may keep."""
        size = features.size
        if size <= MOST_JOINT_WEIGHTS:
            return cls.joint(features)
        labels, variants = np.full(size, ALONE), features.group_of == Group.VARIANT
        if variants.sum() * size <= room * _MOST_CORE_LINKS:
            labels[variants] = CORE
        most_links = int(room * _MOST_LINKS)
        tables, largest = _in_blocks(list(_tables(features)), most_links, (labels == CORE).sum() * size)
        block, filled = 0, 0
        for piece in _pieces(tables, largest):
            if filled + piece.size > largest:
                block, filled = block + 1, 0
            labels[piece], filled = block, filled + piece.size
        return cls(features, labels)


def _in_blocks(tables: list[KeyWeights], most_links: int, core_links: int) -> tuple[list[KeyWeights], int]:
    """The tables that there is room for, and how many weights a block may have.

    Numbers come first: their ranges share strength only within a block. They get one even if the core fills the room.
    """
    numbers = [table for table in tables if table.ranges > 1]
    longest = max((table.weights.shape[1] for table in numbers), default=0)
    for chosen, least in ((tables, max(longest, _LEAST_BLOCK)), (numbers, longest)):
        weights = sum(table.weights.size for table in chosen)
        if 0 < weights * least / 2 <= most_links:
            return chosen, max(2 * (most_links - core_links) // weights, least)
    return [], 0


def _pieces(tables: list[KeyWeights], largest: int) -> Iterator[Ints]:
    """Sets of weights that belong in one block.

    They are all of a key's if those fit, or else a term's. Failing that, they are one variant's for a number, whose
    ranges go together, and one value's for any other key.
    """
    for key in sorted({table.key for table in tables}):
        own = [table for table in tables if table.key == key]
        if sum(table.weights.size for table in own) <= largest:
            yield np.concatenate([table.weights for table in own])
            continue
        for weights, _, _, ranges in own:
            if weights.size <= largest:
                yield weights
            elif ranges > 1:
                yield from weights
            elif len(weights) <= largest:
                yield from weights.T


def _tables(features: Features) -> Iterator[KeyWeights]:
    columns = features.catalog.columns
    for first, a, b, width in features.terms[1:].tolist():
        if features.group_of[first] in (Group.CONTEXT, Group.VARIANT_CONTEXT):
            weights = first + np.arange(len(columns[a].values) * width).reshape(-1, width)
            key = b if columns[a].is_slot else a
            ranges = len(columns[key].edges) + 1 if columns[key].kind == "number" else 0
            yield KeyWeights(weights if key == b else weights.T, key, b >= 0, ranges)


def _in_one_block(labels: Ints) -> bool:
    return bool(0 <= labels.min() == labels.max())
