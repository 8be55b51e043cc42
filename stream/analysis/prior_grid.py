"""The priors that the report averages over.

Each group of weights has a Gaussian prior whose scale is unknown. One scale for a whole group would flatten a rare
large effect, so a single weight, a term, or all the terms of a context key may also have more variance of its own.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from stream.analysis.design import HIGHER, Design
from stream.arrays import Flags, Floats, Ints
from stream.experiment.features import Group

# On the probit scale, where 0.04 moves a rate of 3% by a tenth.
_SCALES = {
    Group.VARIANT: (0.002, 0.005, 0.015, 0.04, 0.1, 0.3, 1.0),
    Group.PAIR: (0.0, 0.006, 0.012, 0.024, 0.05, 0.12, 0.4),
    Group.VARIANT_CONTEXT: (0.0, 0.012, 0.035, 0.1, 0.35),
    HIGHER: (0.0, 0.03, 0.1, 0.4),
}
GROUPS = tuple(_SCALES)
Masses: TypeAlias = Mapping[int, Sequence[int]]
# Each scale's prior mass. Leaning to small scales would shrink real effects too far for the intervals to cover.
_FOR_ESTIMATES: Masses = {
    Group.VARIANT: (1, 1, 2, 4, 10, 10, 5),
    Group.PAIR: (2, 1, 1, 3, 6, 6, 3),
    Group.VARIANT_CONTEXT: (3, 2, 3, 3, 2),
    HIGHER: (20, 2, 1, 1),
}
# The Bayes factor is valid under any prior. This one favours variants' own effects, so it finds those soonest.
_FOR_TESTING: Masses = {
    Group.VARIANT: (1, 1, 1, 2, 2, 1, 1),
    Group.PAIR: (6, 1, 1, 1, 1, 1, 1),
    Group.VARIANT_CONTEXT: (8, 1, 1, 1, 1),
    HIGHER: (9, 1, 1, 1),
}
_TESTING_LARGE = 0.25  # its chance that there are large effects
_FIRST_GUESS = (4, 2, 1, 0)
_WIDE_SCALE = 0.5  # leaves a variant's effect to its own data

LARGE_WEIGHT_SD = np.array([0.12, 0.35])  # equally likely
LARGE_BLOCK_SD = np.array([0.05, 0.18])
# How many large weights a group is expected to have, and as many large blocks.
_EXPECTED_LARGE = {Group.VARIANT: 0.4, Group.PAIR: 0.1, Group.VARIANT_CONTEXT: 0.5, HIGHER: 0.02}
_LIKELIEST_LARGE = 0.05  # the odds for any one
_LARGEST_BLOCK = 400


class GridPoint(NamedTuple):
    """One prior. Each field has an entry for each of `GROUPS`."""

    scales: tuple[int, ...]  # an index into its scales
    large: tuple[bool, ...]  # whether its `LargeEffects` are on


class LargeEffects(NamedTuple):
    """The weights of one group that seem to stand out from the rest."""

    weights: Ints
    variances: Floats  # added to the group's
    log_odds: float  # in the prior, against none standing out


class PriorGrid:
    """Weights with a positive `fixed` keep that standard deviation in every setting."""

    def __init__(self, design: Design, retired: Flags, shrink_variants: bool) -> None:
        self._design = design
        retired_sd = np.where(design.group_of == Group.VARIANT, _WIDE_SCALE, 0.05)
        self.fixed: Floats = np.where(design.group_of == Group.CONTEXT, 1.0, retired_sd * design.needs(retired))
        self.members = [np.flatnonzero((design.group_of == group) & (self.fixed == 0)) for group in GROUPS]
        keys = sum(not column.is_slot for column in design.catalog.columns)
        self._scales = [
            np.array(_SCALES[g] if len(own) else [0.0]) for g, own in zip(GROUPS, self.members, strict=True)
        ]
        # Visitors differ as much, whether thirty keys describe them or one.
        self._scales[GROUPS.index(Group.VARIANT_CONTEXT)] /= math.sqrt(max(keys - design.selection.base_rates, 1))
        # The first scale is tried only beside large effects. The other variants then matter little, even together.
        self._scales[0][0] /= len(design.sizes) - keys
        if not shrink_variants:
            self._scales[0] = np.array([_WIDE_SCALE])
        self.large: dict[int, LargeEffects] = {}  # by a group's place in `GROUPS`
        self.odds_of_large = np.zeros(design.size)
        for group, own in zip(GROUPS, self.members, strict=True):
            self.odds_of_large[own] = _odds(group, len(own))
        # The odds of all sets add up to the product of (1 + odds) over weights and blocks, less 1 for the empty set.
        self._odds_of_all_sets = math.expm1(2 * self.odds_of_large.sum())
        # A key that was chosen from many has only its share of the prior. The keys that were left out have the rest.
        self.odds_of_large *= np.exp(-design.log_choices)
        self._log_choices = sum(design.selection.log_choices.values())

    def first_guess(self) -> GridPoint:
        scales = (min(index, len(own) - 1) for index, own in zip(_FIRST_GUESS, self._scales, strict=True))
        return GridPoint(tuple(scales), (False,) * len(GROUPS))

    def sd(self, setting: GridPoint) -> Floats:
        variance = self.fixed**2
        for place, (index, large) in enumerate(zip(*setting, strict=True)):
            variance[self.members[place]] = self._scales[place][index] ** 2
            if large:
                variance[self.large[place].weights] += self.large[place].variances
        return np.asarray(np.sqrt(variance))

    def precision(self, setting: GridPoint) -> Floats:
        return np.maximum(self.sd(setting), 1e-6) ** -2.0

    def log_mass(self, setting: GridPoint) -> float:
        """Up to a constant."""
        return self._log_mass_of_scales(setting, _FOR_ESTIMATES) + self._log_odds_of_large(setting)

    def log_mass_for_testing(self, setting: GridPoint) -> float:
        """Over all scales and all sets of large effects, these masses add up to 1 at most."""
        of_scales = self._log_mass_of_scales(setting, _FOR_TESTING)
        if not any(setting.large):
            return of_scales + math.log(1 - _TESTING_LARGE)
        return of_scales + math.log(_TESTING_LARGE / self._odds_of_all_sets) + self._log_odds_of_large(setting)

    def _log_mass_of_scales(self, setting: GridPoint, masses: Masses) -> float:
        chance = 1.0
        for mass, scales, index in zip(masses.values(), self._scales, setting.scales, strict=True):
            chance *= mass[index] / sum(mass[: len(scales)])
        return math.log(chance) - self._log_choices * bool(setting.scales[GROUPS.index(Group.VARIANT_CONTEXT)])

    def _log_odds_of_large(self, setting: GridPoint) -> float:
        return sum(self.large[place].log_odds for place, large in enumerate(setting.large) if large)

    def neighbours(self, setting: GridPoint) -> list[GridPoint]:
        near = []
        for place, (index, large) in enumerate(zip(*setting, strict=True)):
            others = sorted({0 if place else index, index - 1, index + 1} - {index})
            near += [changed(setting, place, other, large) for other in others if 0 <= other < len(self._scales[place])]
            if place in self.large:
                # In the second, the large effects explain all that the scale did.
                near += [changed(setting, place, index, not large), changed(setting, place, 0, True)]
        return [each for each in near if each.scales[0] or each.large[0] or len(self._scales[0]) == 1]

    def blocks(self, place: int) -> Iterator[tuple[Ints, float]]:
        """Sets of a group's weights that may be large together, as indexes into its members, each with its odds."""
        design, own = self._design, self.members[place]
        term = np.searchsorted(design.starts, own, "right") - 1
        key = design.key_of[own]
        ways = [term, key] if key.max() >= 0 and len(np.unique(key)) < len(np.unique(term)) else [term]
        for set_of in ways:
            sets = np.unique(set_of)
            for block in (np.flatnonzero(set_of == each) for each in sets):
                if 2 < len(block) <= min(_LARGEST_BLOCK, len(own) - 1):
                    share = math.exp(-design.log_choices[own[block[0]]])
                    yield block, share * _odds(GROUPS[place], len(ways) * len(sets))


def changed(setting: GridPoint, place: int, scale: int, large: bool) -> GridPoint:
    scales, flags = list(setting.scales), list(setting.large)
    scales[place], flags[place] = scale, large
    return GridPoint(tuple(scales), tuple(flags))


def _odds(group: int, among: int) -> float:
    return min(_EXPECTED_LARGE[group] / max(among, 1), _LIKELIEST_LARGE)
