"""Hashes of numbers, and random numbers that depend only on a seed.

No value here may ever change. Stored digests of imported tables are made from them, and so is the layout that each
visitor sees. It is also what makes it safe to call these from kernels in other files: numba compiles them into
the caller, and its cache notices edits only to the caller's own file. For another mixer, add another function.
"""

from collections.abc import Sequence

import numpy as np

from stream.arrays import Array, Hashes
from stream.jit import kernel

GOLDEN_RATIO = 0x9E3779B97F4A7C15  # 2⁶⁴/φ; multiplying by it spreads consecutive numbers evenly over 64 bits
_SPLITMIX_FIRST, _SPLITMIX_SECOND = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def hash_rows(columns: Sequence[Array]) -> Hashes:
    """One hash for each row of these columns of whole numbers."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        _extend_all(hashes, column.astype(np.uint64))
    return hashes


@kernel
def extend_hash(hash: np.uint64, value: np.uint64) -> np.uint64:
    """The hash of a row with one more value. An empty row's hash is 0."""
    hash = (hash + value + np.uint64(1)) * np.uint64(GOLDEN_RATIO)
    return hash ^ (hash >> np.uint64(29))


@kernel
def _extend_all(hashes: Hashes, values: Hashes) -> None:
    for row in range(len(hashes)):
        hashes[row] = extend_hash(hashes[row], values[row])


@kernel
def splitmix64(seed: np.uint64) -> np.uint64:
    """The first output of the SplitMix64 generator. Seeds that differ at all give unrelated results."""
    seed = seed + np.uint64(GOLDEN_RATIO)
    seed = (seed ^ (seed >> np.uint64(30))) * np.uint64(_SPLITMIX_FIRST)
    seed = (seed ^ (seed >> np.uint64(27))) * np.uint64(_SPLITMIX_SECOND)
    return seed ^ (seed >> np.uint64(31))


@kernel
def next_seed(seed: np.uint64) -> np.uint64:
    """One step of a cheap generator, whose high bits are the random ones."""
    return (seed ^ (seed >> np.uint64(29))) * np.uint64(_SPLITMIX_FIRST) + np.uint64(GOLDEN_RATIO)


@kernel
def pick_below(seed: np.uint64, count: int) -> int:
    """A number from 0 to `count` − 1, from the seed's high 32 bits."""
    return np.int64(((seed >> np.uint64(32)) * np.uint64(count)) >> np.uint64(32))  # type: ignore[return-value]


@kernel
def mix_halves(low: np.uint32, high: np.uint32) -> np.uint32:
    """32 bits from the halves of a 64-bit number, the highest the most random. A loop over it vectorises."""
    x = np.uint32(np.uint32(low) * np.uint32(0x7FEB352D))
    x = np.uint32(np.uint32(x ^ (x >> np.uint32(15))) + np.uint32(high))
    x = np.uint32(x * np.uint32(0x846CA68B))
    return np.uint32(np.uint32(x ^ (x >> np.uint32(16))) * np.uint32(0x9E3779B1))
