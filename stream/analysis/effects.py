"""What the posterior says about each variant, each pair of slots and each context."""

from itertools import combinations

import numpy as np

from stream.analysis.design import Design
from stream.analysis.fit import Fit
from stream.analysis.layouts import Layouts
from stream.analysis.rates import Audience, estimate
from stream.analysis.result import ContextBest, PairEffect, VariantEffect
from stream.arrays import Codes, Floats, Ints
from stream.experiment.features import Group
from stream.experiment.file import Experiment
from stream.records.trials import Trials

_MAX_PAIRS = 4
_MAX_CONTEXT_VALUES = 24
_CLEAR = 0.975  # a pair of slots matters if one of its cells has this chance of being above zero, or below


class EffectEstimates:
    """`rate` is the fit of the conversion rate, which is `goal` itself unless the goal has a value."""

    def __init__(self, experiment: Experiment, design: Design, layouts: Layouts, goal: Fit, rate: Fit | None) -> None:
        self._experiment, self._design, self._weights = experiment, design, goal.joint.weights
        self._layouts, self._rates, self._audience, self._rate = layouts, goal.rates, goal.audience, rate
        self._codes: dict[str, Ints] = {}  # today's variants, counted from 0
        self._shares = goal.audience.shares(design)  # the loop adds an even share for each of today's variants
        for slot, names in experiment.slots.items():
            column = layouts.columns[slot]
            self._codes[slot] = np.array([design.catalog.columns[column].values.index(name) for name in names])
            self._shares[design.span(column)][self._codes[slot]] = 1 / len(names)

    def variants(self, winners: Codes, tallies: Trials) -> list[VariantEffect]:
        """`winners` has each draw's best layout."""
        found = []
        for slot, names in self._experiment.slots.items():
            column, codes = self._layouts.columns[slot], self._codes[slot]
            averages = np.array([self._average_with(column, code) for code in codes], np.float32)
            rates = self._rates.of_scores(averages @ self._weights)
            size = self._design.sizes[column] + 1
            shown = np.bincount(tallies.codes[:, column], tallies.impressions, size)[codes + 1]
            chances = np.bincount(winners[:, column], minlength=size)[codes + 1] / len(winners)
            ratios = self._rates.ratio(rates, rates.mean(axis=0))
            for name, count, draws, chance in zip(names, shown, ratios, chances, strict=True):
                found.append(VariantEffect(slot, name, int(count), estimate(draws - 1), float(chance)))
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

    def by_context(self, overall: Codes) -> list[ContextBest]:
        """For the context values seen most, in the order of the experiment file."""
        seen = []
        for key, values in self._experiment.context.items():
            column = self._layouts.columns[key]
            for value in values:
                audience = self._audience.where(column, self._design.catalog.columns[column].values.index(value) + 1)
                if len(audience.codes):
                    seen.append((key, value, audience))
        largest = np.argsort([-audience.impressions.sum() for _, _, audience in seen], stable=True)
        return [self._best_for(*seen[index], overall) for index in sorted(map(int, largest[:_MAX_CONTEXT_VALUES]))]

    def _best_for(self, key: str, value: str, audience: Audience, overall: Codes) -> ContextBest:
        mean, shares = self._weights.mean(axis=1), audience.shares(self._design)
        contenders = np.vstack([overall, self._layouts.contenders(mean[None], shares)])
        best = contenders[self._rates.mean_scores(contenders, shares).argmax()]
        own, other = self._rates.of_layouts(np.stack([best, overall]), audience)
        impressions = int(audience.impressions.sum())
        named, gain = self._layouts.named(best), estimate(self._rates.ratio(own, other) - 1)
        if not self._experiment.goal.value:
            return ContextBest(key, value, impressions, named, estimate(own), gain)
        rate = estimate(self._rate.rates.of_layouts(best[None], audience)[0]) if self._rate else None
        return ContextBest(key, value, impressions, named, rate, gain, estimate(own))

    def _average_with(self, column: int, code: int) -> Floats:
        shares = self._shares.copy()
        shares[self._design.span(column)] = np.arange(self._design.sizes[column]) == code
        return self._design.average(shares)

    def _interaction(self, first: str, second: str) -> Floats:
        """Draws of the pair's table of weights, less what its rows and columns have in common."""
        design, block = self._design, (self._layouts.columns[first], self._layouts.columns[second])
        term = design.blocks.index(block)
        table = self._weights[design.starts[term] : design.starts[term + 1]].reshape(
            *(design.sizes[c] for c in block), -1
        )
        table = table[np.ix_(self._codes[first], self._codes[second])]
        table = table - table.mean(axis=0)
        return np.asarray(table - table.mean(axis=1, keepdims=True), np.float64)
