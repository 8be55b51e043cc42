"""Which weights a model has, and which of them a layout in a context switches on."""

from enum import IntEnum
from itertools import combinations

import numpy as np
from xxhash import xxh3_64_intdigest

from stream.arrays import Array, Codes, Hashes, Ints
from stream.experiment.catalog import Catalog


class Group(IntEnum):
    BIAS = 0
    VARIANT = 1
    PAIR = 2
    CONTEXT = 3
    VARIANT_CONTEXT = 4


class Features:
    """Weights lie in blocks, one for each term: the bias, then each column, then each pair of columns.

    A row of `terms` is (first weight, column a, column b, values in b), with -1 for a column that the term
    lacks. The weight that codes (i, j) switch on is `first + (i - 1) * values_in_b + (j - 1)`, where a
    lacking column has code 1 and one value.
    """

    def __init__(self, catalog: Catalog, interactions: bool) -> None:
        self.catalog = catalog
        self.interactions = interactions
        columns = catalog.columns
        blocks = [(Group.BIAS, -1, -1)]
        blocks += [(Group.VARIANT if c.is_slot else Group.CONTEXT, a, -1) for a, c in enumerate(columns)]
        for a, b in combinations(range(len(columns)), 2):
            slots = columns[a].is_slot + columns[b].is_slot
            if slots == 1 or (slots == 2 and interactions):
                blocks.append((Group.PAIR if slots == 2 else Group.VARIANT_CONTEXT, a, b))

        names = [_hash_names(column.name, column.values) for column in columns]
        names.append(np.ones(1, np.uint64))  # index -1: the lacking column
        sizes = [len(names[a]) * len(names[b]) for _, a, b in blocks]
        firsts = np.cumsum([0, *sizes])
        self.size = int(firsts[-1])
        self.terms: Ints = np.array([(firsts[t], a, b, len(names[b])) for t, (_, a, b) in enumerate(blocks)])
        self.term_of: Ints = np.repeat(np.arange(len(blocks)), sizes)
        self.group_of: Ints = np.repeat([int(group) for group, _, _ in blocks], sizes)
        # A product, so that a weight's hash depends on its names and not on the order of its columns.
        self.hashes: Hashes = np.concatenate([np.outer(names[a], names[b]).ravel() for _, a, b in blocks])

    def active(self, codes: Codes) -> Array:
        """For each row and term, the weight that is on, or -1 where a column is absent."""
        first, a, b, width = self.terms.T.astype(np.int32)
        active = np.empty((len(codes), len(first)), np.int32)
        rows = 1 + 60_000 // len(first)  # a block that stays in the cache
        for start in range(0, len(codes), rows):
            block = codes[start : start + rows]
            index = np.zeros((block.shape[1] + 1, len(block)), np.int32)
            np.subtract(block.T, 1, out=index[:-1], dtype=np.int32)
            on = index[a]
            on *= width[:, None]
            on += first[:, None]
            on += index[b]
            if not block.all():
                absent = index < 0
                on[absent[a] | absent[b]] = -1
            active[start : start + rows] = on.T
        return active

    def places_of(self, earlier: "Features") -> Ints:
        """Where each weight of an earlier revision lies now."""
        order = np.argsort(self.hashes)
        return order[np.searchsorted(self.hashes[order], earlier.hashes)]


def _hash_names(column: str, values: tuple[str, ...]) -> Hashes:
    return np.array([xxh3_64_intdigest(f"{column}\0{value}".encode()) | 1 for value in values], np.uint64)
