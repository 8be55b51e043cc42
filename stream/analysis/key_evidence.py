"""The evidence that variants' effects differ between the values of one context key.

It comes from what a fit of main effects leaves unexplained, summed into a table of values by variants. Every Bayes
factor here is made of contrasts: one set of values against another, where each variant has a Gaussian effect of its
own, and whatever a slot's variants have in common is no difference.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from stream.analysis.laplace import log_factors
from stream.analysis.main_effects import MainEffects
from stream.arrays import Array, Codes, Flags, Floats, Ints
from stream.experiment.catalog import Catalog
from stream.jit import kernel

_SD = np.array([0.0, 0.015, 0.04, 0.12, 0.35])  # in probits; all but the first are equally likely
_SLOT_CHANCE = 0.3  # that a key which matters does so for any one slot
_CHUNK_CELLS = 200_000


class KeyEvidence:
    """`table` has the axes: code of the key; score or information; variant. Slots begin at the variants `starts`."""

    def __init__(self, table: Floats, starts: Ints) -> None:
        self.table, self._starts = table, starts

    @classmethod
    def of(cls, catalog: Catalog, fit: MainEffects, key: int, recent: Flags) -> "tuple[KeyEvidence, KeyEvidence]":
        """From all rows, and from the `recent` ones."""
        slots = np.flatnonzero([column.is_slot for column in catalog.columns])
        starts = np.cumsum([0, *np.take(catalog.sizes, slots)])
        tables = np.zeros((2, catalog.sizes[key] + 1, 2, starts[-1]))
        _add_rows(fit.codes, key, slots, starts, recent.view(np.uint8), fit.slope, fit.curvature, tables)
        return cls(tables.sum(axis=0), starts[:-1]), cls(tables[1], starts[:-1])

    def grouped(self, groups: Array) -> "KeyEvidence":
        """With a new code for each of its own."""
        table = np.zeros((groups.max() + 1, *self.table.shape[1:]))
        np.add.at(table, groups, self.table)
        return KeyEvidence(table, self._starts)

    def only(self, codes: Flags) -> "KeyEvidence":
        return KeyEvidence(self.table * codes[:, None, None], self._starts)

    def of_runs(self, first: Ints, stop: Ints, within: slice) -> Floats:
        """The log Bayes factor that each run of codes differs from the other codes `within`."""
        before = np.concatenate([0 * self.table[:1], self.table.cumsum(axis=0)])
        whole, step = self.table[within].sum(axis=0), 1 + _CHUNK_CELLS // self.table.shape[2]
        runs = (before[stop[at : at + step]] - before[first[at : at + step]] for at in range(0, len(first), step))
        return np.concatenate([_over_slots(self._contrasts(run, whole)) for run in runs])

    @cached_property
    def of_each_value(self) -> Floats:
        """The log Bayes factor that each code differs from all the others."""
        return _over_slots(self._contrasts(self.table, self.table.sum(axis=0)))

    @property
    def of_all_values(self) -> float:
        """The log Bayes factor that each code has effects of its own."""
        return float(_over_slots(self._of_all_values))

    @cached_property
    def _of_all_values(self) -> Floats:
        # Each code against those before it. If the key does not matter, these contrasts are independent.
        return np.asarray(self._contrasts(self.table, self.table.cumsum(axis=0)).sum(axis=0))

    @staticmethod
    def of_all_keys(keys: Sequence["KeyEvidence"]) -> float:
        """The log Bayes factor that each code of every one of these keys has effects of its own, all of one size."""
        return float(_over_slots(np.sum([each._of_all_values for each in keys], axis=0)))

    def _contrasts(self, part: Floats, whole: Floats) -> Floats:
        """Log Bayes factors of each part against the rest of its whole, by slot and size of effects."""
        share = (part[..., 1, :] / (whole[..., 1, :] + 1e-12)).clip(0, 1)
        score, information = part[..., 0, :] - share * whole[..., 0, :], part[..., 1, :].clip(0) * (1 - share)
        narrowing = 1 + information[..., None] * _SD**2

        def by_slot(values: Floats) -> Floats:
            return np.add.reduceat(values, self._starts, axis=-2)

        # What the variants have in common is integrated out, under a prior with a standard deviation of 1.
        common, precision = by_slot(score[..., None] / narrowing), 1 + by_slot(information[..., None] / narrowing)
        evidence = by_slot(log_factors(score, information, _SD)) + (common**2 / precision - np.log(precision)) / 2
        return np.asarray(evidence[..., 1:] - evidence[..., :1])


def _over_slots(by_slot_and_size: Floats) -> Floats:
    """Averages over the sizes, and over which slots differ, given that some do."""
    slots = by_slot_and_size.shape[-2]
    of_slot = log_mean(by_slot_and_size)
    log_odds = math.log(_SLOT_CHANCE / (1 - _SLOT_CHANCE))
    # The sum over all sets of slots is a product of (1 + odds × factor), less 1 for the empty set.
    of_sets = np.logaddexp(0, log_odds + of_slot).sum(axis=-1).clip(1e-300)
    prior = math.expm1(-slots * math.log(1 - _SLOT_CHANCE))
    return np.asarray(of_sets + np.log(-np.expm1(-of_sets)) - math.log(prior))


def log_mean(logs: Floats) -> Floats:
    """Along the last axis."""
    top = logs.max(axis=-1)
    return np.asarray(top + np.log(np.exp(logs - top[..., None]).mean(axis=-1)))


@kernel
def _add_rows(
    codes: Codes, key: int, slots: Ints, starts: Ints, span: Array, slope: Floats, curvature: Floats, out: Floats
) -> None:
    values = codes[key]
    for slot in range(len(slots)):
        variants, start = codes[slots[slot]], starts[slot] - 1
        for row in range(len(slope)):
            if variants[row]:
                out[span[row], values[row], 0, start + variants[row]] += slope[row]
                out[span[row], values[row], 1, start + variants[row]] += curvature[row]
