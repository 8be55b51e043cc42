"""A few large effects among many small ones: finding those that the data shows, and drawing those that it allows."""

import math

import numpy as np

from stream.analysis.laplace import ExtraEffects, log_factors
from stream.analysis.prior_grid import LARGE_BLOCK_SD, LARGE_WEIGHT_SD, LargeEffects, PriorGrid
from stream.arrays import Floats, Ints
from stream.jit import kernel

_MOST_FOUND = 24
_MOST_TRIED = 100
_WARM_UP_SWEEPS = 5


def find_large_effects(priors: PriorGrid, place: int, extra: ExtraEffects) -> LargeEffects | None:
    """Takes the weights and blocks of one group in order of promise, and keeps each that is still likelier than not.

    `extra` is for the group's members, under a prior that gives the group its smallest scale.
    """
    members = priors.members[place]
    weight_odds = priors.odds_of_large[members]
    alone = extra.log_factors_alone(LARGE_WEIGHT_SD).max(axis=1) + np.log(weight_odds / len(LARGE_WEIGHT_SD))
    choices = [(alone[k], np.array([k]), LARGE_WEIGHT_SD, weight_odds[k]) for k in np.flatnonzero(alone > 0)]
    for block, odds in priors.blocks(place):
        if (gain := extra.of(block).log_factor(LARGE_BLOCK_SD).max() + math.log(odds / len(LARGE_BLOCK_SD))) > 0:
            choices.append((gain, block, LARGE_BLOCK_SD, odds))
    choices.sort(key=lambda choice: -choice[0])

    # What the effects that were kept explain: the information that is left is that of `extra` less taken × takenᵀ.
    score, taken = extra.score.copy(), np.zeros((len(members), 0))
    variances, log_odds, found = np.zeros(len(members)), 0.0, 0
    for _, block, sds, odds in choices[:_MOST_TRIED]:
        columns = extra.information[:, block] - taken @ taken[block].T
        gains = ExtraEffects(score[block], columns[block]).log_factor(sds)
        if gains.max() + math.log(odds / len(sds)) > 0:
            variance = sds[gains.argmax()] ** 2
            sizes, axes = np.linalg.eigh(columns[block])
            axes = axes / np.sqrt(sizes.clip(0) + 1 / variance)
            score -= columns @ axes @ (score[block] @ axes)
            taken = np.hstack([taken, columns @ axes])
            variances[block] += variance
            log_odds, found = log_odds + math.log(odds / len(sds)), found + 1
            if found == _MOST_FOUND:
                break
    return LargeEffects(members[variances > 0], variances[variances > 0], log_odds) if found else None


def draw_large_effects(extra: ExtraEffects, odds: Floats, count: int, rng: np.random.Generator) -> Floats:
    """A column for each draw, by Gibbs sampling. Each weight has a large effect with these prior odds, or none."""
    information = np.ascontiguousarray(extra.information)
    # The part of each Bayes factor that does not depend on the other weights.
    log_odds = log_factors(0 * odds, information.diagonal(), LARGE_WEIGHT_SD) + np.log(odds / 2)[:, None]
    variances = 1 / (information.diagonal().clip(0)[:, None] + LARGE_WEIGHT_SD**-2)
    out = np.zeros((_WARM_UP_SWEEPS + count, len(odds)))
    _sweep(extra.score.copy(), information, log_odds, variances, rng.random(out.shape), rng.normal(size=out.shape), out)
    return out[_WARM_UP_SWEEPS:].T


def likeliest_large(priors: PriorGrid, gradient: Floats, information: Floats, most: int) -> Ints:
    """The weights whose large effects are worth drawing: all that can have one, or the `most` likeliest."""
    possible = np.flatnonzero(priors.odds_of_large)
    odds = log_factors(gradient[possible], information[possible], LARGE_WEIGHT_SD).max(axis=1)
    return np.sort(possible[np.argsort(-odds - np.log(priors.odds_of_large[possible]), stable=True)[:most]])


@kernel
def _sweep(
    score: Floats, information: Floats, log_odds: Floats, variances: Floats, luck: Floats, noise: Floats, out: Floats
) -> None:
    """Fills a row of `out` for each sweep. `score` is kept at what the current effects leave unexplained."""
    effects = np.zeros(len(score))
    for sweep in range(len(out)):
        for k in range(len(score)):
            own = score[k] + information[k, k] * effects[k]
            narrow = log_odds[k, 0] + own * own * variances[k, 0] / 2
            wide = log_odds[k, 1] + own * own * variances[k, 1] / 2
            excess = max(narrow, wide, 50.0) - 50.0  # keeps the odds finite
            narrow, wide = math.exp(narrow - excess), math.exp(wide - excess)
            pick, effect = luck[sweep, k] * (1 + narrow + wide), 0.0
            if pick < narrow + wide:
                variance = variances[k, 0 if pick < narrow else 1]
                effect = own * variance + noise[sweep, k] * math.sqrt(variance)
            if effect != effects[k]:
                for other in range(len(score)):
                    score[other] -= information[k, other] * (effect - effects[k])
                effects[k] = effect
            out[sweep, k] = effect
