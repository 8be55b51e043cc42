"""Products with the design matrix X, which has a row for each row of outcomes and a 0 or 1 for each weight.

X is never built. The weight that a block switches on depends on a few columns only, so rows can first be summed into
a margin: a table with an entry for each combination of those columns' values. One margin serves every block, and
every pair of blocks, whose columns it has. With ten slots, X'WX then takes under 100 additions a row and not 1,540.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from stream.analysis.design import Design, weights_on
from stream.arrays import Array, Codes, Flags, Floats, Ints
from stream.jit import kernel

_MAX_SHARED_ENTRIES = 32_768  # a larger margin would fall out of the processor's cache
_ROWS_PER_ENTRY = 32  # fewer, and reading a shared margin would cost more than filling it
_CHUNK_ROWS = 4_096


class _Margin(NamedTuple):
    columns: Ints  # none if the margin would be about as long as the rows; then its entries are the rows themselves
    active: Array  # for each block that it serves and each entry, the weight that is on, or -1
    pairs: Ints  # the pairs of blocks that it serves, as rows of `active`


class DesignMatrix:
    """The columns of X for the weights `free` of a design, in that order. Each row has its codes, and a period."""

    def __init__(self, design: Design, free: Ints, codes: Codes, period: Ints, periods: int) -> None:
        self._size, self._periods = len(free), periods
        # The period is treated as one more column with a block of its own, whose weights follow the others.
        self._codes = np.empty((len(design.sizes) + 1, len(codes)), np.uint16)
        self._codes[:-1], self._codes[-1] = codes.T, period + 1
        self._sizes = np.array([*design.sizes, self._periods])
        self._lowest = self._codes.min(axis=1).astype(np.int64)  # 0 only where a column is absent from some row
        self._counts = self._codes.max(axis=1) + 1 - self._lowest
        used = np.unique(np.searchsorted(design.starts, free, side="right") - 1)
        self._blocks = np.vstack([design.block_columns[used], np.full(design.block_columns.shape[1], -1)])
        self._blocks[-1, 0] = len(design.sizes)
        self._starts = np.append(design.starts[used], design.size)
        self._place = np.full(design.size + self._periods + 1, -1, np.int16)
        self._place[free] = np.arange(self._size)
        self._place[design.size : -1] = self._size + np.arange(self._periods)

    def times(self, weights: Floats) -> Floats:
        """X w: each row's sum of the weights that are on."""
        out = np.zeros(self._codes.shape[1])
        for margin in self._of_blocks:
            scores = _sum_weights(margin.active, weights)
            if len(margin.columns):
                _add_to_rows(self._codes, self._lowest, self._counts, margin.columns, scores, out)
            else:
                out += scores
        return out

    def totals(self, values: Floats) -> Floats:
        """X' v: for each weight, the total over the rows in which it is on."""
        out = np.zeros(self._size)
        for margin in self._of_blocks:
            _add_to_weights(margin.active, self._summed(margin, values), out)
        return out

    def products(self, values: Floats) -> tuple[Floats, Floats]:
        """X' diag(v) X, and a row for each period with `totals` over that period alone."""
        out = np.zeros((self._size + self._periods, self._size))
        for margin in self._of_pairs:
            _add_products(margin.active, margin.pairs, self._summed(margin, values), out)
        return out[: self._size] + out[: self._size].T, out[self._size :]

    @cached_property
    def _of_blocks(self) -> list[_Margin]:
        return self._margins(np.arange(len(self._blocks) - 1).repeat(2).reshape(-1, 2))

    @cached_property
    def _of_pairs(self) -> list[_Margin]:
        return self._margins(np.column_stack(np.tril_indices(len(self._blocks)))[:-1])  # all but period with period

    def _margins(self, pairs: Ints) -> list[_Margin]:
        rows = self._codes.shape[1]
        shared = min(rows // _ROWS_PER_ENTRY, _MAX_SHARED_ENTRIES)
        has_column, margin_of = _pack(self._blocks, pairs, self._counts, shared, rows // 2)
        margins = []
        for index in np.unique(margin_of):
            columns, own = np.flatnonzero(has_column[index]), pairs[margin_of == index]
            codes = _entries(self._lowest, self._counts, columns) if len(columns) else self._codes
            blocks = np.flatnonzero(np.bincount(own.ravel()))
            active = self._place.take(weights_on(codes, self._sizes, self._blocks[blocks], self._starts[blocks]))
            margins.append(_Margin(columns, active, np.searchsorted(blocks, own)))
        return margins

    def _summed(self, margin: _Margin, values: Floats) -> Floats:
        if not len(margin.columns):
            return values
        return _sum_rows(self._codes, self._lowest, self._counts, margin.columns, values)


@kernel
def _pack(blocks: Ints, pairs: Ints, counts: Ints, shared: int, largest: int) -> tuple[Flags, Ints]:
    """Chooses few margins that serve all the pairs. Returns each margin's columns, and each pair's margin.

    Pairs that need most entries go first, each to the margin that it enlarges least while that stays within `shared`
    entries. Margin 0 has no columns, and takes the pairs that would need more than `largest` entries by themselves.
    """
    needed, entries = np.full((len(pairs), 2 * blocks.shape[1]), -1), np.ones(len(pairs))
    for pair in range(len(pairs)):
        found = 0
        for block in pairs[pair]:
            for column in blocks[block]:
                if column >= 0 and column not in needed[pair, :found]:
                    needed[pair, found] = column
                    entries[pair] *= counts[column]
                    found += 1
    has_column, sizes = np.zeros((len(pairs) + 1, len(counts)), np.bool_), np.ones(len(pairs) + 1)
    margin_of, margins = np.zeros(len(pairs), np.int64), 1
    for pair in np.argsort(-entries, kind="mergesort"):
        if entries[pair] > largest:
            continue
        best, least = margins, entries[pair] + 1
        for margin in range(margins - 1, 0, -1):
            growth = 1.0
            for place in range(needed.shape[1]):
                column = needed[pair, place]
                if column < 0:
                    break
                growth *= 1 if has_column[margin, column] else counts[column]
            if growth < least and (growth == 1 or sizes[margin] * growth <= shared):
                best, least = margin, growth
                if growth == 1:
                    break
        margin_of[pair], margins = best, max(margins, best + 1)
        sizes[best] *= min(least, entries[pair])
        for column in needed[pair]:
            if column >= 0:
                has_column[best, column] = True
    return has_column[:margins], margin_of


@kernel
def _entries(lowest: Ints, counts: Ints, columns: Ints) -> Codes:
    """The codes of a margin's entries, a column to a row. The last of its columns changes fastest."""
    run = counts[columns].prod()
    codes = np.zeros((len(counts), run), np.uint16)
    for column in columns:
        run //= counts[column]
        for start in range(0, codes.shape[1], run * counts[column]):
            for value in range(counts[column]):
                for entry in range(start + value * run, start + (value + 1) * run):
                    codes[column, entry] = lowest[column] + value
    return codes


@kernel
def _entry_of(codes: Codes, lowest: Ints, counts: Ints, columns: Ints, start: int) -> Array:
    """The margin's entry for each row of the chunk that begins at `start`."""
    entry = np.zeros(min(_CHUNK_ROWS, codes.shape[1] - start), np.uint32)
    for column in columns:
        line, count, low = codes[column, start:], np.uint32(counts[column]), np.uint32(lowest[column])
        for row in range(len(entry)):
            entry[row] = entry[row] * count + line[row] - low
    return entry


@kernel
def _sum_rows(codes: Codes, lowest: Ints, counts: Ints, columns: Ints, values: Floats) -> Floats:
    out = np.zeros(counts[columns].prod())
    for start in range(0, len(values), _CHUNK_ROWS):
        entry, part = _entry_of(codes, lowest, counts, columns, start), values[start:]
        for row in range(len(entry)):
            out[entry[row]] += part[row]
    return out


@kernel
def _add_to_rows(codes: Codes, lowest: Ints, counts: Ints, columns: Ints, values: Floats, out: Floats) -> None:
    for start in range(0, len(out), _CHUNK_ROWS):
        entry, part = _entry_of(codes, lowest, counts, columns, start), out[start:]
        for row in range(len(entry)):
            part[row] += values[entry[row]]


@kernel
def _sum_weights(active: Array, weights: Floats) -> Floats:
    out = np.zeros(active.shape[1])
    for block in range(len(active)):
        for entry in range(len(out)):
            if active[block, entry] >= 0:
                out[entry] += weights[active[block, entry]]
    return out


@kernel
def _add_to_weights(active: Array, values: Floats, out: Floats) -> None:
    for block in range(len(active)):
        for entry in range(len(values)):
            if active[block, entry] >= 0:
                out[active[block, entry]] += values[entry]


@kernel
def _add_products(active: Array, pairs: Ints, values: Floats, out: Floats) -> None:
    """Adds to one side of the diagonal, and half to the diagonal itself."""
    for pair in range(len(pairs)):
        first, second = active[pairs[pair, 0]], active[pairs[pair, 1]]
        share = 0.5 if pairs[pair, 0] == pairs[pair, 1] else 1.0
        for entry in range(len(values)):
            if first[entry] >= 0 and second[entry] >= 0:
                out[first[entry], second[entry]] += share * values[entry]
