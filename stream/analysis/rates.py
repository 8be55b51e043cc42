"""Draws of a layout's conversion rate, or value for each trial, had it been shown to all the traffic in the report.

Draws in each of thousands of contexts would take too long. They are made in a few, and then moved by as much as the
mean over all contexts differs from the mean over those few, at the posterior's mean weights.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stream.analysis.audience import Audience
from stream.analysis.families import REACH
from stream.analysis.joint import Joint, JointDraws
from stream.analysis.plan_rule import PlanRule, first_match
from stream.arrays import Array, Codes, Floats, Ints, Singles
from stream.experiment.features import Group
from stream.jit import fast_kernel

_CONTEXTS = (1_024, 16_384)  # stand for the audience: more as the data grows, so that its own noise stays the larger
_CHUNK = 1_000_000  # rates


class Compared(NamedTuple):
    draws: Floats  # a row for each layout
    by_context: Floats  # draws for serving each context whichever of the layouts is best for it
    means: Floats  # as `Rates.means`


class Rates:
    def __init__(self, joint: Joint, draws: JointDraws) -> None:
        design, outcomes, family = joint.design, joint.outcomes, joint.outcomes.family
        self.design, self.family, self.ratio = design, family, family.ratio
        self.weights, base_shift, base = draws
        self._base_shift, self.mean = base_shift.astype(np.float32), self.weights.mean(axis=1, keepdims=True)
        self._curve = family.curve(base, outcomes.by_period(outcomes.traffic), outcomes.all_traffic).astype(np.float32)
        in_context = np.flatnonzero(design.group_of == Group.VARIANT_CONTEXT)
        self._weight_of = np.full([design.first_level[-1] * bool(len(in_context))] * 2, -1, np.int16)  # by two levels
        first, second = design.levels[in_context, :2].T
        self._weight_of[first, second] = self._weight_of[second, first] = in_context
        everyone = Audience.of(design, outcomes)
        scores = np.append(self.mean, 0)[self._levels(everyone.codes)].sum(axis=1)
        self.audience = everyone.thinned(scores, int(np.clip(outcomes.events, *_CONTEXTS)))

    def of_layouts(self, layouts: Codes, audience: Audience | None = None) -> Floats:
        """A row of draws for each layout."""
        return self.compared(layouts, audience).draws

    def compared(self, layouts: Codes, audience: Audience | None = None) -> Compared:
        audience = audience or self.audience
        means, (few, shares) = self.means(layouts, audience), audience.few
        draws, by_context = np.zeros((len(layouts), len(self._base_shift))), np.zeros(len(self._base_shift))
        for share, rates in zip(shares, self._draws(layouts, audience.codes[few]), strict=True):
            draws += rates * np.float32(share)
            by_context += rates.max(axis=0) * np.float32(share)
        draws = _moved(draws * self.family.unit, means, audience)
        by_context = _moved(by_context * self.family.unit, means.max(axis=1), audience)
        return Compared(draws, np.maximum(by_context, draws.max(axis=0)), means)

    def of_rules(self, rules: Sequence[PlanRule]) -> Floats:
        """Draws for serving by these rules."""
        audience, layouts = self.audience, np.array([rule.layout for rule in rules])
        chosen, (few, shares) = first_match(rules, audience.codes), audience.few
        in_few = zip(chosen[few], self._draws(layouts, audience.codes[few]), strict=True)
        draws = shares @ np.array([rates[rule] for rule, rates in in_few])
        means = self.means(layouts, audience)[np.arange(len(chosen)), chosen]
        return _moved(draws * self.family.unit, means, audience)

    def of_scores(self, scores: Array) -> Floats:
        """Takes draws of a sum of weights along the last axis."""
        rates = (scores + self._base_shift).astype(np.float32)
        _look_up(self._curve, rates.reshape(-1))
        return rates * np.float64(self.family.unit)

    def means(self, layouts: Codes, audience: Audience | None = None) -> Floats:
        """At the mean weights, with a row for each context and a column for each layout."""
        parts = self._in_contexts(layouts, (audience or self.audience).codes, self.mean, np.zeros(1, np.float32))
        return np.concatenate([part[:, :, 0] for part in parts], dtype=np.float64) * self.family.unit

    def _draws(self, layouts: Codes, contexts: Codes) -> Iterator[Singles]:
        for part in self._in_contexts(layouts, contexts, self.weights, self._base_shift):
            yield from part

    def _in_contexts(self, layouts: Codes, contexts: Codes, weights: Singles, base_shift: Singles) -> Iterator[Singles]:
        """Rates by context, layout and draw, for some contexts at a time."""
        own = np.tile(base_shift, (len(layouts), 1))
        _add_weights(self.design.active(layouts).astype(np.int64), weights, own)
        levels = self._levels(layouts)
        variants, place = np.unique(levels, return_inverse=True)
        place, step = np.where(levels < 0, -1, place.reshape(levels.shape)), max(1, _CHUNK // own.size)
        for start in range(0, len(contexts), step):
            values = self._levels(contexts[start : start + step])
            out = np.empty((len(values), *own.shape), np.float32)
            _add_contexts(own, place, variants, values, self._weight_of, weights, out)
            _look_up(self._curve, out.reshape(-1))
            yield out

    def _levels(self, codes: Codes) -> Ints:
        """For the columns that any of the rows has; -1 where a row lacks one."""
        used = np.flatnonzero(codes.any(axis=0))
        codes = codes.take(used, axis=1)
        return np.where(codes > 0, self.design.first_level[used] + codes - 1, -1)


def _moved(draws: Floats, means: Floats, audience: Audience) -> Floats:
    """Draws from the few contexts, corrected to the whole audience. Where all are above zero, they stay so."""
    few, shares = audience.few
    wanted, got = (audience.impressions @ means)[..., None], (shares @ means[few])[..., None]
    return np.asarray(draws * (wanted / got) if means.min() > 0 else draws + (wanted - got))


@fast_kernel
def _add_weights(active: Ints, weights: Singles, out: Singles) -> None:
    for row in range(len(active)):
        for weight in active[row]:
            if weight >= 0:
                for draw in range(out.shape[1]):
                    out[row, draw] += weights[weight, draw]


@fast_kernel
def _add_contexts(
    own: Singles, place: Ints, variants: Ints, values: Ints, weight_of: Array, weights: Singles, out: Singles
) -> None:
    """Fills `out` with each layout's `own` score, plus what each context adds by itself and with the layout's variants.

    `values` has the levels of each context, and `place` has each layout's variants as indexes into `variants`.
    """
    draws = own.shape[1]
    alone, with_variant = np.empty(draws, np.float32), np.empty((len(variants), draws), np.float32)
    for context in range(len(values)):
        alone[:], with_variant[:] = 0, 0
        for value in values[context]:
            if value >= 0:
                for draw in range(draws):
                    alone[draw] += weights[value, draw]
                for k in range(len(variants) if len(weight_of) else 0):
                    weight = weight_of[variants[k], value]
                    for draw in range(draws if weight >= 0 else 0):
                        with_variant[k, draw] += weights[weight, draw]
        for layout in range(len(own)):
            for draw in range(draws):
                out[context, layout, draw] = own[layout, draw] + alone[draw]
            for slot in range(place.shape[1]):
                k = place[layout, slot]
                if k >= 0:
                    for draw in range(draws):
                        out[context, layout, draw] += with_variant[k, draw]


@fast_kernel
def _look_up(curve: Singles, scores: Singles) -> None:
    """Turns scores into rates, in place."""
    last = len(curve) - 1
    for row in range(len(scores)):
        place = min(max((scores[row] + REACH) * (last / (2 * REACH)), 0.0), last - 1e-3)
        below = int(place)
        scores[row] = curve[below] + (curve[below + 1] - curve[below]) * (place - below)
