"""Finding stretches of orders whose amounts came in another unit, such as a day in cents.

Capping cannot mend these: there are too many, so they would raise the cap, and would then outweigh all other days.
A stretch is taken to be in another unit when all three of these hold:

- Its orders are far from the usual amount, all on the same side, and lie closer together in time than chance allows.
  Rare large orders are spread among the others, so they do not pass.
- On average they are at least 30 times too large or too small. A sale does not do that.
- No variant or context value accounts for that, as a dear plan that has just won the traffic would.

Its amounts are then divided by the nearest power of ten. Amounts are compared by the logarithms of their magnitudes.
"""

import math
from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Codes, Flags, Floats, Ints, Packed
from stream.grouping import sums
from stream.records.trials import Trials, padded

MARGIN = 16  # orders after a batch that are looked at with it, so that its end does not cut a stretch short
_REMEMBERED = 512  # orders that say what is usual
_FIRST = 9  # until there are enough of those, the first few do
_FAR = math.log10(11)  # not 10, where round prices would lie exactly on the edge
_LEAST_SHIFT = math.log10(30)
_SURE = 17.0  # nats: three orders in a row, if none of the others is far
_MOST_VOTES = 8  # for a row that sums several orders
_MOST_POWER = 12
_MOST_STRETCHES = 4  # on each side, in one batch


class _Orders(NamedTuple):
    time_ms: Ints  # of the conversion, since that is when the unit was wrong
    codes: Codes
    votes: Ints
    logs: Floats  # as they came
    powers: Ints  # of ten, by which they were divided

    @classmethod
    def of(cls, orders: Trials) -> "_Orders":
        orders = orders[orders.values != 0]
        time_ms = orders.conversion_ms
        logs = np.log10(np.abs(orders.values)) - np.log10(orders.conversions)
        return cls(time_ms, orders.codes, np.minimum(orders.conversions, _MOST_VOTES), logs, np.zeros_like(time_ms))

    def rows(self, rows: Array | slice) -> "_Orders":
        return _Orders._make(column[rows] for column in self)

    def then(self, later: "_Orders") -> "_Orders":
        earlier = self._replace(codes=padded(self.codes, later.codes.shape[1]))
        return _Orders._make(np.concatenate([earlier[column], later[column]]) for column in range(len(self)))


class Units(NamedTuple):
    """Puts all amounts into the unit of the first ones."""

    recent: _Orders
    counts: Ints  # of orders, by the power of ten that they were divided by, from the lowest up

    @classmethod
    def fresh(cls) -> "Units":
        return cls(_Orders.of(Trials.empty(0)), np.zeros(2 * _MOST_POWER + 1, np.int64))

    @property
    def to_commonest(self) -> float:
        """The factor from the first unit to the one that most orders came in."""
        return 10.0 ** (int(self.counts.argmax()) - _MOST_POWER) if self.counts.any() else 1.0

    @property
    def rescaled(self) -> int:
        """How many orders came in another unit than the commonest."""
        return int(self.counts.sum() - self.counts.max())

    def after(self, orders: Trials, following: Trials) -> tuple["Units", Floats]:
        """The state after these orders, and their values in the first unit. `following` is only looked at."""
        # Trials settle in the order of their impressions, so a stretch's first orders come one by one among others.
        # They show as a stretch only beside the earlier ones.
        new = _Orders.of(orders)
        window = self.recent.then(new).then(_Orders.of(following))
        window = window._replace(powers=np.zeros_like(window.powers))
        by_time = np.argsort(window.time_ms, kind="stable")
        window.powers[by_time] = _powers(window.rows(by_time), self.recent)
        new = new._replace(powers=window.powers[len(self.recent.logs) :][: len(new.logs)])
        values = orders.values.copy()
        counted = sums(new.powers + _MOST_POWER, orders.conversions[values != 0], len(self.counts))
        values[values != 0] /= 10.0**new.powers
        return Units(self.recent.then(new).rows(slice(-_REMEMBERED, None)), self.counts + counted.astype(int)), values

    def state(self) -> dict[str, Packed]:
        return {name: Packed.of(array) for name, array in (self.recent._asdict() | {"counts": self.counts}).items()}

    @classmethod
    def restored(cls, state: dict[str, Packed]) -> "Units":
        kinds = np.int64, np.uint16, np.int64, np.float64, np.int64
        recent = _Orders(*(state[name].unpack(kind) for name, kind in zip(_Orders._fields, kinds, strict=True)))
        return cls(recent, state["counts"].unpack(np.int64))


def _powers(window: _Orders, recent: _Orders) -> Ints:
    """The power of ten by which each order of `window`, which is in order of time, is too large."""
    powers = np.zeros(len(window.logs), np.int64)
    if not len(powers):
        return powers
    # Orders of the same time are one period of a table. They have no order among themselves, and move together.
    bounds = np.flatnonzero(np.r_[True, np.diff(window.time_ms) != 0, True])
    usual = recent.logs - recent.powers
    first = window.logs[: bounds[np.searchsorted(bounds, min(_FIRST, len(powers)))]]
    centre = np.quantile(usual if len(usual) >= _FIRST else np.r_[usual, first], 0.5, method="lower")
    for side in (1, -1):
        for _ in range(_MOST_STRETCHES):
            found = _stretch(window._replace(powers=powers), bounds, recent, side, centre)
            if found is None:
                break
            powers[found[0]] += side * found[1]
    return np.clip(powers, -_MOST_POWER, _MOST_POWER)


def _stretch(window: _Orders, bounds: Ints, recent: _Orders, side: int, centre: float) -> tuple[slice, int] | None:
    """The clearest stretch on one side of the usual amount, and by how many powers of ten it is off."""
    far = side * (window.logs - window.powers - centre) > _FAR
    # The stretch in which far orders most outnumber the rest. Those count a little less, so a tie goes to the longer.
    lead = np.concatenate([[0], np.cumsum(np.where(far, 1.0, -0.9) * window.votes)])[bounds]
    end = int((lead - np.minimum.accumulate(lead)).argmax())
    stretch = slice(bounds[lead[: end + 1].argmin()], bounds[end])
    if far[stretch].sum() < 2:
        return None
    # It is compared with the rest of the window, and with what its own earlier orders were converted to.
    everything = recent.rows(recent.powers != 0).then(window)
    inside = np.zeros(len(everything.logs), np.bool_)
    inside[-len(far) :][stretch] = True
    logs = side * (everything.logs - everything.powers - centre)
    if max(_clustering(logs > edge, inside, everything.votes) for edge in (_FAR, _LEAST_SHIFT)) < _SURE:
        return None
    shift = logs[inside].mean() - np.median(logs[~inside])
    if min(shift, *(_shift_within(codes, logs, inside) for codes in everything.codes.T)) < _LEAST_SHIFT:
        return None
    return stretch, round(shift)


def _clustering(far: Flags, inside: Flags, votes: Ints) -> float:
    """The log-likelihood ratio for far orders having one share inside the stretch and another outside it."""
    table = sums(2 * far + inside, votes, 4).reshape(2, 2)
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
    filled = table > 0
    return float((table[filled] * np.log(table[filled] / expected[filled])).sum())


def _shift_within(codes: Codes, logs: Floats, inside: Flags) -> float:
    """How far the stretch's orders lie above those outside it that have the same code. 0 if there are none."""
    size = int(codes.max()) + 1
    counts, totals = np.bincount(codes[~inside], minlength=size), sums(codes[~inside], logs[~inside], size)
    compared = inside & (counts[codes] > 0)
    if not compared.any():
        return 0.0
    return float((logs[compared] - totals[codes[compared]] / counts[codes[compared]]).mean())
