"""All that the join remembers, and the steps that keep it consistent: rows are appended, and then matched."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from stream.arrays import Array, Hashes, Ints
from stream.join.aliases import Links, People
from stream.join.floods import SpareRows
from stream.join.matching import match
from stream.join.orders import Orders
from stream.join.rows import (
    COPY,
    GONE,
    LATE,
    MATCHED,
    MAX_LANE,
    OPEN,
    REPEATED,
    SECOND_KEY,
    STATES,
    WAITING,
    Rows,
    Sides,
    distinct,
    lane_of,
)
from stream.join.settled import Settled
from stream.join.timing import Lanes
from stream.records.checkpoint import JoinState

_KEYS_AT_ONCE = 100_000


class JoinStore:
    """`note` is given each change to the aliases and the orders, for their journal."""

    def __init__(self, state: JoinState, note: Callable[[Literal["links", "orders"], Array], None]) -> None:
        self.state, self.lanes = state, Lanes(state)
        self.census = np.zeros((MAX_LANE + 1, STATES), np.int64)  # see matching.py
        self.table, self.settled = Rows(self.lanes.hold), Settled()
        self.links = Links(state.aliases, partial(note, "links"))
        self.orders = Orders(state.orders, partial(note, "orders"))
        self.spare = SpareRows(state, self.table, self.lanes, self.people)

    @property
    def needed_from_ms(self) -> int:
        """No row of the table, nor any that a restore would read, is dated before this."""
        return self.state.watermark_ms - self.lanes.longest_hold_ms()

    def people(self, keys: Hashes) -> People:
        return self.links.people(distinct(keys), self.needed_from_ms)

    def append(self, rows: Array, sides: Sides) -> Hashes:
        """Returns the keys that need matching: those that another row or a link has."""
        trials = np.bincount(lane_of(rows["stamp"][rows["state"] == OPEN]))
        self.census[: len(trials), OPEN] += trials
        self.census[0, WAITING] += _count_waiting(rows)
        return np.concatenate([self.table.append(rows, sides), self.links.linked(rows["key"], self.needed_from_ms)])

    def discard(self, places: Ints) -> None:
        """Drops these conversions and settled trials."""
        self.census[0, WAITING] -= _count_waiting(self.table.rows[places])
        self.table.rows["state"][places] = GONE

    def match(self, keys: Hashes, *, new_rows: int = 0, counted: bool = True) -> None:
        """The table's last `new_rows` have just arrived. A restore is not `counted`, since its events were before."""
        keys, state, census, first_new = distinct(keys), self.state, self.census, self.table.size - new_rows
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            people = self.links.people(keys[start : start + _KEYS_AT_ONCE], self.needed_from_ms)
            match(self.table, people, self.orders.of(people.keys), self.lanes, state.watermark_ms, first_new, census)
        if counted:
            state.matched += int(census[0, MATCHED])
            state.late_conversions += int(census[0, LATE])
            state.duplicate_conversions += int(census[0, COPY] + census[0, REPEATED])
        census[0, MATCHED:] = census[0, COPY] = 0


def _count_waiting(rows: Array) -> int:
    return int(np.count_nonzero((rows["state"] == WAITING) & (rows["flags"] & SECOND_KEY == 0)))
