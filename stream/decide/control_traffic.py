"""Shows the control's variants to the visitors whom the guardrails need for their comparison.

It works on a visitor's drawn weights, so the search still keeps to the rules and the exclusions, and still chooses
the other slots.
"""

import numpy as np
from xxhash import xxh3_64_intdigest

from stream.arrays import Hashes, Ints, Singles
from stream.decide.search import Search
from stream.experiment.file import Layout
from stream.hashing import splitmix64
from stream.jit import kernel
from stream.records.withdrawals import ControlTraffic

_WHOLE_SALT = xxh3_64_intdigest(b"the whole control")


class ControlVisitors:
    def __init__(self, traffic: ControlTraffic, control: Layout, search: Search) -> None:
        # Each slot has its own salt. Otherwise two suspects would always be swapped out together, and never told apart.
        shares = [(xxh3_64_intdigest(slot.encode()), traffic.by_slot.get(slot, 0.0)) for slot in search.slots]
        shares.append((_WHOLE_SALT, traffic.whole))
        self._lots = np.array([(salt, int(share * 2**64)) for salt, share in shares], np.uint64)
        self._places = search.singles[0][search.picks_of(control)].astype(np.int64)

    def favour(self, weights: Singles, seeds: Hashes) -> None:
        """Changes `weights`, which have a row for each seed."""
        _favour(weights, seeds, self._lots, self._places)


@kernel
def _favour(weights: Singles, seeds: Hashes, lots: Hashes, places: Ints) -> None:
    """`lots` has a salt and a threshold for each slot, and last for the whole control."""
    for row in range(len(seeds)):
        whole, bonus = splitmix64(seeds[row] ^ lots[-1, 0]) < lots[-1, 1], 0.0
        for slot in range(len(places)):
            if whole or splitmix64(seeds[row] ^ lots[slot, 0]) < lots[slot, 1]:
                if bonus == 0:  # it outweighs all the other weights together
                    bonus = 1.0
                    for weight in weights[row]:
                        bonus += 2 * abs(weight)
                weights[row, places[slot]] += bonus
