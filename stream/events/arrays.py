"""Events as arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from stream.arrays import Array, Codes, Flags, Floats, Hashes, Ints, Readings, Singles

ANY_EXPERIMENT = 0
VISITOR_SALT = np.uint64(0x5BD1E9955BD1E995)  # keeps visitor "7" apart from impression "7"


class Impressions(NamedTuple):
    key: Hashes  # of the id or the visitor, whichever the experiment attributes by
    time_ms: Ints
    codes: Codes
    experiment: Array | int = 1  # its number in the learner
    visitor: Array | int = 0  # 32 bits of the visitor's hash; 0 for none
    arm: Array | int = 0
    snapshot: Array | None = None  # the sequence number that decided, as uint32; 0 for none
    propensity: Singles | None = None  # the chance of the layout shown; 0 for none
    readings: Readings | None = None  # of its "number" and "text" keys, whose codes are 1 where it has one

    def at(self, rows: Ints) -> "Impressions":
        columns: list[Any] = [each.take(rows, axis=0) if isinstance(each, np.ndarray) else each for each in self]
        return Impressions(*columns)


class Conversions(NamedTuple):
    key: Hashes
    time_ms: Ints
    experiment: Array | int = ANY_EXPERIMENT
    second_key: Flags | bool = False  # a further row for one record: it can convert, but is not counted again
    metric: Hashes | None = None  # of its name, from `metric_hashes`; None if no conversion names one
    value: Floats | None = None  # NaN where there is none
    id: Hashes | None = None  # of its own id; 0 where there is none
    order: Flags | None = None  # it is keyed by visitor, and is the goal of an experiment that attributes so


class Aliases(NamedTuple):
    visitor: Hashes  # as the key of an event
    alias: Hashes
    time_ms: Ints


def metric_hashes(names: Sequence[str]) -> Hashes:
    """0 stands for no metric."""
    return np.array(
        [xxh3_64_intdigest(name.encode("utf-8", "surrogatepass")) if name else 0 for name in names], np.uint64
    )
