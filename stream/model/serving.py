"""Changes to a posterior that are made only for serving it."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from msgspec.structs import replace

from stream.arrays import Array, Singles
from stream.experiment.features import Features, Group
from stream.records.posterior import Posterior
from stream.records.reactions import Fall

_NEW_WEIGHT_SD = 0.1
_BIAS_RANGE = -4, 2  # probits; keeps the base rate off 0 and 1, so that a share of it has a probit
_STOPPED = -3.0  # probits; so far down that no other weight makes up for it


def lowered(posterior: Posterior, features: Features, demoted: Sequence[Fall]) -> Posterior:
    """With each of these variants' weights lowered by its fall, so that it is served only where it still wins."""
    if not demoted:
        return posterior
    bias = float(np.clip(posterior.rate_weights[0], *_BIAS_RANGE))
    probits, logs = np.zeros((2, features.size), np.float32)
    for fall in demoted:
        place = _weights_of(fall, features)
        by = NormalDist().inv_cdf(NormalDist().cdf(bias) * fall.ratio) - bias
        probits[place] += _STOPPED if fall.is_stop else by
        logs[place] += math.log(fall.ratio)
    if not (value := posterior.value):
        return replace(posterior, mean=posterior.mean + probits)
    value = replace(value, conversions=value.conversions + probits, orders=value.orders + probits)
    return replace(posterior, mean=posterior.mean + logs, value=value)


def _weights_of(fall: Fall, features: Features) -> Array:
    """The variant's own, or its weight in each context of the fall. A trainer that is behind may have none yet."""
    catalog, segment = features.catalog, fall.context
    rows = catalog.encode({fall.slot: fall.variant})[None]
    if segment:
        of_key = np.array([column.name == segment.key for column in catalog.columns])
        rows = rows + np.outer(segment.codes(catalog), of_key).astype(np.uint16)
    on, group = features.active(rows).ravel(), Group.VARIANT_CONTEXT if segment else Group.VARIANT
    return np.extract((on >= 0) & (features.group_of[on] == group), on)


def moved(posterior: Posterior, old: Features, new: Features) -> Posterior:
    """Over other weights, matched by name and taken as independent, for use until a model has caught up with them."""
    _, then, now = np.intersect1d(old.hashes, new.hashes, return_indices=True)

    def carried(weights: Singles, new_weight: float = 0.0) -> Singles:
        result = np.full(new.size, new_weight, np.float32)
        result[now] = weights[then]
        return result

    if value := posterior.value:
        value = replace(
            value, conversions=carried(value.conversions), orders=carried(value.orders), amounts=carried(value.amounts)
        )
    mean, sd = carried(posterior.mean), carried(posterior.sd, _NEW_WEIGHT_SD)
    return replace(posterior, mean=mean, sd=sd, triangle=posterior.triangle[:0], value=value)
