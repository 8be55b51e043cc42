"""The mean amount of an order, for each layout and context.

The mean is a sum of weights, fitted by least squares to the amounts themselves. That is right about the mean whatever
their shape and sign, which a fit to their logarithms is not. Amounts are measured in their own standard deviation, as
a probit score is, so the priors suit any currency.

As in `Adaptive`, settled orders wait until they fill a step, and a snapshot takes one more step on a copy.
"""

import copy
import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stream.arrays import Floats, Ints, Packed
from stream.experiment.features import Features
from stream.model import gaussian
from stream.model.capping import MOST_CAPPED, Cap, in_first_unit
from stream.model.pieces import most_rows
from stream.model.regression import Regression
from stream.model.state import part_of, under
from stream.model.units import MARGIN, Units
from stream.records.counts import CappedValues
from stream.records.posterior import Posterior
from stream.records.trials import Trials

_SHORTEST_STEP = 32  # orders; this many count as one period of the regression's age
_SAME_LEVEL = 128  # orders of a step that always share a base amount
_USUAL_VARIATION = 1.3  # the standard deviation over the mean, until single orders have shown it
_USUAL_WEIGHT = 4  # that guess counts as this many orders
_LEAST_VARIATION = 0.3  # for fixed prices, where the true figure is 0
_SPREAD_MEMORY = 20_000  # orders


class AmountEstimate(NamedTuple):
    posterior: Posterior  # of the mean amount, in `unit`s
    unit: float  # in the currency of most orders
    magnitude: float  # the mean of the amounts' magnitudes, in `unit`s
    capped: CappedValues


class _Spread(NamedTuple):
    """How large amounts are, and how much they vary from one order to the next."""

    orders: float = 0.0
    magnitude: float = 0.0
    freedom: float = 0.0  # the degrees of freedom of `deviation`
    deviation: float = 0.0  # the root of the sum of squares about each batch's mean

    @property
    def unit(self) -> float:
        """The standard deviation, or 1 while every amount has been 0."""
        guess = _USUAL_VARIATION * self.magnitude * math.sqrt(_USUAL_WEIGHT)
        sd = math.hypot(self.deviation, guess) / math.sqrt(self.freedom + _USUAL_WEIGHT)
        return max(sd, _LEAST_VARIATION * self.magnitude) or 1.0

    def after(self, counts: Ints, values: Floats) -> "_Spread":
        kept = min(1.0, _SPREAD_MEMORY / max(self.orders, 1))
        orders = self.orders * kept + float(counts.sum())
        magnitude = self.magnitude * (self.orders * kept / orders) + float(np.abs(values / orders).sum())
        single = values[counts <= 1]  # a sum of several orders does not show how they varied
        deviations = single - single.mean() if len(single) else single
        deviation = math.hypot(self.deviation * math.sqrt(kept), *deviations.tolist())
        return _Spread(orders, magnitude, self.freedom * kept + max(len(single) - 1, 0), deviation)


class Amounts:
    """Takes orders as `capping.as_orders` gives them: rows with at least one order, counted in `conversions`."""

    def __init__(self, features: Features) -> None:
        self._features, self._regression = features, Regression(features, gaussian.fit_levels)
        self._units, self._cap, self._spread = Units.fresh(), Cap.fresh(), _Spread()
        self._waiting = Trials.empty(len(features.catalog.columns))
        # Single orders that were capped, and the part of each that was learned. The rest is learned if the cap rises
        # past them, so the first of a variant's rare large orders count in the end.
        self._held, self._held_learned = self._waiting, np.zeros(0)
        self._capped_sums = 0  # rows of tables, which are capped for good

    @property
    def unconverged(self) -> int:
        return self._regression.unconverged

    def learn(self, orders: Trials) -> None:
        waiting = Trials.concatenated([self._waiting, _slim(orders)])
        while len(waiting) >= (step := self._step()) + MARGIN:
            self._units, values = self._units.after(waiting[:step], waiting[step : step + MARGIN])
            rows = self._prepared(waiting[:step], values, _periods(step))
            self._regression.step(rows, step // _SHORTEST_STEP)
            waiting = waiting[step:]
        self._waiting = waiting[np.arange(len(waiting))]  # a copy, which lets the rest go

    def fold(self, orders: Trials) -> None:
        """One piece of a table, in order of period."""
        if orders.values.any():  # a table with no values says nothing about them
            self._units, values = in_first_unit(self._units, orders)
            rows = self._prepared(orders, values, orders.time_ms)
            self._regression.fold(rows)

    def estimate(self, still_open: Trials) -> AmountEstimate:
        """Having also seen the orders of open trials. Leaves the state as it is."""
        own = copy.copy(self)
        own._regression = copy.copy(self._regression)
        rows = Trials.concatenated([self._waiting, _slim(still_open)])
        if len(rows):
            rows = rows[np.argsort(rows.time_ms, kind="stable")]
            own._units, values = in_first_unit(self._units, rows)
            rows = own._prepared(rows, values, _periods(len(rows)))
        posterior = own._regression.estimate(rows, some_open=len(still_open) > 0).published()
        self._regression.unconverged = own.unconverged
        unit, currency = own._spread.unit, own._units.to_commonest
        capped = CappedValues(len(own._held) + own._capped_sums, own._cap.limit * currency or None, own._units.rescaled)
        return AmountEstimate(posterior, unit * currency, own._spread.magnitude / unit, capped)

    def grow(self, features: Features) -> None:
        self._features = features
        self._regression.grow(features)
        self._waiting, self._held = (
            t.with_codes(features.catalog.padded(t.codes)) for t in (self._waiting, self._held)
        )

    def state(self) -> dict[str, Packed]:
        own = {"numbers": np.array([self._capped_sums, *self._spread]), "held_learned": self._held_learned}
        return {name: Packed.of(array) for name, array in own.items()} | under(
            regression=self._regression.state(),
            units=self._units.state(),
            cap=self._cap.state(),
            waiting=_packed(self._waiting),
            held=_packed(self._held),
        )

    def restore(self, state: dict[str, Packed]) -> None:
        capped_sums, *spread = state["numbers"].unpack(np.float64).tolist()
        self._capped_sums, self._spread = int(capped_sums), _Spread(*spread)
        self._regression.restore(part_of(state, "regression"))
        self._units, self._cap = Units.restored(part_of(state, "units")), Cap.restored(part_of(state, "cap"))
        self._waiting, self._held = _unpacked(part_of(state, "waiting")), _unpacked(part_of(state, "held"))
        self._held_learned = state["held_learned"].unpack(np.float64)

    def _step(self) -> int:
        """Steps grow to 256 orders, and in a long experiment to 2,048, so that a busy one takes few of them."""
        age = self._regression.periods
        longest = min(64, max(8, age // 128), most_rows(self._features) // _SHORTEST_STEP)
        return _SHORTEST_STEP * min(1 + age // 8, longest)

    def _prepared(self, orders: Trials, values: Floats, periods: Ints) -> Trials:
        """Caps the values, moves the regression to the new unit, and gives the rows that it is to fit."""
        orders = replace(_slim(orders), value=values)
        self._cap, learned = self._cap.after(orders)
        over, single = learned != values, orders.conversions == 1
        self._capped_sums += int((over & ~single).sum())
        freed = np.abs(self._held.values) <= self._cap.limit
        codes = np.concatenate([orders.codes, self._held.codes[freed]])
        totals = np.r_[learned, (self._held.values - self._held_learned)[freed]]
        counts = np.r_[orders.conversions, np.zeros(freed.sum(), np.int64)]  # those orders were counted before
        self._held = Trials.concatenated([self._held[~freed], orders[over & single]])[-MOST_CAPPED:]
        self._held_learned = np.r_[self._held_learned[~freed], learned[over & single]][-MOST_CAPPED:]

        old_unit, self._spread = self._spread.unit, self._spread.after(counts, totals)
        self._regression = self._regression.rescaled(old_unit / self._spread.unit)
        periods = np.r_[periods, np.full(freed.sum(), periods[-1])]
        return Trials.counted(periods, codes, counts, totals / self._spread.unit).summed()


def _periods(orders: int) -> Ints:
    """Labels for this many orders in a row. The last period also takes those that are left over."""
    periods: Ints = np.minimum(np.arange(orders) // _SAME_LEVEL, max(orders // _SAME_LEVEL - 1, 0))
    return periods


def _slim(orders: Trials) -> Trials:
    """With only the columns that are needed here, and with each order dated by its conversion."""
    time_ms = orders.time_ms if orders.delay_ms is None else orders.time_ms + orders.delay_ms
    return replace(Trials.counted(time_ms, orders.codes, orders.conversions, orders.conversions), value=orders.values)


def _packed(orders: Trials) -> dict[str, Packed]:
    return {"time_ms": Packed.of(orders.time_ms), "codes": Packed.of(orders.codes), "value": Packed.of(orders.values)}


def _unpacked(state: dict[str, Packed]) -> Trials:
    time_ms = state["time_ms"].unpack(np.int64)
    ones = np.ones_like(time_ms)
    rows = Trials.counted(time_ms, state["codes"].unpack(np.uint16), ones, ones)
    return replace(rows, value=state["value"].unpack(np.float64))
