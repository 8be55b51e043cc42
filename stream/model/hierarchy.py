"""What is believed about the sizes of effects before any outcome, and how one term's evidence bears on the others.

    page    one scale for its layouts' effects
    group   a scale near its usual share of the page's, or no effects at all; a density; the share of blocks that matter
    block   matters or not. The variant × context terms of one key are a block, and any other term is its own.
    term    a scale near its group's, and usually the same density
    weight  has an effect with the chance that the density gives, from a normal of the term's scale with heavy tails

Each unknown takes one of a few values, and they form a tree, so one pass up and one down give their exact posterior.
A "state" is a density and a scale, numbered density by density. State 0 is that of no effects.
"""

from typing import Any

import numpy as np

from stream.arrays import Floats, Ints
from stream.experiment.features import Features, Group
from stream.model.scale_mixture import DENSITIES, SCALES

K: dict[str, Any] = dict(  # noqa: C408
    dens_p=(0.6, 0.3, 0.1),
    same=0.85,
    term_sd=0.45,
    term_off=0.03,
    page_sd=0.6,
    group_sd=0.45,
    v_sd=0.25,
    pair=0.3,
    vc=0.3,
    ctx=0.2,
    none=(0.03, 0.5, 0.3, 0.5),
    temper=1.0,
    q_v=(0.6, 0.3, 0.1),
    q_p=(0.5, 0.35, 0.15),
    q_c=(0.2, 0.4, 0.4),
    boost=0.25,
    nu=5.0,
)
_LOWEST_LOG = -300.0


def _near(centres: Floats, log_sd: float) -> Floats:
    """Chances of the scales above the first, along a new last axis: Student's t in the log of the scale."""
    distances = np.log(SCALES / np.maximum(centres, SCALES[1])[..., None]) / log_sd
    chances = (1 + distances**2 / K["nu"]) ** (-(K["nu"] + 1) / 2)
    chances *= np.minimum(1, np.maximum(centres, SCALES[1])[..., None] * 3 / SCALES) ** 2
    chances[..., 0] = 0
    return _normalised(chances)


def _normalised(chances: Floats) -> Floats:
    shares: Floats = chances / chances.sum(axis=-1, keepdims=True)
    return shares


def _from_logs(logs: Floats) -> Floats:
    """Each row's likelihoods, as shares of its highest."""
    shares: Floats = np.exp(np.maximum(logs - logs.max(axis=1, keepdims=True), _LOWEST_LOG))
    return shares


def _spread() -> Floats:
    """For each state of a block, the chance of each state of its terms."""
    scales = (1 - K["term_off"]) * _near(SCALES, K["term_sd"])
    scales[0] = 0
    scales[:, 0] = 1 - scales.sum(axis=1)
    return np.kron(K["same"] * np.eye(len(DENSITIES)) + (1 - K["same"]) * np.array(K["dens_p"]), scales)


class Hierarchy:
    def __init__(self, features: Features, variant_sd: float) -> None:
        self._spread = _spread()
        first, a, b, _ = features.terms.T
        groups, columns = features.group_of[first], features.catalog.columns
        is_slot = np.array([column.is_slot for column in columns])
        key = np.where(is_slot[a], b, a)
        labels = np.where(groups == Group.VARIANT_CONTEXT, len(first) + key, np.arange(len(first)))
        _, starts, self._block_of = np.unique(labels, return_index=True, return_inverse=True)
        self._group_of: Ints = groups[starts]
        sizes = np.array([*features.catalog.sizes, 1])
        free = np.where(sizes > 1, 1 - 1 / sizes, 1)
        self._free = (free[a] * free[b]) ** K["temper"]

        slots, blocks = is_slot.sum(), np.maximum(np.bincount(self._group_of, minlength=len(Group)), 1)
        self._active = np.stack([np.ones(len(Group)), np.maximum(0.4, 0.5 / blocks), np.minimum(0.3, 1 / blocks)], 1)
        self._page = _near(np.array(variant_sd), K["page_sd"])
        # group, page scale, active share, density, scale
        share = np.array([1, 1, K["pair"] * 2 / max(slots - 1, 1), 1, K["vc"] / blocks[Group.VARIANT_CONTEXT]])
        ratio = np.sqrt(share[:, None] / self._active ** np.array([0, 0.5, 1, 0, 1])[:, None])
        centres = SCALES[None, :, None, None] * ratio[:, None, :, None] * np.array(DENSITIES) ** -K["boost"]
        centres[Group.CONTEXT] = K["ctx"] * variant_sd / 0.08
        scales = _near(centres, K["group_sd"])
        scales[Group.VARIANT] = _near(centres[Group.VARIANT], K["v_sd"])
        scales[Group.CONTEXT] = _near(centres[Group.CONTEXT], 0.8)
        none = np.array([0.5, *K["none"]])[:, None, None, None]
        scales *= 1 - none[..., None]
        scales[..., 0] = none
        actives = np.array([K["q_v"], K["q_v"], K["q_p"], K["q_c"], K["q_c"]])
        chances = scales * np.array(K["dens_p"])[:, None] * actives[:, None, :, None, None]
        self._prior = chances.reshape(len(Group), len(SCALES), -1)

    def chances(self, logs: Floats) -> Floats:
        """Each term's posterior over its states, given their log-likelihoods."""
        terms = _from_logs(logs * self._free[:, None])
        to_block = np.einsum("ts,bs->tb", terms, self._spread)
        blocks = _from_logs(_sums(self._block_of, np.log(to_block), len(self._group_of)))
        mattering = self._active[self._group_of, :, None] * blocks[:, None]
        idle = (1 - self._active[self._group_of, :, None]) * blocks[:, None, :1]
        to_group = mattering + idle
        groups = _from_logs(_sums(self._group_of, np.log(to_group).reshape(len(blocks), -1), len(Group)))
        to_page = np.einsum("gps,gs->gp", self._prior, groups)

        page = _normalised(self._page * _from_logs(np.log(to_page).sum(axis=0)[None])[0])
        groups *= np.einsum("gps,gp->gs", self._prior, page / to_page)
        from_group = groups[self._group_of].reshape(to_group.shape) / to_group
        blocks = (from_group * mattering).sum(axis=1)
        blocks[:, 0] += (from_group * idle).sum(axis=(1, 2))
        chances: Floats = terms * np.einsum("tb,bs->ts", blocks[self._block_of] / to_block, self._spread)
        return chances


def _sums(labels: Ints, rows: Floats, count: int) -> Floats:
    width = rows.shape[1]
    cells = (labels[:, None] * width + np.arange(width)).ravel()
    return np.bincount(cells, rows.ravel(), count * width).astype(np.float64).reshape(count, width)
