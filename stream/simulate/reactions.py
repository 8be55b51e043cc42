"""What simulated visitors do with the layouts that they are shown."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from stream.arrays import Codes, Flags, Floats, Ints
from stream.simulate.worlds import World


class Reactions(NamedTuple):
    converted: Flags  # for each visitor
    rates: Floats  # the true rate of each row shown, with the shift
    lost: float  # conversions expected to be lost to each context's best layout, with no shift
    lost_at_random: float  # what uniformly random layouts would have lost


def react(
    world: World,
    rng: np.random.Generator,
    arrivals: Ints,
    shown: Codes,
    *,
    visitors: int | None = None,
    shift: Floats | float = 0.0,
    taste: Floats | float = 0.0,
    taste_sd: Floats | float = 0.0,
) -> Reactions:
    """Draws who converts. `arrivals` are from `World.arrivals`, and `shown` has a layout and context for each.

    With more `visitors` than rows, visitor k sees row k modulo their number. `shift` moves the base rate, in probits.
    `taste` is a visitor's own readiness to convert, drawn from N(0, `taste_sd`²); it leaves average rates as they are.
    """
    visitors = len(shown) if visitors is None else visitors
    scores = world.scores(shown)
    chances = ndtr((scores + shift) * np.hypot(1, taste_sd) + taste)
    converted = rng.random(visitors) < np.resize(chances, visitors)
    lost = float(np.resize(world.best_rates[arrivals] - ndtr(scores), visitors).sum())
    return Reactions(converted, ndtr(scores + shift), lost, visitors * (world.best_rate - world.random_rate))
