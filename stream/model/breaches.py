"""The evidence that each variant breaks each guardrail, in a form that may be looked at after every trial.

For one variant and one bound, the evidence is an e-value: a likelihood ratio of "its rate is beyond the bound" to "its
rate is on the bound". If the variant keeps the bound, the chance that this ever reaches 1/p is at most p (Ville's
inequality). It is built as follows.

1. Trials are cut into periods of 256, and a variant is compared only with the control's variant in the same period.
   Given how many events the two had, their split is binomial whatever the base rate. Trials of one period are also
   of one age, so open windows need no correction for the events that are still to come.
2. In that split each trial is weighted by what its context and its other slots do to the rate (rate_ratios.py), as
   fitted to a block of periods.
3. The log likelihood ratio is scaled down by the information that this fit used up, and by the variance that
   repeat visitors add. With these estimated, the guarantee is approximate; tests/bench/guardrails.py measures it.
4. The ratio is averaged over several sizes of breach, and over the period in which the breach began. So a variant
   that breaks after a month is not protected by its good record.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Codes, Flags, Floats, Ints, Packed
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment
from stream.grouping import Groups, group_rows, sums
from stream.jit import kernel
from stream.model.rate_ratios import Cells, RateRatios
from stream.model.repeat_visitors import RepeatVisitors
from stream.records.trials import Trials

_PERIOD = 256  # trials
_SIZES = np.array([1.15, 1.5, 2.5, 5.0])  # of a breach, as multiples of the bound; their inverses for a lower bound
_SIZE_WEIGHTS: Floats = np.array([0.15, 0.25, 0.45, 0.15])
_SEVERITY = np.minimum(1, np.log(_SIZES) / np.log(2.5)) ** 2  # how much each size counts in `suspicion`
_FROM_THE_START = 0.8  # the weight of a breach that began with the first trial; later starts share the rest
_START_SCALE = 8_192  # trials; the weight of later starts falls off over about this many
_MOST_EVIDENCE = 1e100  # keeps the products finite
_MEMORIES = np.array([1_500.0, 30_000.0])  # in trials, of the metric's recent rate and of its usual one
_SURGE_RATIO, _SURGE_LOG_LIKELIHOOD = 1.7, 6.0  # of the recent rate against the usual one; a surge passes both


class Bound(NamedTuple):
    metric: str
    upper: bool
    ratio: float  # to the control's rate
    text: str  # such as "at most +20%"


def bounds_of(experiment: Experiment) -> list[Bound]:
    return [
        Bound(metric, upper, ratio, f"{words} {text}")
        for metric, guardrail in experiment.guardrails.items()
        for upper, ratio, words, text in (
            (True, guardrail.highest_ratio, "at most", guardrail.at_most),
            (False, guardrail.lowest_ratio, "at least", guardrail.at_least),
        )
        if ratio is not None
    ]


class TrialBlock(NamedTuple):
    """Single trials in order of time, grouped once for all bounds."""

    trials: Trials
    groups: Groups  # by period and codes
    period: Ints  # of each group
    start_ms: Ints  # of each period

    @classmethod
    def of(cls, trials: Trials) -> "TrialBlock":
        """Trials of one millisecond share a period, so that the order in which they arrived does not matter."""
        first_of_time = np.maximum.accumulate(np.where(np.diff(trials.time_ms, prepend=0), np.arange(len(trials)), 0))
        begins = np.diff(first_of_time // _PERIOD, prepend=-1) > 0
        period = begins.cumsum() - 1
        groups = group_rows(period, codes=trials.codes)
        return cls(trials, groups, period[groups.first], np.minimum.reduceat(trials.time_ms, np.flatnonzero(begins)))


class Breaches:
    """For one bound. Arrays have a row for each variant's code."""

    def __init__(self, bound: Bound) -> None:
        self.bound = bound
        # By column. For each code and size of breach: the e-value, and then the two sums of the Mantel-Haenszel
        # estimate of the rate ratio, in which each period is weighted by the evidence that the breach had begun.
        self._sums: dict[int, Floats] = {}
        self._since_ms: dict[int, Ints] = {}  # by column, the time from which each code's evidence counts
        self._repeats = RepeatVisitors()
        self._seen = np.zeros(1)  # trials
        self._rates = np.zeros((2, len(_MEMORIES)))  # events and trials, each fading as `_MEMORIES` says

    def count_from(self, since_ms: Mapping[int, Ints]) -> None:
        """Takes a time for each code of each slot's column. A variant whose time has changed starts afresh."""
        for column, now in since_ms.items():
            fresh = np.zeros((len(now), len(_SIZES), 3))
            fresh[:, :, 0] = _FROM_THE_START
            if (before := self._since_ms.get(column)) is not None:
                same = np.flatnonzero(before == now[: len(before)])
                fresh[same] = self._sums[column][same]
            self._sums[column], self._since_ms[column] = fresh, now

    def learn(self, block: TrialBlock, catalog: Catalog, control: Codes, until_ms: int | None = None) -> None:
        """Takes the block's trials that observed the metric, and that are not dated after `until_ms`."""
        events, counted = block.trials.metric_counts(catalog.metrics.index(self.bound.metric))
        if until_ms is not None:
            counted = counted & (block.trials.time_ms <= until_ms)
        if not counted.any():
            return
        events, (of_row, first) = events * counted, block.groups
        cells = Cells(block.period, block.trials.codes[first], sums(of_row, counted), sums(of_row, events))
        start_weights = self._note_periods(sums(cells.period, cells.events), sums(cells.period, cells.trials))
        design_effect = self._repeats.design_effect(block.trials.visitor, events, counted)
        fit = RateRatios(cells, control)
        sizes = _SIZES if self.bound.upper else 1 / _SIZES
        weighted = cells.trials * np.exp(fit.score)
        for column, own in self._sums.items():
            place, size = cells.period * len(own) + cells.codes[:, column], len(start_weights) * len(own)
            found, exposure = (sums(place, part, size).reshape(-1, len(own)) for part in (cells.events, weighted))
            exposure /= np.exp(fit.effects(column, len(own)))  # the variant's own effect is what is being tested
            scale = fit.unconfounded(column, len(own)) / design_effect
            heeded = block.start_ms[:, None] >= self._since_ms[column]
            _multiply(own, found, exposure, heeded, int(control[column]), scale, start_weights, self.bound.ratio, sizes)

    def evidence(self, column: int) -> Floats:
        return self._averaged(column, _SIZE_WEIGHTS)

    def suspicion(self, column: int) -> Floats:
        """As `evidence`, but slight breaches count for little."""
        return self._averaged(column, _SIZE_WEIGHTS * _SEVERITY)

    def ratio(self, column: int, code: int) -> float:
        """The variant's rate as a multiple of the control's, since its breach began.

        So that it is finite, the control has at least one half event at an even split, which is `evidence / 4`.
        """
        evidence, own, controls = _SIZE_WEIGHTS @ self._sums[column][code]
        return float(own / max(controls, evidence / 4))

    def is_surging(self) -> bool:
        """Whether the metric's rate over all layouts has just moved far in the bad direction, for whatever reason."""
        (found, all_found), (trials, all_trials) = self._rates
        if not found or not all_found:
            return bool(all_found and not self.bound.upper)
        expected = trials * all_found / all_trials
        ratio = found / expected if self.bound.upper else expected / found
        log_likelihood = found * np.log(found / expected) - found + expected
        return bool(ratio > _SURGE_RATIO and log_likelihood > _SURGE_LOG_LIKELIHOOD)

    def copy(self) -> "Breaches":
        return deepcopy(self)

    def state(self) -> dict[str, Packed]:
        arrays: dict[str, Array] = {"seen": self._seen, "rates": self._rates}
        for column in self._sums:
            arrays |= {f"sums {column}": self._sums[column], f"since {column}": self._since_ms[column]}
        return {name: Packed.of(array) for name, array in arrays.items()} | self._repeats.state()

    def restore(self, state: dict[str, Packed]) -> None:
        self._seen, self._rates = state["seen"].unpack(np.float64), state["rates"].unpack(np.float64)
        for column in (int(name.split()[1]) for name in state if name.startswith("sums ")):
            self._sums[column] = state[f"sums {column}"].unpack(np.float64)
            self._since_ms[column] = state[f"since {column}"].unpack(np.int64)
        self._repeats.restore(state)

    def _averaged(self, column: int, weights: Floats) -> Floats:
        averaged: Floats = self._sums[column][:, :, 0] @ weights
        return averaged

    def _note_periods(self, events: Floats, trials: Floats) -> Floats:
        """Returns each period's weight as the start of a breach."""
        seen = self._seen[0] + np.r_[0, trials.cumsum()]
        kept = np.exp((seen - seen[-1])[:, None] / _MEMORIES)
        self._seen, self._rates = seen[-1:], self._rates * kept[0] + np.array([events, trials]) @ kept[1:]
        weights: Floats = -np.diff((1 - _FROM_THE_START) / np.sqrt(1 + seen / _START_SCALE))
        return weights


@kernel
def _multiply(
    own: Floats,
    events: Floats,
    exposure: Floats,
    heeded: Flags,
    control: int,
    scale: Floats,
    start_weights: Floats,
    bound: float,
    sizes: Floats,
) -> None:
    """Takes each period's likelihood ratio into `own`. The next three arrays are by period and then by code."""
    for period in range(len(events)):
        controls, control_exposure = events[period, control], exposure[period, control]
        for code in range(1, len(own)):
            found, own_exposure = events[period, code], exposure[period, code]
            if code == control or not (heeded[period, code] and own_exposure > 0):
                continue
            share = own_exposure / (own_exposure + control_exposure)
            chance = bound * share / (bound * share + 1 - share)  # that an event is the variant's, on the bound
            for size in range(len(sizes)):
                totals = own[code, size]
                totals[0] += start_weights[period]
                if found + controls > 0:
                    totals[1] += totals[0] * found * (1 - share)
                    totals[2] += totals[0] * controls * share
                    log_ratio = found * np.log(sizes[size]) - (found + controls) * np.log1p(chance * (sizes[size] - 1))
                    factor = min(np.exp(scale[code] * log_ratio), _MOST_EVIDENCE / totals[0])
                    for part in range(3):
                        totals[part] *= factor
