"""Shows the control's variants to the visitors whom the guardrails need for their comparison.

They are swapped into the bandit's layout after the search. Were the other slots chosen to suit them, two variants that
convert well only as a pair would always come and go together, and the guardrails could not tell which does the harm.
"""

from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from stream.arrays import Hashes, Ints
from stream.decide.search import Search
from stream.hashing import splitmix64
from stream.jit import kernel
from stream.records.snapshot import Snapshot
from stream.records.withdrawals import ControlTraffic

_WHOLE_SALT = xxh3_64_intdigest(b"the whole control")


class Swaps(NamedTuple):
    control: Ints  # its picks; empty if nobody is to be shown them
    shares: Hashes  # a salt and a threshold for each slot, and last for the whole control
    rules: Ints  # for each forbid rule, a pick for each slot that it names, and -1 for the others


_NO_SWAPS = Swaps(np.zeros(0, np.int64), np.zeros((0, 2), np.uint64), np.zeros((0, 0), np.int64))


def swaps_of(snapshot: Snapshot, search: Search) -> Swaps:
    traffic, experiment = snapshot.control_traffic, snapshot.experiment
    if traffic == ControlTraffic() or not experiment.control_layout:
        return _NO_SWAPS
    # Each slot has its own salt, so that two slots are swapped independently.
    salted = [(xxh3_64_intdigest(slot.encode()), traffic.by_slot.get(slot, 0.0)) for slot in search.slots]
    salted.append((_WHOLE_SALT, traffic.whole))
    rules = np.full((len(experiment.forbid), len(search.slots)), -1)
    for row, rule in zip(rules, experiment.forbid, strict=True):
        for slot, variant in rule.items():
            row[search.slots.index(slot)] = search.picks[slot][variant]
    shares = np.array([(salt, int(share * 2**64)) for salt, share in salted], np.uint64)
    return Swaps(search.picks_of(experiment.control_layout), shares, rules)


@kernel
def swap(swaps: Swaps, seeds: Hashes, excluded: Ints, picks: Ints) -> None:
    """Changes each seed's row of `picks`.

    If a rule forbids the swapped layout it tries the whole control, and failing that leaves the bandit's.
    """
    control, shares, rules = swaps
    if not len(control):
        return
    layout = np.empty(len(control), np.int64)
    for row in range(len(seeds)):
        for whole in (splitmix64(seeds[row] ^ shares[-1, 0]) < shares[-1, 1], True):
            changed = False
            for slot in range(len(control)):
                drawn = whole or splitmix64(seeds[row] ^ shares[slot, 0]) < shares[slot, 1]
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
