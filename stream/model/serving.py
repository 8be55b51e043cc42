"""Changes to a posterior that are made only for serving it."""

import numpy as np
from msgspec.structs import replace

from stream.arrays import Singles
from stream.experiment.features import Features
from stream.records.posterior import Posterior

WIDTHS = 16  # a draw takes one of this many widths, each as likely as the next
_PROBED, _PROBE_WIDTH = 3, 5.0  # during a probe, so many of those widths are this
_NEW_WEIGHT_SD = 0.1


def with_probe(posterior: Posterior) -> Posterior:
    """With some draws so wide that their visitors see layouts of all kinds."""
    widths = np.resize(posterior.widths, WIDTHS)
    widths[:_PROBED] = _PROBE_WIDTH
    return replace(posterior, widths=widths)


def is_probing(posterior: Posterior) -> bool:
    return bool(posterior.widths[0] == _PROBE_WIDTH)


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
    return Posterior(mean, sd, widths=posterior.widths, pair_width=posterior.pair_width, value=value)
