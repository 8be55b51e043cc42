"""Keeping a few freak amounts from deciding an experiment. The model and the report share this rule.

Amounts are first put into one unit (see `units`). The cap on an order's magnitude is then the highest of:

- Twice the third largest order. So one or two freak orders are capped, while large orders that keep coming count in
  full. "Third" goes up by one each time the number of orders doubles, from 1,000 on.
- Twenty times the median order.
- Half the standard error of the sum of all orders, since an order below that cannot decide anything.

A row of a table that sums several orders is capped only if one order at the cap could not account for its sum. It is
then taken to be that one order, and others of the median amount.
"""

import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stream.arrays import Floats, Packed
from stream.model.units import MARGIN, Units
from stream.records.counts import CappedValues
from stream.records.trials import Trials

MOST_CAPPED = 16  # the cap never rests on an order further from the top than this
# The figures of the rule above.
_RANK = 3
_MEDIANS = 20.0
_STANDARD_ERRORS = 0.5
_REMEMBERED = 512  # orders that give the median
_BATCH = 128  # orders that are put into one unit at a time
_MOST_BATCHES = 300  # for a whole record; each costs about a millisecond
_GUESSED_RATE = 0.03  # see `as_orders`


def as_orders(trials: Trials) -> Trials:
    """The same rows, with the number of orders in the place of conversions.

    An order is a trial that converted or has a value, so one that only lost money is an order too.
    A row of a table that has a value and no conversions does not say how many orders lost that money. Their number is
    guessed from its impressions, so that rows of different sizes compare by their value for each trial.
    """
    guessed = np.maximum(np.rint(trials.impressions * _GUESSED_RATE), 1) * (trials.values != 0)
    return replace(trials, conversions=np.where(trials.conversions > 0, trials.conversions, guessed).astype(np.int64))


class Cap(NamedTuple):
    largest: Floats  # the magnitudes of the largest orders, falling
    recent: Floats  # those of the latest
    rows: int = 0  # seen, leaving out those with a value of 0
    error: float = 0.0  # the root of the sum of the squares of all orders, after capping

    @classmethod
    def fresh(cls) -> "Cap":
        return cls(np.zeros(0), np.zeros(0))

    @property
    def limit(self) -> float:
        """The most that one order counts for, above or below zero."""
        return max(self._plausible(), _STANDARD_ERRORS * self.error)

    def after(self, orders: Trials) -> tuple["Cap", Floats]:
        """The cap that has also seen these orders, and their values under it."""
        values, counts = orders.values, orders.conversions
        each, weights = np.abs(values / counts)[values != 0], counts[values != 0]
        if not len(each):
            return self, values
        largest = np.sort(np.r_[self.largest, each])[: -MOST_CAPPED - 1 : -1]
        cap = Cap(largest, np.r_[self.recent, each][-max(_REMEMBERED, len(each)) :], self.rows + len(each))
        median, plausible = cap._median(), cap._plausible()
        error = plausible * math.sqrt((weights * (np.minimum(each, plausible) / plausible) ** 2).sum())
        cap = cap._replace(error=math.hypot(self.error, error))
        over = np.abs(values) > (counts - 1) * plausible + cap.limit
        usual = math.copysign(median, np.sign(values).sum())  # a freak refund leaves a row's other orders as gains
        values = np.where(over, (counts - 1) * usual + np.sign(values) * cap.limit, values)
        return cap._replace(recent=cap.recent[-_REMEMBERED:]), values

    def state(self) -> dict[str, Packed]:
        numbers = np.array([self.rows, self.error])
        return {"largest": Packed.of(self.largest), "recent": Packed.of(self.recent), "numbers": Packed.of(numbers)}

    @classmethod
    def restored(cls, state: dict[str, Packed]) -> "Cap":
        rows, error = state["numbers"].unpack(np.float64).tolist()
        return cls(state["largest"].unpack(np.float64), state["recent"].unpack(np.float64), int(rows), error)

    def _median(self) -> float:
        return float(np.sort(self.recent)[(len(self.recent) - 1) // 2])

    def _plausible(self) -> float:
        """The largest amount that the other orders make believable."""
        if not self.rows:
            return 0.0
        rank = min(_RANK + (self.rows // 1000).bit_length(), self.rows // 2 + 1, MOST_CAPPED)
        return max(2 * float(self.largest[rank - 1]), _MEDIANS * self._median())


def capped(trials: Trials) -> tuple[Trials, CappedValues]:
    """The same rows in the same order, with their values in one unit and capped; and what was changed.

    Give it single trials where there are any: once they are summed, a freak order is harder to see. Rows with no
    order play no part, and may be left out.
    """
    rows = np.flatnonzero(trials.has_goal_event)
    rows = rows[np.argsort(trials.time_ms[rows], kind="stable")]
    orders = as_orders(trials[rows])
    units, in_one_unit = in_first_unit(Units.fresh(), orders, max(_BATCH, len(orders) // _MOST_BATCHES))
    in_one_unit *= units.to_commonest
    cap, under_cap = Cap.fresh().after(replace(orders, value=in_one_unit))
    values = np.zeros(len(trials))
    values[rows] = under_cap
    changed = CappedValues(int((under_cap != in_one_unit).sum()), cap.limit or None, units.rescaled)
    return replace(trials, value=values), changed


def in_first_unit(units: Units, orders: Trials, batch: int = _BATCH) -> tuple[Units, Floats]:
    """`Units.after` for any number of orders, in order of time. They go in batches that split no period of a table."""
    values, start = np.zeros(len(orders)), 0
    while start < len(orders):
        end = int(np.searchsorted(orders.time_ms, orders.time_ms[min(start + batch, len(orders)) - 1], "right"))
        units, values[start:end] = units.after(orders[start:end], orders[end : end + MARGIN])
        start = end
    return units, values
