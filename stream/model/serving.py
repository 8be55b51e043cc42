"""Changes to a posterior that are made only for serving it."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from msgspec.structs import replace

from stream.arrays import Singles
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
    columns = features.catalog.columns
    bias = float(np.clip(posterior.rate_weights[0], *_BIAS_RANGE))
    probits, logs = np.zeros((2, features.size), np.float32)
    for fall in demoted:
        names = {fall.name: fall.value} | dict([fall.context] if fall.context else [])
        codes = np.array(
            [[each.codes.get(names[each.name], 0) if each.name in names else 0 for each in columns]], np.uint16
        )
        on = features.active(codes)[0]  # a trainer that is behind may not have the weight yet
        place = on[(on >= 0) & (features.group_of[on] == (Group.VARIANT_CONTEXT if fall.context else Group.VARIANT))]
        by = NormalDist().inv_cdf(NormalDist().cdf(bias) * fall.ratio) - bias
        probits[place], logs[place] = _STOPPED if fall.is_stop else by, math.log(fall.ratio)
    if not (value := posterior.value):
        return replace(posterior, mean=posterior.mean + probits)
    value = replace(value, conversions=value.conversions + probits, orders=value.orders + probits)
    return replace(posterior, mean=posterior.mean + logs, value=value)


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
    return replace(posterior, mean=mean, sd=sd, factor=posterior.factor[:0, :0], value=value)
