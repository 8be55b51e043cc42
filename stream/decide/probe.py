"""Keeps a variant from some visitors during a probe, and shows a demoted one to a few.

Both are done by adding a large amount to the variant's weight in those visitors' draws. The search then finds the best
layout without it, or with it, so rules, exclusions and withdrawals hold as they always do.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from stream.arrays import Codes, Hashes, Ints, Singles
from stream.decide.contexts import Context
from stream.decide.draw import Draws
from stream.decide.search import Search
from stream.experiment.columns import Column
from stream.hashing import splitmix64
from stream.jit import kernel
from stream.records.snapshot import Snapshot

_DECISIVE = 16.0  # more than any difference between two layouts' scores
_RETEST_MS = 3_600_000  # then other visitors are drawn, so that nobody is left with a broken variant


class _Lot(NamedTuple):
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
            if (pick := search.picks.get(fall.name, {}).get(fall.value)) is None:
                continue
            if not fall.context:
                self._everywhere.add(pick)
            elif codes := fall.context.codes(snapshot.catalog):
                self._confined.append((pick, snapshot.catalog.context_columns[fall.context.key], codes))

    def among(self, picks: list[int], context: Context | None) -> set[int]:
        given = context if isinstance(context, Mapping) else {}
        here = {pick for pick, key, codes in self._confined if key.code_of(given.get(key.name)) in codes}
        return (self._everywhere | here).intersection(picks)


def draws_of(snapshot: Snapshot, search: Search) -> Draws:
    probe, hour = snapshot.reactions.probe, (snapshot.summary.watermark_ms or 0) // _RETEST_MS
    lots = [_Lot(fall.name, fall.value, fall.retest_share, _DECISIVE, hour) for fall in snapshot.reactions.demoted]
    lots += [_Lot(*variant, probe.share, -_DECISIVE, probe.start_ms) for variant in probe.variants] if probe else []
    served = [lot for lot in lots if lot.variant in search.picks.get(lot.slot, ())]
    return _Probing(snapshot, search, served) if served else Draws(snapshot.posterior, snapshot.features)


class _Probing(Draws):
    def __init__(self, snapshot: Snapshot, search: Search, lots: list[_Lot]) -> None:
        super().__init__(snapshot.posterior, snapshot.features)
        # Each lot has its own salt, so that variants come and go independently and a fall points to one of them.
        salts = [xxh3_64_intdigest(f"{lot.slot}\0{lot.variant}\0{lot.round}".encode()) for lot in lots]
        self._lots = np.array(
            [(salt, int(lot.share * 2**64)) for salt, lot in zip(salts, lots, strict=True)], np.uint64
        )
        self._places = np.array([search.singles[0][search.picks[lot.slot][lot.variant]] for lot in lots], np.int64)
        self._added = np.array([lot.added for lot in lots], np.float32)

    def weights(self, seeds: Hashes, contexts: Codes | None = None) -> Singles:
        weights = super().weights(seeds, contexts)
        _add(weights, seeds, self._lots, self._places, self._added)
        return weights


@kernel
def _add(weights: Singles, seeds: Hashes, lots: Hashes, places: Ints, added: Singles) -> None:
    for row in range(len(seeds)):
        for lot in range(len(lots)):
            if splitmix64(seeds[row] ^ lots[lot, 0]) < lots[lot, 1]:
                weights[row, places[lot]] += added[lot]
