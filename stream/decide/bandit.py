"""The bandit's choice for each seed, in one call: a Thompson draw, any probe, the search, and the control's swaps.

numba compiles those kernels into the one here, and its cache notices edits only to this file. After editing one of
them, delete `__pycache__/bandit.*`.
"""

import numpy as np

from stream.arrays import Codes, Flags, Hashes, Ints, Singles
from stream.decide import climb
from stream.decide.climb import Plan
from stream.decide.control_traffic import Swaps, swap, swaps_of
from stream.decide.draw import Draws, DrawTables, draw
from stream.decide.prepared import Box, prepared
from stream.decide.probe import Probes, apply_probes, probes_of
from stream.decide.search import Allowed, Search
from stream.jit import kernel
from stream.records.snapshot import Snapshot

_CHUNK_WEIGHTS = 1 << 16  # drawn at a time, so that they stay in the processor's cache
_SEEDS, _CONTEXTS, _PICKS = np.zeros(1, np.uint64), np.zeros((1, 1), np.uint16), np.zeros((1, 1), np.int64)


class Bandit:
    """`choose(seeds, contexts, allowed.state, allowed.known, out)` fills `out` with a row of picks for each seed.

    Its arrays must be contiguous and fit the catalog. Nothing checks that.
    """

    def __init__(self, snapshot: Snapshot, search: Search, plan: Plan) -> None:
        self._draws = Draws(snapshot.posterior, snapshot.features)
        self._probes, self._swaps = probes_of(snapshot, search), swaps_of(snapshot, search)
        tables = self._draws.tables, self._probes, plan, self._swaps
        self._everything = everything = search.everything
        self.choose = prepared(_choose, tables, _SEEDS, _CONTEXTS, everything.state, everything.known, _PICKS)

    def weights(self, seeds: Hashes) -> Singles:
        """Each seed's draw, with any probe."""
        weights = self._draws.weights(seeds)
        apply_probes(self._probes, seeds, weights)
        return weights

    def swapped_slots(self, seeds: Hashes) -> Flags:
        """For each seed, the slots in which it is to be shown the control's variant."""
        picks = np.full((len(seeds), len(self._everything.known)), -1)
        swap(self._swaps._replace(rules=self._swaps.rules[:0]), seeds, self._everything.state, picks)
        return picks >= 0

    def may_be_swapped(self, picks: Ints, allowed: Allowed) -> Flags:
        """The slots that could have been swapped: the layout has the control's variant there, or that is excluded."""
        control = self._swaps.control
        return (picks == control) | (allowed.state[control] > 0) if len(control) else picks < 0


@kernel
def _choose(
    tables: Box[tuple[DrawTables, Probes, Plan, Swaps]],
    seeds: Hashes,
    contexts: Codes,
    state: Ints,
    known: Ints,
    out: Ints,
) -> None:
    draws, probes, plan, swaps = tables.value
    size = draws.normal.shape[1]
    step = max(1, _CHUNK_WEIGHTS // size)
    weights = np.empty((min(step, len(seeds)), size), np.float32)
    for start in range(0, len(seeds), step):
        some, in_contexts = seeds[start : start + step], contexts[start : start + step]
        draw(draws, some, in_contexts, weights)
        apply_probes(probes, some, weights)
        climb.search(plan, weights, some, in_contexts, state, known, out[start : start + step])
    swap(swaps, seeds, state, out)
