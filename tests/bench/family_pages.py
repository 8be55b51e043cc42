"""A family of pages drawn at random. Its definition was fixed before any default was tuned on it; do not adjust it.

Effects are on the logit of the conversion rate, so the product's probit model is not exactly right for any page.
Tune on seeds below 10,000 only.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from stream.experiment.features import Group
from stream.simulate.worlds import World, page, true_features

SPARSE_SHARE = 0.2  # of the weights of a term that matters, on a sparse page


class Page(NamedTuple):
    world: World
    base: float
    variants: tuple[int, ...]
    sparse: bool
    paired: bool
    sd: np.ndarray  # for each term, of those of its effects that are not zero


def drawn_page(seed):
    rng = np.random.default_rng([seed, 0])
    slots, most = rng.integers(2, 9), int(_log_uniform(rng, 3, 31))
    variants = tuple(rng.integers(2, most + 1, slots).tolist())
    base, scale = _log_uniform(rng, 0.002, 0.5), _log_uniform(rng, 0.05, 0.4)
    sparse, paired = (rng.random(2) < 0.5).tolist()
    pair_share = _log_uniform(rng, 0.1, 1) * paired  # the variance that pairs add to a layout, over that of variants

    experiment = page(*variants)
    features = true_features(experiment)
    groups = features.group_of[features.terms[:, 0]]
    sd = np.zeros(len(groups))
    for group, variance, chance in ((Group.VARIANT, 1, 0.5), (Group.PAIR, pair_share, 0.3)):
        terms = np.flatnonzero(groups == group)
        terms = terms[_some(rng, len(terms), chance)] if sparse else terms
        sd[terms] = rng.lognormal(0, 0.5, len(terms))
        sd[terms] *= scale * math.sqrt(variance * slots / (sd[terms] ** 2).sum())
    weights = rng.normal(size=features.size) * sd[features.term_of]
    if sparse:  # fewer effects, and larger ones
        weights *= 1.5 * np.concatenate([_some(rng, size, SPARSE_SHARE) for size in np.bincount(features.term_of)])
        sd *= 1.5
    weights[0] = logit(base)
    return Page(World(experiment, features, weights, link=expit), base, variants, sparse, paired, sd)


def _log_uniform(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _some(rng, count, chance):
    """Each of `count` flags is set with this chance. If none is, one is set at random."""
    flags = rng.random(count) < chance
    flags[rng.integers(count)] |= not flags.any()
    return flags
