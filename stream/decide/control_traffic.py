"""Shows the control's variants to the visitors whom the guardrails need for their comparison.

They are swapped into the bandit's layout after the search. Were the other slots chosen to suit them, two variants that
convert well only as a pair would always come and go together, and the guardrails could not tell which does the harm.
"""

import numpy as np
from xxhash import xxh3_64_intdigest

from stream.arrays import Hashes, Ints
from stream.decide.search import Allowed, Search
from stream.experiment.file import Experiment
from stream.hashing import splitmix64
from stream.jit import kernel
from stream.records.withdrawals import ControlTraffic

_WHOLE_SALT = xxh3_64_intdigest(b"the whole control")


class ControlVisitors:
    def __init__(self, traffic: ControlTraffic, experiment: Experiment, search: Search) -> None:
        # Each slot has its own salt, so that two slots are swapped independently.
        shares = [(xxh3_64_intdigest(slot.encode()), traffic.by_slot.get(slot, 0.0)) for slot in search.slots]
        shares.append((_WHOLE_SALT, traffic.whole))
        self._lots = np.array([(salt, int(share * 2**64)) for salt, share in shares], np.uint64)
        self._control = search.picks_of(experiment.control_layout or {})
        self._rules = np.full((len(experiment.forbid), len(search.slots)), -1)  # a pick for each slot that it names
        for row, rule in zip(self._rules, experiment.forbid, strict=True):
            for slot, variant in rule.items():
                row[search.slots.index(slot)] = search.picks[slot][variant]

    def swap(self, picks: Ints, seeds: Hashes, allowed: Allowed) -> None:
        """Changes `picks`, which have a row for each seed."""
        _swap(picks, seeds, self._lots, self._control, self._rules, allowed.state)


@kernel
def _swap(picks: Ints, seeds: Hashes, lots: Hashes, control: Ints, rules: Ints, excluded: Ints) -> None:
    """`lots` has a salt and a threshold for each slot, and last for the whole control.

    If a rule forbids the swapped layout it tries the whole control, and failing that leaves the bandit's.
    """
    layout = np.empty(len(control), np.int64)
    for row in range(len(seeds)):
        for whole in (splitmix64(seeds[row] ^ lots[-1, 0]) < lots[-1, 1], True):
            changed = False
            for slot in range(len(control)):
                drawn = whole or splitmix64(seeds[row] ^ lots[slot, 0]) < lots[slot, 1]
                layout[slot] = control[slot] if drawn and not excluded[control[slot]] else picks[row, slot]
                changed |= layout[slot] != picks[row, slot]
            if not changed or not _is_forbidden(layout, rules):
                for slot in range(len(control)):
                    picks[row, slot] = layout[slot]
                break


@kernel
def _is_forbidden(layout: Ints, rules: Ints) -> bool:
    for rule in rules:
        applies = True
        for slot in range(len(layout)):
            applies &= rule[slot] < 0 or rule[slot] == layout[slot]
        if applies:
            return True
    return False
