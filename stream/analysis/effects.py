"""What the posterior says about each variant, each pair of slots and each context."""

from collections.abc import Container
from itertools import combinations

import numpy as np

from stream.analysis.intervals import estimate
from stream.analysis.layouts import Layouts
from stream.analysis.rates import Rates
from stream.analysis.result import ContextBest, PairEffect, VariantEffect
from stream.arrays import Codes, Flags, Floats, Ints
from stream.experiment.columns import Column
from stream.experiment.features import Group
from stream.experiment.file import Experiment
from stream.grouping import sums
from stream.records.trials import Trials

_MAX_PAIRS = 4
_MAX_CONTEXT_VALUES = 24
_CLEAR = 0.975  # a pair of slots matters if one of its cells has this chance of being above zero, or below


def declared_codes(experiment: Experiment, column: Column) -> list[int]:
    """Those of a key's codes that the experiment has today, in the file's order."""
    declared = experiment.context.get(column.name, [])
    return [
        column.codes[name]
        for name in (column.values if isinstance(declared, str) else declared)
        if name in column.codes
    ]


class EffectEstimates:
    """`rate` is of conversions, and is `goal` itself unless the goal has a value."""

    def __init__(self, experiment: Experiment, layouts: Layouts, goal: Rates, rate: Rates | None) -> None:
        design = goal.design
        self._experiment, self._design, self._weights = experiment, design, goal.weights
        self._layouts, self._rates, self._audience, self._rate = layouts, goal, goal.audience, rate
        self._codes: dict[str, Ints] = {}  # today's variants, counted from 0
        self._shares = goal.audience.shares(design)  # the loop adds an even share for each of today's variants
        for slot, names in experiment.slots.items():
            column = layouts.columns[slot]
            self._codes[slot] = np.array([design.catalog.columns[column].values.index(name) for name in names])
            self._shares[design.span(column)][self._codes[slot]] = 1 / len(names)

    def variants(self, best: Codes, winners: Codes, trials: Trials) -> list[VariantEffect]:
        """`winners` has each draw's best layout."""
        swaps = list(self._layouts.swaps(best))
        swapped = np.array([best, *(codes for _, _, codes in swaps)])
        (own, *others), allowed = self._rates.of_layouts(swapped), self._layouts.may_be_served(swapped)[1:]
        costs = {
            (slot, name): estimate(self._rates.ratio(draws, own) - 1)
            for (slot, name, _), draws, may in zip(swaps, others, allowed, strict=True)
            if may
        }
        found = []
        for slot, names in self._experiment.slots.items():
            column, codes = self._layouts.columns[slot], self._codes[slot]
            averages = np.array([self._average_with(column, code) for code in codes], np.float32)
            rates = self._rates.of_scores(averages @ self._weights)
            ratios, size = self._rates.ratio(rates, rates.mean(axis=0)), self._design.sizes[column] + 1
            shown, won, value = (
                sums(trials.codes[:, column], each, size)
                for each in (trials.impressions, trials.conversions, trials.values)
            )
            chances = np.bincount(winners[:, column], minlength=size) / len(winners)
            for name, code, draws in zip(names, codes + 1, ratios, strict=True):
                found.append(
                    VariantEffect(
                        *(slot, name, int(shown[code]), estimate(draws - 1), float(chances[code]), int(won[code])),
                        value=float(value[code]) if self._experiment.goal.value else None,
                        in_best=bool(code == best[column]),
                        swap=costs.get((slot, name)),
                    )
                )
        return found

    def pairs(self, some_matter: bool) -> list[PairEffect]:
        """The pairs of slots that clearly interact, clearest first. If `some_matter`, at least the clearest one."""
        if Group.PAIR not in self._design.groups:
            return []
        ranked = []
        for slots in combinations(sorted(self._experiment.slots, key=self._layouts.columns.__getitem__), 2):
            draws = self._interaction(*slots)
            sure = max((sign * draws > 1e-6).mean(axis=2).max() for sign in (1, -1))
            ranked.append((sure, draws.mean(axis=2), slots))
        ranked.sort(key=lambda entry: (entry[0], entry[1].std()), reverse=True)
        count = max(sum(sure >= _CLEAR for sure, _, _ in ranked), some_matter)
        average = self._design.average(self._shares) @ self._weights
        found = []
        for _, mean, (first, second) in ranked[: min(count, _MAX_PAIRS)]:
            effects = self._rates.ratio(
                self._rates.of_scores(average + mean[..., None]), self._rates.of_scores(average)
            )
            names = self._experiment.slots[first], self._experiment.slots[second]
            found.append(PairEffect((first, second), *names, (effects.mean(axis=2) - 1).tolist()))
        return found

    def by_context(
        self, overall: Codes, candidates: Codes, means: Floats, trials: Trials, planned: Container[str]
    ) -> list[ContextBest]:
        """In the file's order. `means` are the candidates'.

        Of too many values it takes those of the `planned` keys, then those that gain most, then the commonest.
        """
        earned, place = means * self._audience.impressions[:, None], (candidates == overall).all(axis=1).argmax()
        seen = []
        for key in filter(self._layouts.columns.__contains__, self._experiment.context):
            column = self._layouts.columns[key]
            shown = sums(trials.codes[:, column], trials.impressions)
            for code in declared_codes(self._experiment, own := self._design.catalog.columns[column]):
                value = own.values[code - 1]
                if (rows := self._audience.codes[:, column] == code).any():
                    totals = earned[rows].sum(axis=0)
                    rank = key in planned, totals.max() - totals[place], shown[code]
                    seen.append((rank, (key, value, int(shown[code]), rows, candidates[totals.argmax()])))
        kept = sorted(range(len(seen)), key=lambda index: seen[index][0], reverse=True)[:_MAX_CONTEXT_VALUES]
        return [self._in_context(*seen[index][1], overall) for index in sorted(kept)]

    def _in_context(self, key: str, value: str, shown: int, rows: Flags, best: Codes, overall: Codes) -> ContextBest:
        audience = self._audience.where(rows)
        own, other = self._rates.of_layouts(np.stack([best, overall]), audience)
        named, gain = self._layouts.named(best), estimate(self._rates.ratio(own, other) - 1)
        if not self._experiment.goal.value:
            return ContextBest(key, value, shown, named, estimate(own), gain)
        rate = estimate(self._rate.of_layouts(best[None], audience)[0]) if self._rate else None
        return ContextBest(key, value, shown, named, rate, gain, estimate(own))

    def _average_with(self, column: int, code: int) -> Floats:
        shares = self._shares.copy()
        shares[self._design.span(column)] = np.arange(self._design.sizes[column]) == code
        return self._design.average(shares)

    def _interaction(self, first: str, second: str) -> Floats:
        """Draws of the pair's table of weights, less what its rows and columns have in common."""
        design, block = self._design, (self._layouts.columns[first], self._layouts.columns[second])
        term = design.blocks.index(block)
        weights = self._weights[design.starts[term] : design.starts[term + 1]]
        table = weights.reshape(*(design.sizes[c] for c in block), -1)[np.ix_(self._codes[first], self._codes[second])]
        table = table - table.mean(axis=0)
        return np.asarray(table - table.mean(axis=1, keepdims=True), np.float64)
