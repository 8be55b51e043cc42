"""A first pass over the trials: a bounded sample from which to choose context keys, and how often each is missing."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stream.arrays import Flags, Floats
from stream.experiment.catalog import Catalog
from stream.records.trials import Trials

MAX_SAMPLE_ROWS = 300_000
MOST_VISITS = 3  # of one visitor

_COUNTERS = 1 << 22


class Survey(NamedTuple):
    """Trials in which nothing happened are many and tell little, so the sample gives those up first.

    That raises all rates in it by one factor on the odds, which leaves the comparisons between them as they were.
    """

    sample: Trials
    rows: int  # that it was drawn from
    missing: list[float]  # for each column, the share of all impressions that lack it

    @classmethod
    def of(cls, pages: Iterable[Trials], catalog: Catalog) -> "Survey":
        width, rng = len(catalog.columns), np.random.default_rng(0)
        guardrails = sum(1 << catalog.metrics.index(metric) for metric in catalog.guardrails)
        parts, shares = [Trials.empty(width)], np.ones(2)  # the shares kept of quiet trials, and of the others
        held, rows, impressions, missing = 0, 0, 0, np.zeros(width)
        visits = _Visits()
        for page in pages:
            rows, impressions = rows + len(page), impressions + int(page.impressions.sum())
            missing += lacking(catalog, page)
            parts.append(_thinned(visits.earliest(page).by_period(), shares, guardrails, rng))
            held += len(parts[-1])
            while held > MAX_SAMPLE_ROWS:
                parts = [Trials.concatenated(parts).compacted()]
                if len(sample := parts[0]) > 0.8 * MAX_SAMPLE_ROWS:
                    eventful = np.mean((sample.conversions > 0) | _has_other_event(sample, guardrails))
                    kept = np.array([1, 0.7] if eventful > 0.5 else [0.7, 1])
                    parts, shares = [_thinned(sample, kept, guardrails, rng)], shares * kept
                held = len(parts[0])
        return cls(Trials.merged(parts), rows, (missing / max(impressions, 1)).tolist())


class _Visits:
    """Keeps only each visitor's first few trials.

    Thirty keys single a visitor out. The base rates would learn each regular's own keenness, and so hide from the fit
    how little their repeated trials tell. Visitors share a fixed number of counters, which start again before
    strangers often meet in one.
    """

    def __init__(self) -> None:
        self._counts, self._total = np.zeros(_COUNTERS, np.uint8), 0

    def earliest(self, page: Trials) -> Trials:
        if page.visitor is None:
            return page
        if self._total > _COUNTERS // 2:
            self._counts[:] = self._total = 0
        kept, waiting = page.visitor == 0, np.flatnonzero(page.visitor)
        for _ in range(MOST_VISITS):
            waiting = waiting[self._counts[page.visitor[waiting] % _COUNTERS] < MOST_VISITS]
            counters, firsts = np.unique(page.visitor[waiting] % _COUNTERS, return_index=True)
            self._counts[counters] += 1
            kept[waiting[firsts]], waiting = True, np.delete(waiting, firsts)
        self._total += int(kept.sum())
        return page if kept.all() else page[kept]


def lacking(catalog: Catalog, trials: Trials) -> Floats:
    """For each column, the impressions that have no value in it."""
    return np.array([trials.impressions[codes == 0].sum() for codes in catalog.padded(trials.codes).T], np.float64)


def _has_other_event(rows: Trials, guardrails: int) -> Flags:
    """An amount, or a guardrail's metric."""
    return np.asarray((rows.values != 0) | (False if rows.metrics is None else rows.metrics & guardrails != 0))


def _thinned(rows: Trials, shares: Floats, guardrails: int, rng: np.random.Generator) -> Trials:
    if shares.min() == 1:
        return rows
    won = rng.binomial(rows.conversions, shares[1])
    lost = rng.binomial(rows.impressions - rows.conversions, shares.take(_has_other_event(rows, guardrails)))
    value = None if rows.value is None else rows.value * np.where(rows.conversions, won / rows.conversions.clip(1), 1)
    return replace(rows, impressions=won + lost, conversions=won, value=value)[won + lost > 0]
