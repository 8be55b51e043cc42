"""Each visitor's past orders and refunds, so that a copy or a refund is known for one long after its order's trial.

An order here is a conversion that the reader marks as one: it has a visitor, it has an id or a value, and it is the
goal of an experiment that attributes by visitor. Among the orders of one person and metric, over WEEKS whole weeks:

1. One that has the identity of an earlier one is its copy, and counts for no trial.
2. A refund belongs to the order with its id, or else to the latest order before it. It counts only for that order's
   trial. If there is no such order, it counts for the trial in which it is dated.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from stream.arrays import Array, Flags, Hashes, Ints
from stream.jit import kernel
from stream.join.remembered import Remembered, oldest_in_force_ms, push, week_of
from stream.join.rows import REFUND, bucket_of, stamp_of, time_of
from stream.records.checkpoint import RememberedState
from stream.records.visitors import ORDER

MAX_ORDERS = 256  # of one visitor id; beyond this, the earliest are forgotten

# A row (records/visitors.py has its layout) holds a conversion's key, time, metric's code, the number of the
# experiment that it names or 0, and the `identity` that its copies share. `order` is the identity that an order with
# its id has. Of copies within one week, only the earliest has a row.

PastOrders: TypeAlias = tuple[Array, Ints]  # one group's rows in order of time, and the member that each is of


class Orders(Remembered):
    def __init__(self, state: RememberedState, note: Callable[[Array], None]) -> None:
        super().__init__(ORDER, 1, state, note)

    def add(self, orders: Array) -> None:
        self._make_room(len(orders))
        self._changed(self._put(orders.compress(self._recent(orders["time_ms"]))))

    def of(self, keys: Hashes) -> Array:
        """The rows of these distinct keys."""
        return self._rows.take(_with_keys(self._rows, self._heads, self._next, keys)) if self.size else self._rows[:0]

    def _put(self, orders: Array) -> Ints:
        changed = np.empty(len(orders), np.int64)
        self.size, count = _put(self._rows, self._heads, self._next, self.size, orders, MAX_ORDERS, changed)
        return changed[:count]

    def _index(self) -> None:
        _index(self._rows, self._heads, self._next, self.size)

    def _replay(self, rows: Array) -> None:
        self._put(rows)


@kernel
def _index(rows: Array, heads: Array, following: Array, size: int) -> None:
    for at in range(size):
        push(heads, following, rows[at]["key"], at)


@kernel
def _put(
    rows: Array, heads: Array, following: Array, size: int, new: Array, most: int, changed: Ints
) -> tuple[int, int]:
    """Returns the table's new size, and how many rows it has listed in `changed`."""
    count = 0
    for index in range(len(new)):
        order = new[index]
        at, same, earliest, own = heads[bucket_of(order["key"], len(heads))], -1, -1, 0
        while at >= 0:
            row = rows[at]
            if row["key"] == order["key"]:
                own += 1
                alike = row["identity"] == order["identity"] and row["experiment"] == order["experiment"]
                if alike and week_of(row["time_ms"]) == week_of(order["time_ms"]):
                    same = at
                if earliest < 0 or row["time_ms"] < rows[earliest]["time_ms"]:
                    earliest = at
            at = following[at]
        if same >= 0:
            at = same if order["time_ms"] < rows[same]["time_ms"] else -1
        elif own >= most:
            at = earliest if order["time_ms"] > rows[earliest]["time_ms"] else -1
        else:
            at, size = size, size + 1
            push(heads, following, order["key"], at)
        if at >= 0:
            rows[at], changed[count] = order, at
            count += 1
    return size, count


@kernel
def _with_keys(rows: Array, heads: Array, following: Array, keys: Hashes) -> Ints:
    found = []
    for key in keys:
        at = heads[bucket_of(key, len(heads))]
        while at >= 0:
            if rows[at]["key"] == key:
                found.append(at)
            at = following[at]
    return np.array(found)


@kernel
def recall(past: PastOrders, person: Flags, conversion: Array, experiment: int, end_ms: int) -> tuple[bool, int]:
    """Whether a conversion is a copy; and if it is a refund, the place of its order in `past`, or else -1.

    It is judged for a trial of this experiment, whose window ends at `end_ms`, and whose members `person` marks.
    """
    orders, members = past
    time_ms = time_of(conversion["stamp"])
    oldest_ms = oldest_in_force_ms(time_ms)
    counts = np.empty(len(orders), np.bool_)
    for at in range(len(orders)):
        order = orders[at]
        counts[at] = (
            person[members[at]]
            and order["metric"] == conversion["delay"]
            and (order["experiment"] == 0 or order["experiment"] == experiment)
            and oldest_ms <= order["time_ms"] <= end_ms
        )
    first = _first_with(orders, counts, conversion["visitor"])
    if first < 0:  # it is no order, or has been forgotten
        return False, -1
    stamp = stamp_of(orders[first]["time_ms"], orders[first]["experiment"])
    if stamp < conversion["stamp"] or (stamp == conversion["stamp"] and orders[first]["key"] < conversion["key"]):
        return True, -1
    if not conversion["flags"] & REFUND:
        return False, -1
    by_id = _first_with(orders, counts, orders[first]["order"])
    if by_id >= 0:
        return False, by_id
    for at in range(len(orders) - 1, -1, -1):
        order = orders[at]
        is_earlier_order = counts[at] and not order["refund"] and order["time_ms"] <= time_ms
        if is_earlier_order and _first_with(orders, counts, order["identity"]) == at:
            return False, at
    return False, -1


@kernel
def _first_with(orders: Array, counts: Flags, identity: Array) -> int:
    for at in range(len(orders)):
        if counts[at] and orders[at]["identity"] == identity:
            return at
    return -1
