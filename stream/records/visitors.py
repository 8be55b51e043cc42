"""The visitor journal: aliases and past orders, which the join remembers for weeks after their windows have closed."""

from typing import NamedTuple

import numpy as np

from stream.arrays import Array
from stream.records.envelope import read, seal

# The join keeps them in this very form. join/aliases.py and join/orders.py say what the fields hold.
LINK = np.dtype(
    [("low", "<u8"), ("high", "<u8"), ("time_ms", "<i8"), ("from_ms", "<i8"), ("cut_ms", "<i8"), ("state", "u1")]
)
ORDER = np.dtype(
    [
        ("key", "<u8"),
        ("time_ms", "<i8"),
        ("identity", "<u4"),
        ("order", "<u4"),
        ("metric", "<u2"),
        ("experiment", "<u2"),
        ("refund", "?"),
    ]
)


class VisitorEntry(NamedTuple):
    """Rows as they were after a change, oldest change first."""

    links: Array = np.zeros(0, LINK)
    orders: Array = np.zeros(0, ORDER)

    def to_bytes(self) -> bytes:
        return seal("journal", 2, (self.links.tobytes(), self.orders.tobytes()))

    @classmethod
    def from_bytes(cls, data: bytes | None) -> "VisitorEntry":
        links, orders = read("journal", data, tuple[bytes, bytes])
        return cls(np.frombuffer(links, LINK), np.frombuffer(orders, ORDER))
