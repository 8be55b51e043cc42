"""From the posterior and a visitor's seed to one weight vector.

A weight's noise depends only on the seed and the weight's name, so a visitor's draw moves only as the posterior does.
It also means that independent weights can be drawn singly, and a decision need not draw those of other contexts.
"""

from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Codes, Hashes, Ints, Singles
from stream.decide.triangle import STRIP, in_strips, multiply
from stream.experiment.features import Features, Group
from stream.hashing import mix_halves, pick_below, splitmix64
from stream.jit import inlined, kernel
from stream.records.posterior import Posterior

_BITS = 12
_QUANTILES = np.array([NormalDist().inv_cdf((k + 0.5) / 2**_BITS) for k in range(2**_BITS)], np.float32)
_SPARSE = 4  # a weight costs about so many times as much when it is drawn singly

# Multiplying the noise by the factor is most of a joint draw's cost, so both are rounded to 16-bit integers. Their sums
# are exact, and so the same on every machine. One would overflow 32 bits only at 16 standard deviations.
_NOISE_SD, _ROW_LENGTH = 4_096, 32_000
_WHOLE_QUANTILES = np.rint(_QUANTILES * _NOISE_SD).astype(np.int16)

_NO_FACTOR, _ALL_NEEDED = np.zeros(0, np.int32), np.zeros((0, 5), np.int64)
_NO_CONTEXTS = np.zeros((0, 0), np.uint16)


class DrawTables(NamedTuple):
    normal: Singles  # each weight's mean, and the scale of its noise
    factor: Array  # see `triangle`; empty if the weights are independent
    widths: Singles
    names: Array  # each weight's hash in two halves, because every processor can vectorise 32-bit products
    needed: Ints  # see `_needed`


class Draws:
    def __init__(self, posterior: Posterior, features: Features) -> None:
        narrowed = {Group.PAIR: posterior.pair_width, Group.VARIANT_CONTEXT: posterior.context_width}
        spread = np.array([narrowed.get(group, 1.0) for group in Group])[features.group_of]
        strips, scale = _NO_FACTOR, spread * posterior.sd
        if posterior.triangle.size:
            factor = posterior.factor * spread.astype(np.float32)
            unit = np.sqrt(np.square(factor).sum(axis=1)).clip(1e-30) / np.float32(_ROW_LENGTH)
            strips, scale = in_strips(np.rint(factor / unit[:, None])), unit / _NOISE_SD
        normal, widths = np.array([posterior.mean, scale], np.float32), np.array(posterior.widths, np.float32)
        self.tables = DrawTables(normal, strips, widths, _names(features), _needed(features))

    def weights(self, seeds: Hashes, contexts: Codes = _NO_CONTEXTS) -> Singles:
        """A row of weights for each seed. Seeds need only differ; they need not look random. See `draw`."""
        out = np.empty((len(seeds), self.tables.normal.shape[1]), np.float32)
        draw(self.tables, seeds, contexts, out)
        return out


@lru_cache(maxsize=1024)
def _names(features: Features) -> Array:
    return np.array([features.hashes, features.hashes >> np.uint64(32)]).astype(np.uint32)


@lru_cache(maxsize=1024)
def _needed(features: Features) -> Ints:
    """The weights that a search reads, or no rows if it is quicker to draw them all.

    A row (first, count, stride, key, key's stride) stands for `count` weights that lie `stride` apart. With a key, they
    start at `first + (code − 1) · key's stride`.
    """
    columns, rows = features.catalog.columns, []
    for first, a, b, width in features.terms[1:].tolist():
        group, height = features.group_of[first], len(columns[a].values)
        if group in (Group.VARIANT, Group.PAIR):
            rows.append((first, height * width, 1, -1, 0))
        elif group == Group.VARIANT_CONTEXT:
            rows.append((first, height, width, b, 1) if columns[a].is_slot else (first, width, 1, a, width))
    needed = np.array(rows, np.int64)
    return needed if _SPARSE * needed[:, 1].sum() < features.size else _ALL_NEEDED


@kernel
def draw(tables: DrawTables, seeds: Hashes, contexts: Codes, out: Singles) -> None:
    """With a row of `contexts` for each seed, the weights that a search there does not read may be left as they are."""
    normal, factor, widths, names, needed = tables
    if len(factor):
        _draw_jointly(normal, factor, widths, names, seeds, out)
    elif len(needed) and len(contexts):
        _draw_needed(normal, widths, names, needed, seeds, contexts, out)
    else:
        _draw_all(normal, widths, names, seeds, out)


@inlined
def _rank(names: Array, weight: int | np.uint64, seed: np.uint64) -> np.uint32:
    """Which quantile of the standard normal is a weight's noise: a hash of the seed and the weight's name."""
    first, second = np.uint32(seed), np.uint32(seed >> np.uint64(32))
    x = mix_halves(np.uint32(names[0, weight] ^ first), np.uint32(names[1, weight] ^ second))
    return np.uint32(x >> np.uint32(32 - _BITS))


@kernel
def _draw_needed(
    normal: Singles, widths: Singles, names: Array, needed: Ints, seeds: Hashes, contexts: Codes, out: Singles
) -> None:
    """What `_draw_all` gives, for the weights in the rows of `_needed` alone."""
    for row in range(len(seeds)):
        seed = splitmix64(seeds[row])
        width = widths[pick_below(seed, len(widths))]
        for term in range(len(needed)):
            key = needed[term, 3]
            code = np.int64(contexts[row, key] if key >= 0 else 1)
            if code:
                i, stride = np.uint64(needed[term, 0] + (code - 1) * needed[term, 4]), np.uint64(needed[term, 2])
                left = needed[term, 1]
                while left:
                    out[row, i] = normal[0, i] + width * (_QUANTILES[_rank(names, i, seed)] * normal[1, i])
                    i, left = i + stride, left - 1


@kernel
def _draw_all(normal: Singles, widths: Singles, names: Array, seeds: Hashes, out: Singles) -> None:
    """Each row of `out` is mean + width * noise * scale."""
    size = normal.shape[1]
    ranks = np.empty(size, np.uint32)
    for row in range(len(seeds)):
        seed = splitmix64(seeds[row])
        width = widths[pick_below(seed, len(widths))]
        for i in range(size):  # apart from the look-ups, so that it is vectorised
            ranks[i] = _rank(names, i, seed)
        for i in range(size):
            out[row, i] = _QUANTILES[ranks[i]]
        for i in range(size):
            out[row, i] = normal[0, i] + width * (out[row, i] * normal[1, i])


@kernel
def _draw_jointly(normal: Singles, factor: Array, widths: Singles, names: Array, seeds: Hashes, out: Singles) -> None:
    """Each row of `out` is mean + width * (factor @ noise) * scale."""
    size = normal.shape[1]
    sums, noise = np.empty(size + STRIP, np.int32), np.zeros(size + 1, np.int16)
    for row in range(len(seeds)):
        seed = splitmix64(seeds[row])
        width = widths[pick_below(seed, len(widths))]
        for i in range(size):
            sums[i] = _rank(names, i, seed)
        for i in range(size):
            noise[i] = _WHOLE_QUANTILES[np.uint32(sums[i])]
        multiply(factor, noise, sums)
        for i in range(size):
            out[row, i] = normal[0, i] + width * (np.float32(sums[i]) * normal[1, i])
