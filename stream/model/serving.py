"""Changes to a posterior that are made only for serving it."""

import numpy as np
from msgspec.structs import replace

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


def moved(posterior: Posterior, old: Features, new: Features) -> Posterior:
    """Over other weights, matched by name and taken as independent, for use until a model has caught up with them."""
    _, then, now = np.intersect1d(old.hashes, new.hashes, return_indices=True)
    mean, sd = np.zeros(new.size, np.float32), np.full(new.size, _NEW_WEIGHT_SD, np.float32)
    mean[now], sd[now] = posterior.mean[then], posterior.sd[then]
    return Posterior(mean, sd, widths=posterior.widths, pair_width=posterior.pair_width)
