"""Which ranges of a number, and which values of another key, get weights of their own in the report's fit.

A key is first cut finely, without looking at outcomes. Fine bins are then joined except where the evidence says that
variants' effects change, so a threshold is found closely and costs few weights. Such a choice flatters the evidence.
Each choice therefore comes with its `log_choices`: how much more evidence the chosen bins show than the key does on
average over all the bins that it might have had.
"""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stream.analysis.key_evidence import KeyEvidence, log_mean
from stream.arrays import Codes, Floats, Readings
from stream.experiment.bins import LEAST_VISITORS, MOST_TEXTS, common_texts, roundest
from stream.experiment.columns import Column
from stream.experiment.readings import numbers_of
from stream.grouping import sums

SOME_EVIDENCE = math.log(3)

_FINE_RANGES = 64
_CLEAR = math.log(10)
_MOST_CUTS = 12
# A wider range is halved even with no evidence, so that the expected loss allows for effects that change gradually.
_WIDEST_RANGE = 0.3
_COMMONEST = 12  # values of a key that get weights with no evidence


class KeyValues(NamedTuple):
    column: Column
    codes: Codes  # its code for each code of the fine column
    log_choices: float


def fine_column(column: Column, readings: Readings, spellings: Mapping[int, str]) -> Column:
    """For a number or text key, from a fair sample of its readings."""
    given = np.sort(readings[readings != 0])
    if column.kind == "text":
        edges = common_texts(given, np.zeros(len(given), np.uint32), MOST_TEXTS)[0].tolist()
    else:
        places = np.linspace(0, len(given) - 1, min(_FINE_RANGES, len(given) // LEAST_VISITORS))
        edges = [roundest(*pair) for pair in pairwise(np.unique(given[places.astype(int)]).tolist())]
    missing = len(readings) - len(given) >= LEAST_VISITORS
    return Column.with_bins(column.name, column.kind, edges, missing=missing).spelled(spellings)


class Candidate:
    """One key with its fine bins. `traffic` has the impressions of each code."""

    def __init__(self, column: Column, evidence: KeyEvidence, traffic: Floats) -> None:
        self._column, self._evidence, self._traffic = column, evidence, traffic
        self._ranges = slice(1, len(column.edges) + 2)
        of_any = evidence.of_each_value[traffic > 0]
        if column.kind == "number":
            self._roundness = _roundness(column)
            self._first_cut = self._best_cut(self._ranges)
            evidence = evidence.grouped(np.searchsorted([1, *self._halved([])], np.arange(len(traffic)), "right"))
            of_any = np.array([self._first_cut.log_factor, self._evidence.of_each_value[column.missing_code]])
        self.coarse_evidence = evidence
        self.log_factor = _of_all_or_any(evidence, of_any)

    def values(self, most: int, least: float) -> KeyValues:
        """About `most` at the most. Outcomes have a say only if the key's `log_factor` is above `least`."""
        choose = self._chosen_ranges if self._column.kind == "number" else self._chosen_names
        column, codes = choose(most, by_outcomes := self.log_factor > least)
        chosen = self._evidence.grouped(codes)
        seeming = _of_all_or_any(chosen, chosen.of_each_value[sums(codes, self._traffic) > 0])
        return KeyValues(column, codes, max(0.0, seeming - self.log_factor) * by_outcomes)

    def _chosen_names(self, most: int, by_outcomes: bool) -> tuple[Column, Codes]:
        """The commonest and those that stand out, or all if they clearly differ. The rest are pooled."""
        column, size = self._column, len(self._traffic)
        named = np.arange(1, size if column.kind == "listed" else len(column.edges) + 1)
        by_traffic, alone = named[np.argsort(-self._traffic[named], stable=True)], self._evidence.of_each_value
        all_differ = self._evidence.only(alone < max(alone.max() / 2, _CLEAR)).of_all_values > _CLEAR
        # One value that stands out makes all the others differ from their average a little.
        least = max(SOME_EVIDENCE, 0 if all_differ else alone.max() / 10) if by_outcomes else math.inf
        outstanding = [code for code in named[np.argsort(-alone[named], stable=True)] if alone[code] > least]
        usual = by_traffic[: min(_COMMONEST, most // 2)]
        wanted = [*usual, *outstanding, *by_traffic[: None if all_differ else _COMMONEST]]
        kept = np.sort(np.array(list(dict.fromkeys(wanted))[:most], np.int64))
        if column.kind == "listed":
            coarse, codes = replace(column, values=tuple(column.values[code - 1] for code in kept)), np.zeros(size)
            codes[kept] = np.arange(1, len(kept) + 1)
            return coarse, codes.astype(np.uint16)
        return self._binned([column.edges[code - 1] for code in kept])

    def _chosen_ranges(self, most: int, by_outcomes: bool) -> tuple[Column, Codes]:
        """Binary segmentation, where a step may also cut a band out of the middle of a range."""
        cuts, found = list[int](), self._first_cut
        while by_outcomes and found.log_factor > (_CLEAR if cuts else SOME_EVIDENCE):
            cuts = sorted(cuts + found.codes)
            if len(cuts) >= min(_MOST_CUTS, most - 3):
                break
            ranges = pairwise([self._ranges.start, *cuts, self._ranges.stop])
            found = max(self._best_cut(slice(*each)) for each in ranges)
        halved = self._halved(cuts)
        return self._binned([self._column.edges[c - 2] for c in (halved if len(halved) < most else cuts)])

    def _best_cut(self, within: slice) -> "_Cut":
        inner = np.arange(within.start + 1, within.stop)
        if not len(inner):
            return _Cut(-math.inf, [])
        low, high = np.triu_indices(len(inner), 1)
        first, stop = np.r_[inner, inner[low]], np.r_[np.full(len(inner), within.stop), inner[high]]
        mass = self._roundness[inner] / self._roundness[inner].sum()
        mass = np.r_[mass, mass[low] * mass[high] / 2]  # so a band is a fifth of the prior
        weighted = self._evidence.of_runs(first, stop, within) + np.log(mass / mass.sum())
        best, mean = int(weighted.argmax()), float(np.logaddexp.reduce(weighted))
        codes = [int(code) for code in (first[best], stop[best]) if code < within.stop]
        return _Cut(mean, codes)

    def _halved(self, cuts: list[int]) -> list[int]:
        before = np.r_[0, self._traffic.cumsum()] / max(self._traffic.sum(), 1)
        for first, stop in pairwise([self._ranges.start, *cuts, self._ranges.stop]):
            if (share := before[stop] - before[first]) > _WIDEST_RANGE and stop - first > 1:
                inner = np.arange(first + 1, stop)
                off_centre = (before[inner] - before[first]) / share - 0.5
                middle = inner[(np.log(self._roundness[inner]) - (off_centre / 0.1) ** 2).argmax()]
                return self._halved(sorted([*cuts, int(middle)]))
        return cuts

    def _binned(self, edges: list[int]) -> tuple[Column, Codes]:
        fine = self._column
        coarse = Column.with_bins(fine.name, fine.kind, edges, missing=bool(fine.missing_code)).spelled(fine.spellings)
        if fine.kind == "number":
            codes = coarse.bins_of(np.array([1, *fine.edges], np.uint32)).tolist()
        else:
            codes = [*coarse.bins_of(np.array(fine.edges, np.uint32)).tolist(), len(edges) + 1]
        every = [0, *codes, *[coarse.missing_code] * bool(fine.missing_code)]
        return coarse, np.array(every, np.uint16)


class _Cut(NamedTuple):
    log_factor: float  # averaged over the places where it might be
    codes: list[int]  # at which new ranges start


def _of_all_or_any(evidence: KeyEvidence, of_any: Floats) -> float:
    """The log Bayes factor that all values differ or, as likely, one of those whose factors are given."""
    return float(log_mean(np.array([evidence.of_all_values, log_mean(of_any)])))


def _roundness(column: Column) -> Floats:
    """For each code, the prior weight of a cut where it starts. Sites' thresholds are round, and those read well."""
    digits = [np.format_float_scientific(abs(edge)).split("e")[0].replace(".", "") for edge in numbers_of(column.edges)]
    return np.array([0.0, 0.0, *(8 if each in ("0", "1", "5") else {1: 4, 2: 2}.get(len(each), 1) for each in digits)])
