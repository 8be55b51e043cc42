"""The mean amount of an order, for each layout and context.

The mean is a sum of weights, fitted by least squares to the amounts themselves. That is right about the mean whatever
their shape and sign. Amounts are capped (see `capping`) and split in two (see `split`), and each part has a regression,
in which it is measured in its own standard deviation as a probit score is. So the priors suit any currency.

As in `Adaptive`, settled orders wait until they fill a step, and a snapshot takes one more step on a copy.
"""

import copy
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stream.arrays import Floats, Ints, Packed, Singles
from stream.experiment.features import Features
from stream.model import gaussian
from stream.model.capping import MOST_CAPPED, Cap, in_first_unit
from stream.model.large_orders import LargeOrders
from stream.model.learned_priors import LearnedPriors
from stream.model.observations import LevelRuns
from stream.model.pieces import most_rows, period_labels
from stream.model.regression import Regression
from stream.model.split import Split
from stream.model.state import part_of, under
from stream.model.units import MARGIN, Units
from stream.records.counts import CappedValues
from stream.records.posterior import Posterior
from stream.records.trials import Trials

_SHORTEST_STEP = 32  # orders; this many count as one period of the regression's age
_SAME_LEVEL = 128  # orders of a step that always share a base amount
# The usual size of a variant's effect, in each part's standard deviations. Layouts seldom differ in the tail.
_BODY_SD, _TAIL_SD = 0.04, 0.014
_ROOM = 0.25  # for each part's correlations on a large page, as a share of the rate's; orders are far fewer than trials


class AmountEstimate(NamedTuple):
    parts: list[Posterior]  # independent; their scores add up to the mean amount, in `unit`s
    unit: float  # the mean of the amounts' magnitudes, in the currency of most orders; 0 if all have been 0
    capped: CappedValues

    @property
    def mean(self) -> Singles:
        mean: Singles = np.sum([part.mean for part in self.parts], axis=0)
        return mean


class _Batch(NamedTuple):
    body: Trials
    tail: Trials
    runs: LevelRuns | None  # found from the bodies, where one large order does not look like a move of the base amount


class AmountModel:
    """Takes orders as `capping.as_orders` gives them: rows with at least one order, counted in `conversions`."""

    def __init__(self, features: Features) -> None:
        self._features = features
        self._body = Regression(
            features, gaussian.fit_levels, LearnedPriors(features, _BODY_SD), _ROOM, probes_falls=True
        )
        self._tail = Regression(features, gaussian.fit_levels, LearnedPriors(features, _TAIL_SD), _ROOM)
        self._large = LargeOrders.none(features.size)
        self._units, self._cap, self._split = Units.fresh(), Cap.fresh(), Split()
        self._waiting = Trials.empty(len(features.catalog.columns))
        # Single orders that were capped, and the part of each that was learned. The rest is learned if the cap rises
        # past them, so the first of a variant's rare large orders count in the end.
        self._held, self._held_learned = self._waiting, np.zeros(0)
        self._capped_sums = 0  # rows of tables, which are capped for good
        self.kept = 1.0  # as for a `Model`

    @property
    def unconverged(self) -> int:
        return self._body.unconverged + self._tail.unconverged

    @property
    def wants_probe(self) -> bool:
        return self._body.wants_probe or self._tail.wants_probe

    def learn(self, orders: Trials) -> None:
        self.kept = 1.0
        waiting = Trials.concatenated([self._waiting, _slim(orders)])
        while len(waiting) >= (step := self._step()) + MARGIN:
            self._units, values = self._units.after(waiting[:step], waiting[step : step + MARGIN])
            batch = self._prepared(waiting[:step], values, period_labels(step, _SAME_LEVEL))
            if (kept := self._body.step(batch.body, step // _SHORTEST_STEP, batch.runs)) < 1:
                self._tail.forget(kept)  # it is too noisy to notice the same change as soon
            # The tail also forgets when it has taken one large order for an effect. That is no change to tell of.
            self._tail.step(batch.tail, step // _SHORTEST_STEP, batch.runs)
            self.kept *= kept
            waiting = waiting[step:]
        self._waiting = waiting[np.arange(len(waiting))]  # a copy, which lets the rest go

    def fold(self, orders: Trials) -> None:
        """One piece of a table, in order of period."""
        if orders.values.any():  # a table with no values says nothing about them
            self._units, values = in_first_unit(self._units, orders)
            batch = self._prepared(orders, values, orders.time_ms, of_table=True)
            self._body.fold(batch.body, batch.runs)
            self._tail.fold(batch.tail, batch.runs)

    def estimate(self, still_open: Trials) -> AmountEstimate:
        """Having also seen the orders of open trials. Leaves the state as it is."""
        own, orders = copy.copy(self), Trials.concatenated([self._waiting, _slim(still_open)])
        batch = _Batch(orders, orders, None)
        if len(orders):
            orders = orders[np.argsort(orders.time_ms, kind="stable")]
            own._units, values = in_first_unit(self._units, orders)
            batch = own._prepared(orders, values, period_labels(len(orders), _SAME_LEVEL))
        split, currency = own._split, own._units.to_commonest
        body = own._body.estimate(batch.body, batch.runs)
        tail = own._tail.estimate(batch.tail, batch.runs).widened(own._large.prior_variances() / split.sds[1] ** 2)
        parts = list(map(Posterior.scaled, (body.published(), tail.published()), split.sds / (split.magnitude or 1)))
        capped = CappedValues(len(own._held) + own._capped_sums, own._cap.limit * currency or None, own._units.rescaled)
        return AmountEstimate([*parts, own._extra_spread()], split.magnitude * split.knee * currency, capped)

    def grow(self, features: Features) -> None:
        self._large = self._large.moved(features.places_of(self._features), features.size)
        self._features = features
        self._body.grow(features)
        self._tail.grow(features)
        self._waiting, self._held = (
            t.with_codes(features.catalog.padded(t.codes)) for t in (self._waiting, self._held)
        )

    def state(self) -> dict[str, Packed]:
        own = {
            "numbers": np.array([self._capped_sums, *self._split]),
            "held_learned": self._held_learned,
            "large": np.array(self._large),
        }
        return {name: Packed.of(array) for name, array in own.items()} | under(
            body=self._body.state(),
            tail=self._tail.state(),
            units=self._units.state(),
            cap=self._cap.state(),
            waiting=_packed(self._waiting),
            held=_packed(self._held),
        )

    def restore(self, state: dict[str, Packed]) -> None:
        capped_sums, *split = state["numbers"].unpack(np.float64).tolist()
        self._capped_sums, self._split = int(capped_sums), Split(*split)
        self._body.restore(part_of(state, "body"))
        self._tail.restore(part_of(state, "tail"))
        self._large = LargeOrders(*state["large"].unpack(np.float64))
        self._units, self._cap = Units.restored(part_of(state, "units")), Cap.restored(part_of(state, "cap"))
        self._waiting, self._held = _unpacked(part_of(state, "waiting")), _unpacked(part_of(state, "held"))
        self._held_learned = state["held_learned"].unpack(np.float64)

    def _extra_spread(self) -> Posterior:
        """More spread for the draws. Orders that are still capped count here as far as today's cap allows."""
        magnitude, held = self._split.magnitude or 1, self._held
        tails = np.minimum(np.abs(held.values), self._cap.limit) / (self._split.knee or 1)
        large = self._large.after(self._features, held.codes, np.zeros(len(held), np.int64), tails, magnitude)
        sd = large.extra_sds(self._features, magnitude).astype(np.float32)
        return Posterior(np.zeros_like(sd), sd)

    def _step(self) -> int:
        """How many orders the next step takes. Steps grow, so that a busy experiment takes few of them.

        A step is an eighth of the orders so far until it has 256. Later it is a 128th of them, until it has 2,048.
        """
        age = min(self._body.periods, self._tail.periods)
        periods = min(1 + age // 8, max(8, age // 128), 64)
        return _SHORTEST_STEP * min(periods, most_rows(self._features) // _SHORTEST_STEP)

    def _prepared(self, orders: Trials, values: Floats, periods: Ints, *, of_table: bool = False) -> _Batch:
        """Caps and splits the values, and moves both regressions to their new scales. Changes no part in place."""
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

        old_sds, self._split = self._split.sds, self._split.after(counts, totals)
        sds, parts = self._split.sds, self._split.parts(counts, totals)
        self._body, self._tail = map(Regression.rescaled, (self._body, self._tail), old_sds / sds)
        self._large = self._large.after(self._features, codes, counts, parts[1], self._split.magnitude)
        periods = np.concatenate([periods, np.full(freed.sum(), periods[-1])])
        body, tail = (Trials.counted(periods, codes, counts, part).summed() for part in parts / sds[:, None])
        return _Batch(body, tail, self._body.runs(body, of_table=of_table))


def _slim(orders: Trials) -> Trials:
    """With only the columns that are needed here, and with each order dated by its conversion."""
    rows = Trials.counted(orders.conversion_ms, orders.codes, orders.conversions, orders.conversions)
    return replace(rows, value=orders.values)


def _packed(orders: Trials) -> dict[str, Packed]:
    return {"time_ms": Packed.of(orders.time_ms), "codes": Packed.of(orders.codes), "value": Packed.of(orders.values)}


def _unpacked(state: dict[str, Packed]) -> Trials:
    time_ms = state["time_ms"].unpack(np.int64)
    ones = np.ones_like(time_ms)
    rows = Trials.counted(time_ms, state["codes"].unpack(np.uint16), ones, ones)
    return replace(rows, value=state["value"].unpack(np.float64))
