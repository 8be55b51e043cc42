"""The chance that a policy shows a layout, for off-policy evaluation.

No formula gives the chance that a layout wins a Thompson draw and a search. So it is estimated from sample decisions,
made for a fixed list of seeds with the same context and exclusions. Those go through the same rules, holdout and
shipping as a visitor's.

An inverse-propensity estimate divides by the chance p, so it is 1/p that must be unbiased, and not p:

- If the layout comes up for the r-th time at decision t, 1/p is taken as t / r. This is inverse binomial sampling.
- If it comes up only k < r times in all n decisions, 1/p is taken as (n + 1) / (k + 1), which is never infinite.

The mean of this estimate is (1 - (1 - p) ** (n + 1)) / p: within 1% of 1/p for any p above 5/n. The seeds depend only
on the experiment and the snapshot's number, so workers agree, and the errors of successive snapshots average out.

For a common context, all n decisions are made once and kept. A rare one makes only those that `contenders` cannot rule
out for the layout in question. Both give the same figure.
"""

import math
from functools import cache, cached_property

import numpy as np
from xxhash import xxh3_64_intdigest

from stream.arrays import Codes, Hashes, Ints
from stream.decide.chooser import Chooser
from stream.decide.contenders import BLOCK, Contenders
from stream.decide.search import Allowed
from stream.records.snapshot import Snapshot

MOST_DRAWS = 16_384
FEWEST_DRAWS = 4
_HITS = 1_000  # r, which gives a relative standard error of at most 3.2%
_HITS_IN_MANY_CONTEXTS = 200  # 7.1%; most decisions then need an estimate of their own
_MOST_WEIGHTS = 1 << 22  # kept for one snapshot, at four bytes each
_BUDGET_NS, _CONTEXTS_IN_BUDGET = 40_000_000, 16  # for drawing, and for searching in up to so many contexts
_MOST_CASES, _MOST_LAYOUTS = 256, 1_024  # remembered; the second is for each case
# A case is common if the page has few contexts and nothing is excluded, or once it has had this many layouts.
_FEW_CONTEXTS, _COMMON_LAYOUTS = 16, 8


class _Case:
    """One context with one set of exclusions."""

    def __init__(self) -> None:
        self.chances: dict[bytes, float] = {}
        self.labels: Hashes | None = None  # of every sample decision's layout


class Propensities:
    """For one snapshot. Nothing is worked out until it is asked for.

    Threads may share one with no lock, because whatever two of them both work out and store is the same.
    """

    def __init__(self, snapshot: Snapshot, chooser: Chooser) -> None:
        columns = snapshot.catalog.context_columns
        contexts = math.prod(len(columns[key].values) for key in snapshot.experiment.context)
        self.draws = _draws(snapshot, chooser.search.cost_ns() * min(contexts, _CONTEXTS_IN_BUDGET))
        self._hits_wanted = _HITS if contexts <= _MOST_CASES else _HITS_IN_MANY_CONTEXTS
        self._first_seed = np.uint64(xxh3_64_intdigest(f"{snapshot.experiment.name} {snapshot.sequence}".encode()))
        self._chooser, self._has_few_contexts = chooser, contexts <= _FEW_CONTEXTS
        self._cases: dict[tuple[bytes, frozenset[int]], _Case] = {}

    def of(self, picks: Ints, context: Codes, allowed: Allowed) -> float:
        """The chance of one row of picks, in one row of context."""
        key = (context.tobytes(), allowed.excluded)
        if (case := self._cases.get(key)) is None:
            if len(self._cases) >= _MOST_CASES:
                self._cases.clear()
            case = self._cases[key] = _Case()
        if (chance := case.chances.get(layout := picks.tobytes())) is None:
            hits, wanted = self._hits_of(case, picks.ravel(), context.ravel(), allowed), self._hits_wanted
            chance = wanted / (int(hits[wanted - 1]) + 1) if len(hits) >= wanted else (len(hits) + 1) / (self.draws + 1)
            if len(case.chances) < _MOST_LAYOUTS:
                case.chances[layout] = chance
        return chance

    def _hits_of(self, case: _Case, picks: Ints, context: Codes, allowed: Allowed) -> Ints:
        """Which sample decisions give this layout: all of them, or at least the first r."""
        if (self._has_few_contexts and allowed is self._chooser.usual) or len(case.chances) >= _COMMON_LAYOUTS:
            if case.labels is None:
                case.labels = self._decide(np.arange(self.draws), context, allowed)
            return np.flatnonzero(case.labels == _label(picks))
        left = self._contenders.of(picks, context, allowed) if self._contenders else np.arange(self.draws)
        hits = left[:0]
        while len(left) and len(hits) < self._hits_wanted:
            size = self._hits_wanted * 9 // 8 - len(hits)
            places, left = left[:size], left[size:]
            hits = np.concatenate([hits, places[self._decide(places, context, allowed) == _label(picks)]])
        return hits

    def _decide(self, places: Ints, context: Codes, allowed: Allowed) -> Hashes:
        return _label(self._chooser.pick(self._seeds(places), context[None].repeat(len(places), axis=0), allowed))

    def _seeds(self, places: Ints) -> Hashes:
        """Consecutive seeds fall in the holdout almost exactly as often as its share says."""
        return places.view(np.uint64) + self._first_seed

    @cached_property
    def _contenders(self) -> Contenders | None:
        can_rule_out = self._chooser.finds_local_best and self.draws >= BLOCK
        return Contenders(self._chooser, self._seeds(np.arange(self.draws))) if can_rule_out else None


def _draws(snapshot: Snapshot, searches_ns: float) -> int:
    """n: as many decisions as fit the budget. It goes by the page's size and not by a clock, so that workers agree."""
    weights = snapshot.features.size
    affordable = _BUDGET_NS / (2.2 * weights + 0.08 * snapshot.posterior.triangle.size + searches_ns)
    return int(max(FEWEST_DRAWS, min(affordable, MOST_DRAWS, _MOST_WEIGHTS / weights)))


def _label(picks: Ints) -> Hashes:
    """A hash of each row, which is quicker to compare than the row."""
    return picks.view(np.uint64) @ _multipliers(picks.shape[-1])


@cache
def _multipliers(slots: int) -> Hashes:
    return np.array([xxh3_64_intdigest(bytes([slot])) | 1 for slot in range(slots)], np.uint64)
