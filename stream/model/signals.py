"""The model of a goal's rate that also learns from signals.

The goal and each signal have an adaptive model of their own, with its own base rate, change detection and delays.
They meet only in a snapshot, where the signals' weights shape the prior for the goal's. So the goal's evidence is
the same as without signals, and in the long run it decides.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from stream.arrays import Flags, Floats, Packed
from stream.experiment.features import Features, Group
from stream.model.adaptive import PERIOD, Adaptive
from stream.model.base import Early
from stream.model.funnel import Funnel
from stream.model.pieces import pieces
from stream.model.regression import RegressionEstimate
from stream.model.signal_prior import SignalFit, by_coefficient, informed_fit
from stream.model.state import part_of, under
from stream.records.posterior import Posterior, normal_cdf
from stream.records.trials import Trials

_ENOUGH_CONVERSIONS = 200  # settled ones; with fewer, the open trials also count in the funnel
_RARER = 1.0  # probits; until it has any evidence, the goal is taken to be so much rarer than any signal
_FARTHEST_LEVEL = 5.0  # probits


class WithSignals:
    learns_early = True

    def __init__(self, features: Features, signals: Sequence[str]) -> None:
        self._features, self._indices = features, sorted(map(features.catalog.metrics.index, signals))
        self._goal, self._signals = Adaptive(features), [Adaptive(features, room=1 / len(signals)) for _ in signals]
        self._funnel = Funnel.empty(len(signals))
        self._in_period = 0  # trials learned since the last period ended
        self._kept = np.ones(len(signals))  # the share of its evidence that each signal has kept since then
        self.kept = 1.0  # the goal's

    @property
    def unconverged(self) -> int:
        return sum(model.unconverged for model in (self._goal, *self._signals))

    @property
    def wants_probe(self) -> bool:
        return any(model.wants_probe for model in (self._goal, *compress(self._signals, self._linked())))

    def learn(self, trials: Trials) -> None:
        start, self.kept = 0, 1.0
        while start < len(trials):
            part = trials[start : start + PERIOD - self._in_period]
            start, self._in_period = start + len(part), (self._in_period + len(part)) % PERIOD
            self._funnel = self._funnel.plus(part, self._indices)
            for number, (index, model) in enumerate(zip(self._indices, self._signals, strict=True)):
                model.learn(part.of_metric(index))
                self._kept[number] *= model.kept
            self._goal.learn(part)
            self.kept *= self._goal.kept
            if not self._in_period:
                self._end_period()

    def fold(self, trials: Trials) -> None:
        """A table's rows may not show who sent a signal and also converted, so the funnel does not count them."""
        for piece in pieces(self._features, trials):
            self._goal.fold(Trials.counted(piece.time_ms, piece.codes, piece.impressions, piece.conversions))
            for index, model in zip(self._indices, self._signals, strict=True):
                model.fold(piece.of_metric(index))

    def posterior(self, early: Early | None = None) -> Posterior:
        funnel = self._funnel
        if early is not None and funnel.conversions < _ENOUGH_CONVERSIONS:
            for piece in early.trials():
                funnel = funnel.plus(piece, self._indices)
        goal = self._goal.estimate(None if early is None else early.cells())
        signals = [
            model.estimate(None if early is None else early.cells(index))
            for index, model in zip(self._indices, self._signals, strict=True)
        ]

        levels = [estimate.belief.overall.mean_score for estimate in (goal, *signals)]
        if not goal.belief.seen:
            levels[0] = min(levels[1:]) - _RARER
        rates, errors = _rates_and_errors(levels)
        found, ratios = funnel.regression(rates[0], rates[1:]), errors[0] / errors[1:]
        # With open windows a signal has told more than the goal. Only the trials behind both share their errors.
        trials = np.array([estimate.belief.seen for estimate in (goal, *signals)]) * errors**2
        shared = np.minimum(trials[0] / np.maximum(trials[1:], 1), 1)
        parts = found.partial * ratios, found.highest * ratios, found.partial / ratios * shared
        evidence, alone = by_coefficient(goal.fit)
        informed = informed_fit(
            evidence,
            alone,
            [
                SignalFit(by_coefficient(estimate.fit)[1], *numbers)
                for estimate, *numbers in zip(signals, *parts, strict=True)
            ],
            found.overlap / (1 - found.explained(shared)),
            # A kind of visitor who clicks much and buys little says nothing about what variants do.
            foretold=~np.isin(self._features.group_of, [Group.BIAS, Group.CONTEXT]),
        )
        fit = goal.fit.with_coefficients(informed)
        return RegressionEstimate(goal.belief, fit, informed.variance / alone.variance).published()

    def grow(self, features: Features) -> None:
        self._features = features
        for model in (self._goal, *self._signals):
            model.grow(features)

    def state(self) -> dict[str, Packed]:
        own = {"funnel": Packed.of(self._funnel.counts), "period": Packed.of(np.r_[self._in_period, self._kept])}
        return own | under(**{name: model.state() for name, model in self._by_name().items()})

    def restore(self, state: dict[str, Packed]) -> None:
        self._funnel, period = Funnel(state["funnel"].unpack(np.float64)), state["period"].unpack(np.float64)
        self._in_period, self._kept = int(period[0]), period[1:].copy()
        for name, model in self._by_name().items():
            model.restore(part_of(state, name))

    def _by_name(self) -> dict[str, Adaptive]:
        return {"goal": self._goal} | {f"signal{i}": m for i, m in zip(self._indices, self._signals, strict=True)}

    def _linked(self) -> Flags:
        """The signals that buyers plainly tend to send."""
        rates, _ = _rates_and_errors([model.mean_score for model in (self._goal, *self._signals)])
        return self._funnel.regression(rates[0], rates[1:]).linked

    def _end_period(self) -> None:
        """What is done here happens at fixed counts, so it does not depend on how trials were split into calls."""
        if self._kept.min() < 1:
            # A signal shows a change long before the goal can. If the goal kept more of the past than the signal does,
            # that would look like a signal that misleads.
            if (kept := self._kept[self._linked()].min(initial=1)) < 1:
                self._goal.forget(kept)
                self.kept *= kept
            self._kept.fill(1)
        self._funnel = self._funnel.faded()


def _rates_and_errors(levels: Sequence[float]) -> tuple[Floats, Floats]:
    """For levels in probits, their rates and the standard error that one trial leaves, again in probits."""
    probits = np.clip(levels, -_FARTHEST_LEVEL, _FARTHEST_LEVEL)
    rates = normal_cdf(probits)
    return rates, np.sqrt(2 * np.pi * rates * (1 - rates) * np.exp(probits**2))
