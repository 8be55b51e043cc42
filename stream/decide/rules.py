"""Forbid rules as the tables that `climb` describes, and how to search under them."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from stream.arrays import Ints
from stream.experiment.allowed import allowed_rows

# Pages up to these sizes are searched exactly. Without rules that is as quick as climbing. With rules, climbing misses
# the best layout more often, so a slower exact search is worth its time.
EXACT_LAYOUTS = 1_024
EXACT_RULED_LAYOUTS = 4_096
_COUNTED_ROWS = 1 << 16


class RuleTables:
    """Each rule lists the variants, by number, that may not all be served together."""

    def __init__(self, rules: Sequence[Sequence[int]], bounds: Ints) -> None:
        sizes = np.diff(bounds)
        slot_of = np.repeat(np.arange(len(sizes)), sizes)
        state = [0] * len(slot_of)
        mentions: list[list[int]] = [[] for _ in slot_of]
        label = np.arange(len(sizes))  # slots that a chain of rules connects end up with the same label
        for rule in rules:
            if len(rule) == 1:
                state[rule[0]] = 1
                continue
            for variant in rule:
                mentions[variant].append(len(state))
            state += [len(rule), sum(rule)]
            label[np.isin(label, label[slot_of[list(rule)]])] = label[slot_of[rule[0]]]
        starts = accumulate(map(len, mentions), initial=len(mentions) + 1)
        self.state: Ints = np.array(state)
        self.links: Ints = np.array([*starts, *(place for places in mentions for place in places)])

        groups = np.unique(label)[:, None] == label  # a row for each label, marking its slots
        counts = np.array([_count(np.flatnonzero(group), bounds, slot_of, rules) for group in groups], float)
        tied = groups.sum(axis=1) > 1
        self.exact = bool(counts.prod() <= (EXACT_RULED_LAYOUTS if tied.any() else EXACT_LAYOUTS))
        # If rules ban most layouts, changing one slot may not lead from one allowed layout to another. A climb is then
        # stuck near its start, so more starts are needed.
        self.effort = 4 if 2 * counts.prod() < sizes.prod(dtype=float) or np.isinf(counts).any() else 1
        # After climbing, each group of connected slots is searched as a whole; all of them at once if that is cheap.
        together = tied.any() and counts[tied].prod() <= EXACT_RULED_LAYOUTS
        self.groups: Ints = np.ascontiguousarray(
            groups[tied].any(axis=0, keepdims=True) if together else groups[tied], np.int64
        )


def _count(slots: Ints, bounds: Ints, slot_of: Ints, rules: Sequence[Sequence[int]]) -> float:
    """How many combinations of these slots are allowed; infinite if they are too many to list."""
    column = {slot: place for place, slot in enumerate(slots.tolist())}
    own = [{column[slot_of[variant]]: variant for variant in rule} for rule in rules if slot_of[rule[0]] in column]
    try:
        return max(
            1.0, len(allowed_rows([range(bounds[slot], bounds[slot + 1]) for slot in column], own, _COUNTED_ROWS))
        )
    except OverflowError:
        return math.inf
