"""What simulated visitors do with the layouts that they are shown."""

from typing import NamedTuple

import numpy as np

from stream.arrays import Codes, Flags, Floats, Ints
from stream.simulate.worlds import World


class Responses(NamedTuple):
    converted: Flags  # for each visitor
    rates: Floats  # the true rate of each row shown, with the shift
    lost: float  # the reward expected to be lost to each context's best layout, with no shift
    lost_at_random: float  # what uniformly random layouts would have lost
    values: Floats  # each visitor's reward: 0, or for a conversion the order's value or 1
    events: dict[str, Flags]  # which visitors send each signal and other metric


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
) -> Responses:
    """Draws what visitors do. `arrivals` are from `World.arrivals`, and `shown` has a layout and context for each.

    With more `visitors` than rows, visitor k sees row k modulo their number. `shift` moves the base rate, in probits.
    `taste` is a visitor's own readiness to convert, drawn from N(0, `taste_sd`²); it leaves average rates as they are.
    The same random numbers are drawn whatever is shown, so players that share a seed share their luck.
    """
    visitors = len(shown) if visitors is None else visitors
    scores, reach = world.scores(shown), world.reach(shown)
    chances = reach[-1] * world.link((scores + shift) * np.hypot(1, taste_sd) + taste)
    luck = rng.random(visitors)  # one number for all steps, so whoever takes a step took the earlier ones
    converted = luck < np.resize(chances, visitors)

    values, order_values = converted.astype(np.float64), world.order_values(shown)
    if world.orders is not None:
        values *= np.resize(order_values, visitors) * world.orders.amounts(rng, visitors)
    events = {}
    for (name, signal), reached in zip(world.signals.items(), reach[1:], strict=True):
        skips = converted & (rng.random(visitors) < signal.skipped)
        events[name] = (luck < np.resize(reached, visitors)) & ~skips
    for name in world.others:
        events[name] = rng.random(visitors) < np.resize(world.metric_rates(name, shown), visitors)

    losses = world.best_rewards[arrivals] - reach[-1] * world.link(scores) * order_values
    if world.experiment.guardrails:  # earning more than the best, by breaking one, is no gain
        losses = np.maximum(losses, 0)
    lost = float(np.resize(losses, visitors).sum())
    lost_at_random = visitors * (world.best_reward - world.random_reward)
    return Responses(converted, reach[-1] * world.link(scores + shift), lost, lost_at_random, values, events)
