"""The weights of the joint model: those of `Features`, and blocks for three slots or more."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Codes, Flags, Floats, Ints, Singles
from stream.errors import InputError
from stream.experiment.catalog import Catalog
from stream.experiment.features import Features, Group
from stream.jit import kernel

MAX_JOINT_WEIGHTS = 4_500  # time grows with the cube of this
HIGHER = len(Group)  # the group of the blocks that `Features` lacks

_MAX_PRODUCTS = 3e10  # distinct rows × terms² / 2, the work in one Hessian
_MAX_WHOLE_LAYOUTS = 600
_MAX_TRIPLES = 300  # of slots


class KeySelection(NamedTuple):
    """How the context keys of a catalog were chosen, if `screening.py` chose them."""

    log_choices: Mapping[str, float] = {}  # by key: by how much its having been chosen flatters its log evidence
    base_rates: int = 0  # so many of the last columns only move the base rate
    log_tests: float = 0.0  # the log of how many sets of keys and bins there were to choose from, in effect


EVERY_KEY = KeySelection()


class Design:
    """Which weights the report fits. They lie in blocks, one for each column, pair of columns or larger set.

    All variants and context values are numbered in one sequence, and such a number is called a level. `levels[w]`
    has the levels that a row must have for weight w to be on, padded with -1. `groups` says which of the optional
    groups are included: pairs, and variants in a context. `higher` lists the sets of three or more columns.
    """

    def __init__(
        self, features: Features, groups: Sequence[Group], higher: Sequence[Sequence[int]], selection: KeySelection
    ) -> None:
        self.features, self.groups, self.selection = features, groups, selection
        self.catalog = features.catalog
        self.sizes = [len(column.values) for column in self.catalog.columns]
        self.first_level: Ints = np.cumsum([0, *self.sizes])
        wanted = np.isin(features.group_of, [Group.VARIANT, Group.CONTEXT, *groups])
        wanted &= features.terms[features.term_of, 2] < len(self.sizes) - selection.base_rates
        self._kept = np.flatnonzero(wanted)
        terms = np.unique(features.term_of[wanted])
        self.blocks = [tuple(c for c in features.terms[t, 1:3].tolist() if c >= 0) for t in terms]
        self.blocks += map(tuple, higher)
        self.starts: Ints = np.cumsum([0, *(math.prod(self.sizes[c] for c in block) for block in self.blocks)])
        self.size = int(self.starts[-1])
        self.group_of: Ints = np.append(features.group_of[wanted], np.full(self.size - len(self._kept), HIGHER))
        self.levels: Ints = np.full((self.size, max(2, *map(len, self.blocks))), -1)
        width = self.levels.shape[1]
        self.block_columns: Ints = np.array([(*block, *[-1] * (width - len(block))) for block in self.blocks])
        for block, start, stop in zip(self.blocks, self.starts, self.starts[1:], strict=False):
            codes = np.unravel_index(np.arange(stop - start), [self.sizes[c] for c in block])
            self.levels[start:stop, : len(block)] = np.transpose(codes) + self.first_level[list(block)]

    @classmethod
    def largest(cls, catalog: Catalog, rows: int, selection: KeySelection = EVERY_KEY) -> "Design":
        """The richest design that is quick to fit to this many distinct rows."""
        slots = _slots(catalog)
        variants = sum(slots.values())
        values = sum(len(column.values) for column in catalog.columns) - variants
        room = MAX_JOINT_WEIGHTS - variants - values
        if room < 0:
            raise InputError(f"a report takes up to {MAX_JOINT_WEIGHTS:,} variants in all")
        terms, groups = len(catalog.columns), []
        keys = [len(c.values) for c in catalog.columns[: terms - selection.base_rates] if not c.is_slot]
        for group, weights, more in (
            (Group.PAIR, _pair_weights(slots), math.comb(len(slots), 2)),
            (Group.VARIANT_CONTEXT, variants * sum(keys), len(slots) * len(keys)),
        ):
            if weights <= room and _is_quick(rows, terms + more):
                groups.append(group)
                room, terms = room - weights, terms + more
        # A weight for each whole layout lets one stand out in a way that its pairs do not explain.
        varied = [column for column, size in slots.items() if size > 1]
        whole = len(varied) > 2 and math.prod(slots.values()) <= min(room, _MAX_WHOLE_LAYOUTS)
        return cls(Features(catalog, Group.PAIR in groups), groups, [varied] if whole else [], selection)

    def with_triples(self) -> "Design | None":
        """This design with every triple of slots in place of whole layouts, unless that is too large."""
        slots = _slots(self.catalog)
        triples = list(combinations(slots, 3))
        weights = sum(slots[a] * slots[b] * slots[c] for a, b, c in triples)
        if len(self._kept) + weights > MAX_JOINT_WEIGHTS or len(triples) > _MAX_TRIPLES:
            return None
        return Design(self.features, self.groups, triples, self.selection)

    def active(self, codes: Codes, blocks: int | None = None) -> Array:
        """For each row and block, the weight that is on, or -1. With `blocks`, only for that many of the first."""
        by_column = np.array(codes.T, np.uint16, order="C")
        return weights_on(by_column, np.array(self.sizes), self.block_columns[:blocks], self.starts).T.copy()

    @cached_property
    def key_of(self) -> Ints:
        """For each weight, the column of the context key that it needs, or -1."""
        keys = [next((c for c in block if not self.catalog.columns[c].is_slot), -1) for block in self.blocks]
        return np.repeat(keys, np.diff(self.starts))

    @cached_property
    def log_choices(self) -> Floats:
        """For each weight, that of the key which it needs; see `KeySelection`."""
        by_column = [self.selection.log_choices.get(column.name, 0.0) for column in self.catalog.columns]
        return np.append(by_column, 0.0)[self.key_of]

    def needs(self, marked: Flags) -> Flags:
        """Which weights need one of the marked levels."""
        return np.asarray(np.append(marked, False)[self.levels].any(axis=1))

    def average(self, shares: Floats) -> Floats:
        """How often each weight is on if each level has this share of its column, whatever the other columns are."""
        return np.asarray(np.append(shares, 1.0)[self.levels].prod(axis=1))

    def with_average_context(self, weights: Singles, shares: Floats) -> Singles:
        """Rows of weights, with what each variant gains in the average context added to its own weight."""
        weights = weights.copy()
        for block, start, stop in zip(self.blocks, self.starts, self.starts[1:], strict=False):
            if self.group_of[start] == Group.VARIANT_CONTEXT:
                table = weights[:, start:stop].reshape(len(weights), *(self.sizes[c] for c in block))
                slot, key = block
                if not self.catalog.columns[slot].is_slot:
                    slot, key, table = key, slot, table.swapaxes(1, 2)
                weights[:, self.span(slot)] += table @ shares[self.span(key)]
        return weights

    def as_features(self, weights: Singles) -> Singles:
        """Rows of weights in the order of `Features`, which has no place for the higher blocks."""
        out = np.zeros((len(weights), self.features.size), np.float32)
        out[:, self._kept] = weights[:, : len(self._kept)]
        return out

    def span(self, column: int) -> slice:
        """A column's levels, which are also the places of its own weights."""
        return slice(self.first_level[column], self.first_level[column + 1])


@kernel
def weights_on(by_column: Codes, sizes: Ints, block_columns: Ints, starts: Ints) -> Array:
    """`Design.active`, with the codes and the result both transposed."""
    out = np.zeros((len(block_columns), by_column.shape[1]), np.int16)
    for block in range(len(out)):
        line = out[block]
        for column in block_columns[block]:
            if column >= 0:
                codes, size = by_column[column], sizes[column]
                for row in range(len(line)):
                    line[row] = line[row] * size + codes[row] - 1 if (codes[row] > 0) & (line[row] >= 0) else -1
        start = starts[block]
        for row in range(len(line)):
            line[row] += start if line[row] >= 0 else 0
    return out


def room_for_values(catalog: Catalog, keys: int, rows: int, reserved: int = 0) -> int:
    """How many values that many keys may have in all, for `Design.largest` to have variants in a context.

    `reserved` weights are needed for other things.
    """
    slots = _slots(catalog)
    room, terms = MAX_JOINT_WEIGHTS - reserved - sum(slots.values()), len(slots) + keys * (1 + len(slots))
    if (pairs := _pair_weights(slots)) <= room:
        room, terms = room - pairs, terms + math.comb(len(slots), 2)
    return max(0, room) // (1 + sum(slots.values())) if _is_quick(rows, terms) else 0


def _pair_weights(slots: dict[int, int]) -> int:
    return (sum(slots.values()) ** 2 - sum(size**2 for size in slots.values())) // 2


def _is_quick(rows: int, terms: int) -> bool:
    return rows * terms**2 / 2 <= _MAX_PRODUCTS


def _slots(catalog: Catalog) -> dict[int, int]:
    return {index: len(column.values) for index, column in enumerate(catalog.columns) if column.is_slot}
