"""A batch of impressions that the join has taken, with its totals for each experiment."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from stream.arrays import Array, Flags, Ints
from stream.decide.keys import Key
from stream.events.arrays import Impressions
from stream.jit import kernel
from stream.join.reloads import Arrivals

# For some rows of a batch: their visitors and their ids, as they were sent.
Ids: TypeAlias = Callable[[Ints], tuple[list[Key | None], list[str]]]


class Totals(NamedTuple):
    number: int  # the experiment's
    received: int
    late: int
    opened: int
    mixed: int
    without_context: int
    first_ms: int  # of those that were not late
    last_ms: int


class Arrived(NamedTuple):
    batch: Impressions
    arrivals: Arrivals
    ids: Ids | None  # None if the events came as arrays

    def totals(self, lack_context: Flags) -> Iterator[Totals]:
        numbers = np.broadcast_to(self.batch.experiment, self.batch.key.shape).astype(np.int64)
        table = np.zeros((numbers.max() + 1, len(Totals._fields)), np.int64)
        _sum_up(numbers, np.require(self.batch.time_ms, np.int64, ["C", "W"]), *self.arrivals, lack_context, table)
        return map(Totals._make, table[table[:, 1] > 0].tolist())

    def rows(self, number: int, among: Flags) -> Ints:
        return np.flatnonzero(among & (self.batch.experiment == number))


@kernel
def _sum_up(numbers: Ints, time_ms: Ints, late: Flags, opened: Flags, mixed: Flags, bare: Flags, table: Array) -> None:
    for row, number in enumerate(numbers):
        table[number, 0] = number
        table[number, 1] += 1
        table[number, 2] += late[row]
        table[number, 3] += opened[row]
        table[number, 4] += mixed[row]
        table[number, 5] += bare[row]
        if not late[row]:
            table[number, 6] = min(table[number, 6] or time_ms[row], time_ms[row])
            table[number, 7] = max(table[number, 7], time_ms[row])
