"""What is believed about the sizes of effects before any outcome, and how one term's evidence bears on the others.

    page    has one scale for its layouts' effects
    group   has no effects at all, or a scale near its usual share of the page's, a density, and a share of blocks
            that matter
    block   matters or not. The variant × context terms of one key are a block, and any other term is its own.
    term    is idle, or has a scale near its group's and usually the same density
    weight  has an effect with the chance that the density gives; see `scale_mixture`

Each unknown takes one of a few values, and they form a tree, so one pass up and one down give their exact posterior.
A "state" is a density and a scale, numbered density by density. State 0 is that of no effects.
"""

from typing import NamedTuple

import numpy as np

from stream.arrays import Floats, Ints
from stream.experiment.features import Features, Group
from stream.grouping import sums
from stream.model.linear_algebra import product
from stream.model.scale_mixture import DENSITIES, SCALES


class _GroupPrior(NamedTuple):
    none: float  # the chance that it has no effects at all
    mattering: tuple[float, float, float]  # the chances that all of its blocks matter, some of them, or about one
    growth: float  # if only a share of its blocks matter, their variance is divided by this power of that share
    log_sd: float  # of its scale, about the usual one
    idle: float = 0.03  # the chance that a term has no effects though its block matters


_GROUPS = {
    Group.BIAS: _GroupPrior(0.5, (1, 0, 0), 0, 1),  # never measured, since levels take the place of the bias
    Group.VARIANT: _GroupPrior(0.03, (0.6, 0.3, 0.1), 0.5, 0.25),
    Group.PAIR: _GroupPrior(0.7, (0.5, 0.35, 0.15), 1, 0.45),
    Group.CONTEXT: _GroupPrior(0.3, (0.2, 0.4, 0.4), 0, 0.8),
    Group.VARIANT_CONTEXT: _GroupPrior(0.5, (0.2, 0.4, 0.4), 1, 0.45, idle=0.2),  # a key seldom bears on all slots
}
_SOME, _FEW = 0.4, 0.3  # shares of blocks: "some", and the most that "about one" can mean
# The variance that all of a layout's pairs, or all of its variant × context weights, usually add to its score, as a
# share of what its variants add.
_PAIR_SHARE, _VARIANT_CONTEXT_SHARE = 0.3, 0.3
_CONTEXT_SCALE = 3.0  # a context value's own effect, as a multiple of the usual variant's
_PAGE_LOG_SD, _TERM_LOG_SD = 0.8, 0.45  # of a page's scale about the usual one, and of a term's about its block's
_DENSITY_CHANCES = np.array([0.7, 0.24, 0.06])  # of each of `DENSITIES`
_SPARSE_GROWTH = 0.25  # effects that are rarer are larger: their scale is divided by this power of the density
_SAME_DENSITY = 0.85  # the chance that a term takes its group's, and does not draw one of its own
_DEGREES_OF_FREEDOM, _FAR_ABOVE = 5, 3.0  # see `_near`
_LOWEST_LOG = -300.0  # so that no likelihood underflows to zero


class Hierarchy:
    """Blocks are numbered by `block_of`, which has an entry for each term, and `group_of` has one for each block."""

    def __init__(self, features: Features, variant_sd: float) -> None:
        first, a, b, _ = features.terms.T
        groups = features.group_of[first]
        is_slot = np.array([column.is_slot for column in features.catalog.columns])
        labels = np.where(groups == Group.VARIANT_CONTEXT, len(first) + np.where(is_slot[a], b, a), range(len(first)))
        _, starts, self.block_of = np.unique(labels, return_index=True, return_inverse=True)
        self.group_of: Ints = groups[starts]
        # Only the differences between a slot's k variants are measured, so they count as k − 1 weights, and not as k.
        # Not so in a context, where each weight's evidence is already weakened by the others' share of a rare effect.
        sizes = np.array([*features.catalog.sizes, 1])
        free = np.where(sizes > 1, 1 - 1 / sizes, 1)
        self.free: Floats = np.where(groups == Group.VARIANT_CONTEXT, 1, free[a] * free[b])

        blocks = np.maximum(np.bincount(self.group_of, minlength=len(Group)), 1)
        # For each group, the three shares of its blocks that may matter.
        self.shares = np.stack([np.ones(len(Group)), np.maximum(_SOME, 0.5 / blocks), np.minimum(_FEW, 1 / blocks)], 1)
        usual = dict.fromkeys(Group, SCALES)  # for each scale of the page
        usual[Group.PAIR] = SCALES * np.sqrt(_PAIR_SHARE * 2 / max(is_slot.sum() - 1, 1))
        usual[Group.VARIANT_CONTEXT] = SCALES * np.sqrt(_VARIANT_CONTEXT_SHARE / blocks[Group.VARIANT_CONTEXT])
        usual[Group.CONTEXT] = np.full(len(SCALES), _CONTEXT_SCALE * variant_sd)
        self.of_page = _near(np.array(variant_sd), _PAGE_LOG_SD)
        self.of_group = np.array([_group_given_page(_GROUPS[g], usual[g], self.shares[g]) for g in Group])
        self.of_term = _term_given_block()
        self.idle = np.array([_GROUPS[group].idle for group in Group])[groups, None]

    def chances(self, logs: Floats) -> Floats:
        """Each term's posterior over its states, given their log-likelihoods."""
        # Upwards: the likelihood of all that lies below a term, a block or a group, for each of its states.
        terms = _from_logs(logs * self.free[:, None])
        to_block = (1 - self.idle) * product(terms, self.of_term.T) + self.idle * terms[:, :1]
        blocks = _from_logs(_sums(self.block_of, np.log(to_block), len(self.group_of)))
        shares = self.shares[self.group_of, :, None]
        mattering, idle = shares * blocks[:, None], (1 - shares) * blocks[:, None, :1]
        to_group = mattering + idle
        groups = _from_logs(_sums(self.group_of, np.log(to_group).reshape(len(blocks), -1), len(Group)))
        to_page = np.einsum("gps,gs->gp", self.of_group, groups)

        # Downwards: each gets its parent's posterior, with what it told the parent divided out.
        page = _normalised(self.of_page * _from_logs(np.log(to_page).sum(axis=0)[None])[0])
        groups *= np.einsum("gps,gp->gs", self.of_group, page / to_page)
        from_group = groups[self.group_of].reshape(to_group.shape) / to_group
        blocks = (from_group * mattering).sum(axis=1)
        blocks[:, 0] += (from_group * idle).sum(axis=(1, 2))
        from_block = blocks[self.block_of] / to_block
        states: Floats = (1 - self.idle) * product(from_block, self.of_term)
        states[:, :1] += self.idle * from_block.sum(axis=1, keepdims=True)
        chances: Floats = terms * states
        return chances


def _group_given_page(prior: _GroupPrior, usual: Floats, shares: Floats) -> Floats:
    """For each scale of the page, the chance of each share of blocks that matter with each state."""
    centres = usual[:, None, None] * shares[:, None] ** (-prior.growth / 2) * DENSITIES**-_SPARSE_GROWTH
    scales = (1 - prior.none) * _near(centres, prior.log_sd)
    scales[..., 0] = prior.none
    chances: Floats = np.array(prior.mattering)[:, None, None] * _DENSITY_CHANCES[:, None] * scales
    return chances.reshape(len(usual), -1)


def _term_given_block() -> Floats:
    """For each state of a block, the chance of each state of those of its terms that are not idle."""
    scales = _near(SCALES, _TERM_LOG_SD)
    scales[0] = np.arange(len(SCALES)) == 0
    return np.kron(_SAME_DENSITY * np.eye(len(DENSITIES)) + (1 - _SAME_DENSITY) * _DENSITY_CHANCES, scales)


def _near(centres: Floats, log_sd: float) -> Floats:
    """Chances of the scales above the first, along a new last axis: Student's t in the log of the scale.

    Far above the centre they also fall as 1 / variance. Otherwise the largest scales would make up most of the mean
    variance, however unlikely they were.
    """
    ratios = SCALES / np.maximum(centres, SCALES[1])[..., None]
    chances = (1 + (np.log(ratios) / log_sd) ** 2 / _DEGREES_OF_FREEDOM) ** (-(_DEGREES_OF_FREEDOM + 1) / 2)
    chances *= np.minimum(1, _FAR_ABOVE / ratios) ** 2
    chances[..., 0] = 0
    return _normalised(chances)


def _normalised(chances: Floats) -> Floats:
    shares: Floats = chances / chances.sum(axis=-1, keepdims=True)
    return shares


def _from_logs(logs: Floats) -> Floats:
    """Each row's likelihoods, as shares of its highest."""
    shares: Floats = np.exp(np.maximum(logs - logs.max(axis=1, keepdims=True), _LOWEST_LOG))
    return shares


def _sums(labels: Ints, rows: Floats, count: int) -> Floats:
    """The sum of the rows that have each label."""
    width = rows.shape[1]
    cells = (labels[:, None] * width + np.arange(width)).ravel()
    return sums(cells, rows.ravel(), count * width).reshape(count, width)
