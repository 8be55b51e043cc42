"""The model of a goal with a value: the rate of orders, times their mean amount.

It wraps any model of the rate. An order that only lost money is no conversion, so from the first of those the rate of
orders has a model of its own, which starts as a copy of the one for conversions.
"""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from stream.arrays import Codes, Packed
from stream.experiment.features import Features
from stream.grouping import group_rows
from stream.hashing import hash_rows
from stream.model.amount_model import AmountModel
from stream.model.base import Early, Model
from stream.model.capping import as_orders
from stream.model.pieces import most_rows, pieces
from stream.model.state import part_of, under
from stream.model.value_score import value_score
from stream.records.posterior import Posterior, ValueParts
from stream.records.trials import Trials

_SHOWN = 256  # the latest trials, whose layouts say where the score has to be accurate
_SHOWN_FOR_VARIANCE = 16  # of those; a score's variance costs far more than its mean
_MOST_OPEN_ORDERS = 20_000  # the others wait until they settle


class Value:
    def __init__(self, features: Features, new_rate: Callable[[Features], Model]) -> None:
        self._features, self._new_rate = features, new_rate
        self._conversions, self._amounts = new_rate(features), AmountModel(features)
        self._orders: Model | None = None
        self._shown: Codes = np.zeros((0, len(features.catalog.columns)), np.uint16)
        self.kept = 1.0
        self.learns_early = self._conversions.learns_early

    @property
    def unconverged(self) -> int:
        return sum(part.unconverged for part in self._parts())

    @property
    def wants_probe(self) -> bool:
        return any(part.wants_probe for part in self._parts())

    def learn(self, trials: Trials) -> None:
        if (orders := self._rate_of_orders(trials)) is not None:
            orders.learn(as_orders(trials))
        self._conversions.learn(trials)
        self._amounts.learn(as_orders(trials[trials.has_goal_event]))
        self.kept = min(self._conversions.kept, self._amounts.kept, orders.kept if orders else 1)
        self._shown = np.concatenate([self._shown, trials.codes[-_SHOWN:]])[-_SHOWN:]

    def fold(self, trials: Trials) -> None:
        for piece in pieces(self._features, trials):
            if (orders := self._rate_of_orders(piece)) is not None:
                orders.fold(replace(as_orders(piece), value=None))
            self._conversions.fold(replace(piece, value=None))  # without values its rows are summed
            self._amounts.fold(as_orders(piece[piece.has_goal_event]))
            distinct = piece.codes[group_rows(codes=piece.codes).first]
            sample = distinct[np.argsort(hash_rows(list(distinct.T)))[:_SHOWN]]
            self._shown = np.concatenate([self._shown, sample])[-_SHOWN:]

    def posterior(self, early: Early | None = None) -> Posterior:
        still_open, shown = self._read(early)
        conversions = orders = self._flattened(self._conversions.posterior(early), shown)
        if self._orders is not None or _has_losses(still_open):
            model = self._orders or self._conversions
            orders = self._flattened(model.posterior(None if early is None else early.of_orders()), shown)
        amounts = self._amounts.estimate(as_orders(still_open))
        parts = ValueParts(conversions.mean, orders.mean, amounts.mean, amounts.unit, amounts.capped)
        score = value_score(self._features, orders, amounts, shown) if amounts.unit else orders
        return replace(score, value=parts)

    def grow(self, features: Features) -> None:
        self._features, self._shown = features, features.catalog.padded(self._shown)
        for part in self._parts():
            part.grow(features)

    def state(self) -> dict[str, Packed]:
        return {"shown": Packed.of(self._shown)} | under(
            conversions=self._conversions.state(),
            orders={} if self._orders is None else self._orders.state(),
            amounts=self._amounts.state(),
        )

    def restore(self, state: dict[str, Packed]) -> None:
        self._shown = state["shown"].unpack(np.uint16)
        self._conversions.restore(part_of(state, "conversions"))
        self._orders = self._rate_from(orders) if (orders := part_of(state, "orders")) else None
        self._amounts.restore(part_of(state, "amounts"))

    def _parts(self) -> list[Model | AmountModel]:
        return [part for part in (self._conversions, self._orders, self._amounts) if part is not None]

    def _rate_of_orders(self, coming: Trials) -> Model | None:
        """None while every order has been a conversion."""
        if self._orders is None and _has_losses(coming):
            self._orders = self._rate_from(self._conversions.state())
        return self._orders

    def _rate_from(self, state: dict[str, Packed]) -> Model:
        model = self._new_rate(self._features)
        model.restore(state)
        return model

    def _flattened(self, rate: Posterior, shown: Codes) -> Posterior:
        """Scaled so that Φ(mean score) is the expected rate, which is nearer a half the less sure the score is."""
        variances = rate.variances(self._features.active(shown[-_SHOWN_FOR_VARIANCE:]))
        return rate.scaled(1 / np.sqrt(1 + variances.sum() / max(len(variances), 1)))

    def _read(self, early: Early | None) -> tuple[Trials, Codes]:
        """The open trials that have an order, and the layouts shown last."""
        orders, shown = [Trials.empty(self._shown.shape[1])], self._shown
        room = min(_MOST_OPEN_ORDERS, most_rows(self._features) // 2)
        for piece in early.trials() if early is not None and self.learns_early else ():
            orders.append(piece[np.flatnonzero(piece.has_goal_event)[:room]])
            room -= len(orders[-1])
            shown = np.concatenate([shown, piece.codes[-_SHOWN:]])[-_SHOWN:]
        return Trials.concatenated(orders), shown


def _has_losses(trials: Trials) -> bool:
    return bool(trials.values[trials.conversions == 0].any())
