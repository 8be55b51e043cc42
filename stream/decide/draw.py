"""From the posterior and a visitor's seed to one weight vector.

A weight's noise depends only on the seed and the weight's name, so a visitor's draw moves only as the posterior does.
It also means that independent weights can be drawn singly, and a decision need not draw those of other contexts.
"""

from functools import lru_cache
from statistics import NormalDist

import numpy as np

from stream.arrays import Array, Codes, Hashes, Ints, Singles
from stream.experiment.features import Features, Group
from stream.hashing import mix_halves, pick_below, splitmix64
from stream.jit import inlined, kernel
from stream.records.posterior import Posterior

_BITS = 12
_QUANTILES = np.array([NormalDist().inv_cdf((k + 0.5) / 2**_BITS) for k in range(2**_BITS)], np.float32)
_TILE = 32  # the factor is padded to a multiple of this, so that its loops have no remainder
_SPARSE = 4  # a weight costs about so many times as much when it is drawn singly


class Draws:
    def __init__(self, posterior: Posterior, features: Features) -> None:
        narrowed = {Group.PAIR: posterior.pair_width, Group.VARIANT_CONTEXT: posterior.context_width}
        spread = np.array([narrowed.get(group, 1.0) for group in Group])[features.group_of]
        joint = len(posterior.factor)
        self._root = np.zeros((joint + -joint % _TILE,) * 2, np.int16)
        if joint:
            # Reading the factor is most of a draw's cost, so it is kept as 16-bit integers. Each of its columns has
            # its own unit, which is applied to the noise instead.
            unit = np.abs(posterior.factor).max(axis=0, initial=1e-30) / 32_000
            self._root[:joint, :joint] = np.rint(posterior.factor / unit).T
        self._normal = np.array([posterior.mean, spread * (unit if joint else posterior.sd)], np.float32)
        self._widths = np.ascontiguousarray(posterior.widths, np.float32)
        # Each name's hash is split in two, because every processor can vectorise 32-bit products.
        self._names = np.array([features.hashes, features.hashes >> np.uint64(32)]).astype(np.uint32)
        self._needed = None if joint else _needed(features)

    def weights(self, seeds: Hashes, contexts: Codes | None = None) -> Singles:
        """A row of weights for each seed. Seeds need only differ; they need not look random.

        With a row of `contexts` for each, the weights that a search in that context does not read may hold anything.
        """
        out = np.empty((len(seeds), self._normal.shape[1]), np.float32)
        if contexts is None or self._needed is None:
            _draw(self._normal, self._root, self._widths, self._names, seeds, out)
        else:
            _draw_needed(self._normal, self._widths, self._names, self._needed, seeds, contexts, out)
        return out


@lru_cache(maxsize=1024)
def _needed(features: Features) -> Ints | None:
    """The weights that a search reads, or None if it is quicker to draw them all.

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
    return needed if _SPARSE * needed[:, 1].sum() < features.size else None


@inlined
def _noise(names: Array, weight: int | np.uint64, seed: np.uint64) -> np.float32:
    """A quantile of the standard normal, chosen by a hash of the seed and the weight's name."""
    first, second = np.uint32(seed), np.uint32(seed >> np.uint64(32))
    x = mix_halves(np.uint32(names[0, weight] ^ first), np.uint32(names[1, weight] ^ second))
    return np.float32(_QUANTILES[x >> np.uint32(32 - _BITS)])


@kernel
def _draw_needed(
    normal: Singles, widths: Singles, names: Array, needed: Ints, seeds: Hashes, contexts: Codes, out: Singles
) -> None:
    """What `_draw` gives independent weights, for those in the rows of `_needed` alone."""
    for row in range(len(seeds)):
        seed = splitmix64(seeds[row])
        width = widths[pick_below(seed, len(widths))]
        for term in range(len(needed)):
            key = needed[term, 3]
            code = np.int64(contexts[row, key] if key >= 0 else 1)
            for k in range(needed[term, 1] if code else 0):
                i = np.uint64(needed[term, 0] + (code - 1) * needed[term, 4] + k * needed[term, 2])
                out[row, i] = normal[0, i] + width * (_noise(names, i, seed) * normal[1, i])


@kernel
def _draw(normal: Singles, root: Array, widths: Singles, names: Array, seeds: Hashes, out: Singles) -> None:
    """Each row of `out` is mean + width * (noise @ root), or mean + width * noise if `root` is empty.

    `normal` holds the means and the scales of the noise.
    """
    size = normal.shape[1]
    noise, mixed = np.empty(size + _TILE, np.float32), np.empty(len(root), np.float32)
    for i in range(size, len(noise)):
        noise[i] = 0
    for row in range(len(seeds)):
        seed = splitmix64(seeds[row])
        width = widths[pick_below(seed, len(widths))]
        for i in range(size):
            noise[i] = _noise(names, i, seed) * normal[1, i]
        for i in range(len(mixed)):
            mixed[i] = 0
        # Eight rows at a time, and no reordered sums: every worker must round alike.
        for j in range(0, size if len(root) else 0, 8):
            a, b, c, d = noise[j], noise[j + 1], noise[j + 2], noise[j + 3]
            e, f, g, h = noise[j + 4], noise[j + 5], noise[j + 6], noise[j + 7]
            for i in range((j // _TILE + 1) * _TILE):
                upper = (a * root[j, i] + b * root[j + 1, i]) + (c * root[j + 2, i] + d * root[j + 3, i])
                lower = (e * root[j + 4, i] + f * root[j + 5, i]) + (g * root[j + 6, i] + h * root[j + 7, i])
                mixed[i] += upper + lower
        drawn = mixed if len(root) else noise
        for i in range(size):
            out[row, i] = normal[0, i] + width * drawn[i]
