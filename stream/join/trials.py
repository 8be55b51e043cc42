"""What the join hands to the model."""

from typing import NamedTuple

from stream.arrays import Array, Codes, Ints

UNCONVERTED = -1


class Joined(NamedTuple):
    """Impressions of one experiment, settled or open."""

    time_ms: Ints
    codes: Codes
    delay_ms: Ints  # from 0 to the window, until the first conversion; or UNCONVERTED
    visitor: Array  # 32 bits of the visitor's hash; 0 for none
    arm: Array

    def take(self, rows: Array | slice) -> "Joined":
        return Joined._make(column[rows] for column in self)
