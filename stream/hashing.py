"""Hashes of numbers."""

from collections.abc import Sequence

import numpy as np

from stream.arrays import Array, Hashes


def hash_rows(columns: Sequence[Array]) -> Hashes:
    """One hash for each row. Stored digests of imported tables are made from it, so its values must not change."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes += column.astype(np.uint64) + np.uint64(1)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes
