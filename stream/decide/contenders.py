"""Rules out, in bulk, most of the sample decisions that do not lead to a given layout.

A search never ends on a layout that a change in one slot would improve. Checking that is far cheaper than searching,
since it reads only the weights next to the layout, and many draws are checked by each instruction.
"""

import numpy as np

from stream.arrays import Codes, Flags, Hashes, Ints, Singles
from stream.decide.chooser import Chooser
from stream.decide.climb import Plan, mark
from stream.decide.search import Allowed
from stream.jit import inlined, kernel

BLOCK = 128  # draws that are checked together

_ROUNDING = np.float32(1e-4)  # the search adds the same weights in another order


class Contenders:
    """For one list of seeds."""

    def __init__(self, chooser: Chooser, seeds: Hashes) -> None:
        self._chooser, self._count = chooser, len(seeds)
        seeds = np.resize(seeds, len(seeds) + -len(seeds) % BLOCK)
        weights = chooser.bandit.weights(seeds)
        # For each block of draws, a row for each weight.
        self._blocks = np.ascontiguousarray(weights.reshape(-1, BLOCK, weights.shape[1]).transpose(0, 2, 1))
        self._held_out = chooser.held_out(seeds)
        slots = chooser.bandit.swapped_slots(seeds)
        self._swapped = np.flatnonzero(slots.any(axis=1))
        self._swapped_slots = slots[self._swapped]

    def of(self, picks: Ints, context: Codes, allowed: Allowed) -> Ints:
        """The places of the seeds that may get this layout. A holdout or a swap may give it whatever the draw."""
        chooser, flags = self._chooser, self._held_out.copy()
        if len(self._swapped):
            flags[self._swapped] |= ~(self._swapped_slots @ ~chooser.bandit.may_be_swapped(picks, allowed))
        _mark_local_bests(chooser.plan, self._blocks, picks, context, allowed.state, flags)
        return np.flatnonzero(flags[: self._count])


@kernel
def _mark_local_bests(plan: Plan, blocks: Singles, layout: Ints, context: Codes, state: Ints, out: Flags) -> None:
    """Sets `out` for each draw under which no allowed change in one slot improves the layout."""
    bounds = plan.bounds
    places, allowed = _gain_places(plan, layout, context), _alternatives(plan, layout, state)
    gains, lead = np.empty((2, BLOCK), np.float32), np.empty(BLOCK, np.float32)
    for block in range(len(blocks)):
        lead[:] = np.inf
        for slot in range(len(layout)):
            _sum_rows(blocks, block, places, layout[slot], gains, 0)
            for variant in range(bounds[slot], bounds[slot + 1]):
                if allowed[variant]:
                    _sum_rows(blocks, block, places, variant, gains, 1)
                    for i in range(BLOCK):
                        by = gains[0, i] - gains[1, i]
                        lead[i] = by if by < lead[i] else lead[i]
            left = 0
            for i in range(BLOCK):
                left += lead[i] >= -_ROUNDING
            if not left:
                break
        for i in range(BLOCK):
            out[block * BLOCK + i] |= lead[i] >= -_ROUNDING


@inlined
def _sum_rows(blocks: Singles, block: int, places: Ints, variant: int, out: Singles, row: int) -> None:
    for i in range(BLOCK):
        out[row, i] = 0
    for term in range(places.shape[1]):
        place = places[variant, term]
        if place >= 0:
            for i in range(BLOCK):
                out[row, i] += blocks[block, place, i]


@kernel
def _gain_places(plan: Plan, layout: Ints, context: Codes) -> Ints:
    """For each variant, the weights that it would switch on in this layout and context; -1 fills the rest."""
    bounds, singles, slots = plan.bounds, plan.singles, len(layout)
    places = np.full((bounds[slots], 1 + len(context) + slots), -1)
    first_pair = 0
    for slot in range(slots):
        for variant in range(bounds[slot], bounds[slot + 1]):
            places[variant, -1] = singles[0, variant]
            for column in range(len(context)):
                if plan.context_rows[column] >= 0 and context[column]:
                    places[variant, slots + column] = singles[plan.context_rows[column] + context[column], variant]
            for other in range(slot if len(plan.pairs) else 0):
                places[variant, other] = plan.pairs[first_pair + layout[other]]
            for earlier in range(bounds[slot] if len(plan.pairs) and variant == layout[slot] else 0):
                places[earlier, slot] = plan.pairs[first_pair + earlier]
            first_pair += bounds[slot]
    return places


@kernel
def _alternatives(plan: Plan, layout: Ints, state: Ints) -> Flags:
    """The variants that rules and exclusions allow in place of the layout's own. `state` ends as it began."""
    allowed = np.empty(plan.bounds[len(layout)], np.bool_)
    for own in layout:
        mark(own, np.int64(1), plan.links, state)
    for slot, own in enumerate(layout):
        mark(own, np.int64(-1), plan.links, state)
        for variant in range(plan.bounds[slot], plan.bounds[slot + 1]):
            allowed[variant] = variant != own and not state[variant]
        mark(own, np.int64(1), plan.links, state)
    for own in layout:
        mark(own, np.int64(-1), plan.links, state)
    return allowed
