"""Keeps a variant from some visitors during a probe, and shows a demoted one to a few.

Both are done by adding a large amount to the variant's weight in those visitors' draws. The search then finds the best
layout without it, or with it, so rules, exclusions and withdrawals hold as they always do.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from stream.arrays import Hashes, Ints, Singles
from stream.decide.contexts import Context
from stream.decide.search import Search
from stream.experiment.columns import Column
from stream.hashing import splitmix64
from stream.jit import kernel
from stream.records.snapshot import Snapshot

_DECISIVE = 16.0  # more than any difference between two layouts' scores
_RETEST_MS = 3_600_000  # then other visitors are drawn, so that nobody is left with a broken variant


class Probes(NamedTuple):
    """A visitor is in a probe if the hash of their seed and its salt is below its threshold."""

    salts: Hashes
    thresholds: Hashes
    places: Ints  # of the variant's weight
    added: Singles


class _Sample(NamedTuple):
    slot: str
    variant: str
    share: float  # of the visitors
    added: float  # to its weight, for them
    round: int  # other visitors are drawn in each


class Demoted:
    """The variants that a token no longer holds."""

    def __init__(self, snapshot: Snapshot, search: Search) -> None:
        self._everywhere: set[int] = set()
        self._confined: list[tuple[int, Column, list[int]]] = []  # a pick, and the key and codes for which it is
        for fall in snapshot.reactions.demoted:
            if (pick := search.picks.get(fall.slot, {}).get(fall.variant)) is None:
                continue
            if not fall.context:
                self._everywhere.add(pick)
            elif codes := fall.context.codes(snapshot.catalog):
                self._confined.append((pick, snapshot.catalog.context_columns[fall.context.key], codes))

    def among(self, picks: list[int], context: Context | None) -> set[int]:
        given = context if isinstance(context, Mapping) else {}
        here = {pick for pick, key, codes in self._confined if key.code_of(given.get(key.name)) in codes}
        return (self._everywhere | here).intersection(picks)


def probes_of(snapshot: Snapshot, search: Search) -> Probes:
    probe, hour = snapshot.reactions.probe, (snapshot.summary.watermark_ms or 0) // _RETEST_MS
    samples = [
        _Sample(fall.slot, fall.variant, fall.retest_share, _DECISIVE, hour) for fall in snapshot.reactions.demoted
    ]
    if probe:
        samples += [_Sample(*variant, probe.share, -_DECISIVE, probe.start_ms) for variant in probe.variants]
    served = [each for each in samples if each.variant in search.picks.get(each.slot, ())]
    # Each has its own salt, so that variants come and go independently and a fall points to one of them.
    salts = [xxh3_64_intdigest(f"{each.slot}\0{each.variant}\0{each.round}".encode()) for each in served]
    return Probes(
        np.array(salts, np.uint64),
        np.array([int(each.share * 2**64) for each in served], np.uint64),
        np.array([search.singles[0][search.picks[each.slot][each.variant]] for each in served], np.int64),
        np.array([each.added for each in served], np.float32),
    )


@kernel
def apply_probes(probes: Probes, seeds: Hashes, weights: Singles) -> None:
    for probe in range(len(probes.salts)):
        for row in range(len(seeds)):
            if splitmix64(seeds[row] ^ probes.salts[probe]) < probes.thresholds[probe]:
                weights[row, probes.places[probe]] += probes.added[probe]
