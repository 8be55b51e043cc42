"""The context that a guardrail's regression allows for, when there are many keys, or numbers or texts among them.

A key can mislead a comparison of variants only if they were served differently by it. A block of trials has too few
events to fit thirty keys, so it keeps just the ranges and values in which some variant's share stands out. They are
found without looking at events, so the test stays valid; and from the block alone, so the learner's bins play no part.
"""

import numpy as np

from stream.arrays import Array, Codes, Floats
from stream.experiment.catalog import Catalog
from stream.records.trials import Trials

_FEW_KEYS = 2  # so many listed keys are taken as they are
_MOST_KEYS = 6  # that get strata
_MOST_VARIANTS = 16  # whose shares are looked at
_MOST_CUTS, _MOST_VALUES = 7, 16  # for a number, and for any other key
_LEAST_TRIALS = 32  # on each side of a comparison
_STANDS_OUT = 20.0  # a squared z-score; the best of a block's many cuts seldom reaches it by chance


def stratified(catalog: Catalog, trials: Trials) -> Codes:
    """The trials' codes, with each context key's replaced by its strata. Code 0 is the rest."""
    codes, keys = catalog.padded(trials.codes), [at for at, key in enumerate(catalog.columns) if not key.is_slot]
    if len(keys) <= _FEW_KEYS and not catalog.bins:
        return codes
    values: dict[int, Array] = {at: codes[:, at] for at in keys}
    values.update(zip(catalog.binned_places, () if trials.readings is None else trials.readings.T, strict=False))
    shown = _shown(catalog, codes)
    found = {at: (_ranges if catalog.columns[at].kind == "number" else _values)(values[at], shown) for at in keys}
    strata: Codes = codes * np.array([column.is_slot for column in catalog.columns])
    for at in sorted(keys, key=lambda at: -found[at][0])[:_MOST_KEYS]:
        strata[:, at] = found[at][1]
    return strata


def _shown(catalog: Catalog, codes: Codes) -> Floats:
    """A column for each of the variants whose share is nearest a half, with 1 where it was shown."""
    variants = [
        (abs(count - len(codes) / 2), at, code)
        for at, column in enumerate(catalog.columns)
        if column.is_slot
        for code, count in enumerate(np.bincount(codes[:, at]).tolist())
        if count
    ]
    return np.column_stack([codes[:, at] == code for _, at, code in sorted(variants)[:_MOST_VARIANTS]]).astype(float)


def _gaps(parts: Array, sizes: Array, whole: Array, size: int) -> Floats:
    """For each part of so many trials, the largest squared z-score of a variant's share in it against the rest."""
    share = whole / size
    variance = (sizes * (1 - sizes / size))[:, None] * (share * (1 - share)) + 0.5  # the half tames small counts
    gaps = ((parts - sizes[:, None] * share) ** 2 / variance).max(axis=1)
    return np.asarray(gaps * (np.minimum(sizes, size - sizes) >= _LEAST_TRIALS))


def _values(values: Array, shown: Floats) -> tuple[float, Array]:
    """How far the values stand out, and each trial's stratum."""
    _, which, sizes = np.unique(values, return_inverse=True, return_counts=True)
    parts = np.column_stack([np.bincount(which, own) for own in shown.T])
    gaps, strata = _gaps(parts, sizes, parts.sum(axis=0), len(values)), np.zeros(len(sizes), np.uint16)
    kept = np.argsort(-gaps, stable=True)[: min(_MOST_VALUES, np.count_nonzero(gaps > _STANDS_OUT))]
    strata[kept] = 1 + np.arange(len(kept))
    return float(gaps.max()), strata[which]


def _ranges(readings: Array, shown: Floats) -> tuple[float, Array]:
    """As `_values`, by binary segmentation. A cut falls exactly where the bandit's choice changed."""
    order = np.argsort(readings)
    ordered, running = readings[order], np.vstack([0 * shown[:1], shown[order].cumsum(axis=0)])
    places = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1

    def best_cut(start: int, stop: int) -> tuple[float, int, int, int]:
        inner = places[(start < places) & (places < stop)]
        if not len(inner):
            return 0.0, start, start, stop
        gaps = _gaps(running[inner] - running[start], inner - start, running[stop] - running[start], stop - start)
        return float(gaps.max()), start, int(inner[gaps.argmax()]), stop

    waiting, cuts = [first := best_cut(0, len(readings))], list[int]()
    while len(cuts) < _MOST_CUTS and (best := max(waiting))[0] > _STANDS_OUT:
        _, start, cut, stop = best
        cuts.append(cut)
        waiting = [*(each for each in waiting if each != best), best_cut(start, cut), best_cut(cut, stop)]
    return first[0], np.searchsorted(ordered[sorted(cuts)], readings, "right")
