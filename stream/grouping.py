"""Finding the rows of a table that are alike, and summing over them."""

from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Codes, Floats, Ints
from stream.hashing import extend_hash
from stream.jit import kernel


class Groups(NamedTuple):
    """Groups are numbered in order of first appearance."""

    of_row: Ints  # each row's group
    first: Ints  # each group's first row

    def sums(self, values: Array) -> Array:
        """Each group's total. Whole numbers stay whole and exact."""
        totals = np.zeros(len(self.first), np.float64 if values.dtype.kind == "f" else np.int64)
        np.add.at(totals, self.of_row, values.astype(totals.dtype, copy=False))
        return totals


def group_rows(*columns: Array, codes: Codes | None = None) -> Groups:
    """Groups the rows that are equal in each of `columns`, which hold whole numbers, and in every column of `codes`."""
    rows = len(columns[0] if codes is None else codes)
    keys = np.array(columns, np.int64).reshape(len(columns), rows)
    codes = np.zeros((rows, 0), np.uint16) if codes is None else np.require(codes, np.uint16, ["C", "W"])
    table = np.full(1 << (2 * rows).bit_length(), -1, np.int32)
    of_row, first = np.empty(rows, np.int64), np.empty(rows, np.int64)
    return Groups(of_row, first[: _number_rows(keys, codes, table, of_row, first)])


def sums(group: Array, values: Array, groups: int = 0) -> Floats:
    """The total of `values` for each group number, for at least `groups` of them."""
    return np.asarray(np.bincount(group, values, groups), np.float64)


@kernel
def _number_rows(keys: Ints, codes: Codes, table: Array, of_row: Ints, first: Ints) -> int:
    """Fills `of_row` and `first`, and returns the number of groups. `table` is an empty hash table of row numbers.

    Rows are compared in full, so the hash affects only the speed.
    """
    count, mask = 0, len(table) - 1
    for row in range(len(codes)):
        key = np.uint64(0)
        for column in range(len(keys)):
            key = extend_hash(key, np.uint64(keys[column, row]))
        for column in range(codes.shape[1]):
            key = extend_hash(key, np.uint64(codes[row, column]))
        place = int(np.int64(key >> np.uint64(32))) & mask
        while table[place] >= 0:
            other, same = table[place], True
            for column in range(len(keys)):
                same &= keys[column, other] == keys[column, row]
            for column in range(codes.shape[1]):
                same &= codes[other, column] == codes[row, column]
            if same:
                break
            place = (place + 1) & mask
        if table[place] < 0:
            table[place], first[count], of_row[row] = row, row, count
            count += 1
        else:
            of_row[row] = of_row[table[place]]
    return count
