"""The chance that a policy shows a layout, for off-policy evaluation.

No formula gives the chance that a layout wins a Thompson draw and a search. So it is estimated from sample decisions,
made for a fixed list of seeds with the same context and exclusions. Those go through the same rules, holdout and
shipping as a visitor's.

An inverse-propensity estimate divides by the chance p, so it is 1/p that must be unbiased, and not p:

- If the layout comes up for the r-th time at decision t, 1/p is taken as t / r. This is inverse binomial sampling.
- If it comes up only k < r times in all n decisions, 1/p is taken as (n + 1) / (k + 1), which is never infinite.

The mean of this estimate is (1 - (1 - p) ** (n + 1)) / p: within 1% of 1/p for any p above 5/n. The seeds depend only
on the experiment and the snapshot's number, so workers agree, and the errors of successive snapshots average out.
"""

from collections.abc import Callable
from functools import cache
from typing import TypeAlias

import numpy as np
from xxhash import xxh3_64_intdigest

from stream.arrays import Codes, Hashes, Ints, Singles
from stream.decide.draw import Draws
from stream.decide.search import Allowed
from stream.records.snapshot import Snapshot

# Makes decisions from seeds, context rows, what is allowed, and the weights drawn for those seeds.
Decide: TypeAlias = Callable[[Hashes, Codes, Allowed, Singles | None], Ints]

MOST_DRAWS = 16_384
FEWEST_DRAWS = 4
_HITS = 1_000  # r, which gives a relative standard error of at most 3.2%
_BLOCKS = 16  # decisions are made a block at a time, so that a likely layout does not wait for all of them
_MOST_WEIGHTS = 1 << 22  # kept for one snapshot, at four bytes each
_BUDGET_NS = 40_000_000
_CONTEXTS_IN_BUDGET = 16
_MOST_CASES = 256
_MOST_LAYOUTS = 1_024


def draws_for(snapshot: Snapshot, search_ns: float) -> int:
    """n: as many decisions as fit the budget. It goes by the page's size and not by a clock, so that workers agree.

    The weights are drawn once, but each context needs its own searches, so there are fewer with many contexts.
    """
    weights = snapshot.features.size
    contexts = np.prod(
        [len(snapshot.catalog.context_columns[key].values) for key in snapshot.experiment.context], dtype=float
    )
    draw_ns = 2.2 * weights + 0.04 * snapshot.posterior.factor.size
    affordable = _BUDGET_NS / (draw_ns + search_ns * min(contexts, _CONTEXTS_IN_BUDGET))
    return int(max(FEWEST_DRAWS, min(affordable, MOST_DRAWS, _MOST_WEIGHTS / weights)))


class Propensities:
    """For one snapshot. Nothing is worked out until it is asked for.

    Threads may share one with no lock, because whatever two of them both work out and store is the same.
    """

    def __init__(self, snapshot: Snapshot, draws: Draws, search_ns: float) -> None:
        self.draws = draws_for(snapshot, search_ns)
        first = xxh3_64_intdigest(f"{snapshot.experiment.name} {snapshot.sequence}".encode())
        # Consecutive seeds fall in the holdout almost exactly as often as its share says.
        seeds = np.arange(self.draws, dtype=np.uint64) + np.uint64(first)
        self._seeds = blocks = np.array_split(seeds, min(_BLOCKS, 1 + self.draws // _HITS))
        shipped = snapshot.shipped is not None
        self._weights = cache(lambda block: None if shipped else draws.weights(blocks[block]))
        self._cases: dict[tuple[bytes, frozenset[int]], _Case] = {}

    def of(self, picks: Ints, context: Codes, allowed: Allowed, decide: Decide) -> float:
        """The chance of one row of picks, in one row of context."""
        key = (context.tobytes(), allowed.excluded)
        if (case := self._cases.get(key)) is None:
            if len(self._cases) >= _MOST_CASES:
                self._cases.clear()
            case = self._cases[key] = _Case()
        if (chance := case.chances.get(layout := picks.tobytes())) is None:
            chance = self._estimate(case, picks, context, allowed, decide)
            if len(case.chances) < _MOST_LAYOUTS:
                case.chances[layout] = chance
        return chance

    def _estimate(self, case: "_Case", picks: Ints, context: Codes, allowed: Allowed, decide: Decide) -> float:
        wanted = _label(picks.reshape(1, -1))
        blocks, labels = case.decided
        while len(hits := np.flatnonzero(labels == wanted)) < _HITS:
            if blocks == len(self._seeds):
                return (len(hits) + 1) / (self.draws + 1)
            seeds = self._seeds[blocks]
            more = decide(seeds, context.reshape(1, -1).repeat(len(seeds), axis=0), allowed, self._weights(blocks))
            case.decided = blocks, labels = blocks + 1, np.concatenate([labels, _label(more)])
        return _HITS / (int(hits[_HITS - 1]) + 1)


class _Case:
    """One context with one set of exclusions."""

    def __init__(self) -> None:
        self.decided: tuple[int, Hashes] = (0, np.zeros(0, np.uint64))  # how many blocks so far, and their layouts
        self.chances: dict[bytes, float] = {}


def _label(picks: Ints) -> Hashes:
    """A hash of each row, which is quicker to compare than the row."""
    return picks.view(np.uint64) @ _multipliers(picks.shape[1])


@cache
def _multipliers(slots: int) -> Hashes:
    return np.array([xxh3_64_intdigest(bytes([slot])) | 1 for slot in range(slots)], np.uint64)
