"""How long an experiment will take, beside a full-factorial A/B test of the same page."""

import math
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr

from stream.arrays import Floats
from stream.errors import InputError
from stream.experiment.catalog import Catalog
from stream.experiment.durations import DAY_MS
from stream.experiment.features import Features
from stream.experiment.file import Experiment
from stream.simulate.players import Product
from stream.simulate.run import Track, Traffic, batches
from stream.simulate.truth import OrderValues, Signal, log_normal
from stream.simulate.worlds import World, harmless_metrics

POWER, ALPHA = 0.8, 0.05
_SIMULATED = 300_000  # an A/B test of the largest slot needs at most this many visitors, or the effect is enlarged
_LARGEST_LIFT = 0.5  # in probits, for an enlarged effect
_HORIZON = 16  # times that test's visitors
_HOLD = 1.5  # the share that is right must last until this many times the visitors
_MOST_UNLISTED = 2  # number and text keys. None matters in these worlds, and each slows every run down
_USUAL_SPREAD, _LARGEST_SPREAD = 1.0, 5.0
_probit = NormalDist().inv_cdf


class Assumptions(NamedTuple):
    daily_visitors: float
    base: float  # the conversion rate
    effect: float  # a relative lift: in the rate, or for a goal with a value in the value for each visitor
    order_spread: float | None = None  # the standard deviation of order values, over their mean
    signal_rate: float | None = None  # the share of visitors who send the first signal


class DurationPlan(msgspec.Struct):
    layouts: int
    days: float | None  # until `POWER` of the runs name the best layout; None if they had not by `horizon_days`
    visitors: int | None
    horizon_days: float
    ab_test_days: float  # each layout against a control
    ab_test_visitors: int
    ab_test_corrected_days: float  # with Bonferroni's correction for that many comparisons
    runs: int
    simulated_effect: float  # above the effect asked for if that would have taken too long to simulate
    curve: list[tuple[float, float]]  # days, and the share of runs that name the best layout
    order_spread: float | None = None  # as assumed, if the goal has a value
    signal_rate: float | None = None  # as assumed, if it has signals


def visitors_per_layout(base: float, effect: float, alpha: float = ALPHA, spread: float | None = None) -> float:
    """For a two-sided test of two proportions to find a relative lift of `effect` with probability `POWER`.

    With the `spread` of order values it is a test of two means, and the rate and the order value share the lift.
    """
    if spread is not None:
        arms = ((base, 1.0), (base * math.sqrt(1 + effect), math.sqrt(1 + effect)))
        variance = sum(value**2 * rate * (1 + spread**2 - rate) for rate, value in arms)
        return variance * ((_probit(POWER) - _probit(alpha / 2)) / (base * effect)) ** 2
    lifted = base * (1 + effect)
    mean = (base + lifted) / 2
    null, true = math.sqrt(2 * mean * (1 - mean)), math.sqrt(base * (1 - base) + lifted * (1 - lifted))
    return ((-_probit(alpha / 2) * null + _probit(POWER) * true) / (lifted - base)) ** 2


def plan(experiment: Experiment, assumptions: Assumptions, seeds: range, track: Track) -> DurationPlan:
    """Simulates pages on which one variant of each slot beats the others by the effect, and nothing else matters."""
    assumptions = _completed(assumptions, experiment)
    daily_visitors, base, effect, spread, signal_rate = assumptions
    ab_visitors = partial(visitors_per_layout, base, spread=spread)
    widest = max(map(len, experiment.slots.values()))
    lift = _probit(base * (1 + effect)) - _probit(base)
    # Visitors needed go with the inverse square of the lift, so a larger one is simulated and the time scaled back.
    enlarged = min(lift * math.sqrt(widest * ab_visitors(effect) / _SIMULATED), _LARGEST_LIFT)
    simulated = NormalDist().cdf(_probit(base) + enlarged) / base - 1 if enlarged > lift else effect
    scale = ab_visitors(effect) / ab_visitors(simulated)
    horizon = _HORIZON * max(100, math.ceil(widest * ab_visitors(simulated)))

    # Outcomes are simulated as known at once, and one window is added to every figure.
    instant = msgspec.structs.replace(experiment, window="1s", grace="0s", attribution="impression")
    left_out = [key for key, declared in experiment.context.items() if isinstance(declared, str)][_MOST_UNLISTED:]
    instant = msgspec.structs.replace(instant, context={k: v for k, v in instant.context.items() if k not in left_out})
    worlds = [_world(instant, assumptions, max(lift, enlarged), seed) for seed in seeds]
    layouts = worlds[0].layout_count()
    if layouts < 2:
        raise InputError("slots: only one layout can be served, so there is nothing to find; add a variant")
    curve = _share_right(worlds, seeds, horizon, track)
    needed = _first_lasting(curve)

    def days(visitors: float) -> float:
        return visitors / daily_visitors + experiment.window_ms / DAY_MS

    ab_test = layouts * math.ceil(ab_visitors(effect))
    return DurationPlan(
        layouts=layouts,
        days=None if needed is None else days(needed * scale),
        visitors=None if needed is None else round(needed * scale),
        horizon_days=days(horizon * scale),
        ab_test_days=days(ab_test),
        ab_test_visitors=ab_test,
        ab_test_corrected_days=days(layouts * ab_visitors(effect, ALPHA / (layouts - 1))),
        runs=len(seeds),
        simulated_effect=simulated,
        curve=[(days(visitors * scale), share) for visitors, share in curve],
        order_spread=spread,
        signal_rate=signal_rate,
    )


def _completed(assumptions: Assumptions, experiment: Experiment) -> Assumptions:
    """With defaults for what this experiment's goal needs. Raises InputError."""
    daily_visitors, base, effect, spread, signal_rate = assumptions
    if not 1 <= daily_visitors <= 1e12:
        raise InputError("--daily-visitors: must be from 1 to a trillion")
    if not 0.0001 <= base <= 0.99:
        raise InputError("--base-rate: must be from 0.0001 to 0.99; write 3% as 0.03 or 3%")
    if not (effect >= 0.0001 and base * (1 + effect) < 0.999):
        raise InputError("--effect: must be at least 0.0001 and leave the rate below 1; write 5% as 0.05 or 5%")
    if experiment.goal.value:
        spread = _USUAL_SPREAD if spread is None else spread
        if not 0 <= spread <= _LARGEST_SPREAD:
            raise InputError(
                f"--order-spread: must be from 0 to {_LARGEST_SPREAD:g}; it is their standard deviation ÷ their mean"
            )
    elif spread is not None:
        raise InputError("--order-spread: this goal has no value; drop the option, or set value = true under [goal]")
    if experiment.goal.signals:
        signal_rate = min(10 * base, math.sqrt(base)) if signal_rate is None else signal_rate
        if not base < signal_rate < 1:
            raise InputError("--signal-rate: must be above the base rate and below 1; write 15% as 0.15 or 15%")
    elif signal_rate is not None:
        raise InputError("--signal-rate: this goal has no signals; drop the option, or list them under [goal]")
    return Assumptions(daily_visitors, base, effect, spread, signal_rate)


def _world(experiment: Experiment, assumptions: Assumptions, lift: float, seed: int) -> World:
    """The winners are the variants of a random allowed layout. On average a layout converts at about the base rate.

    A winner is worth as much as `lift` probits on the base rate. If orders have values, they bring half of that gain.
    The rest is one lift, in probits, at every step from the first signal to the goal.
    """
    features = Features(Catalog.of(experiment), False)
    others = harmless_metrics(experiment, features)
    flat = World(experiment, features, np.zeros(features.size))
    winner = flat.random_layouts(np.random.default_rng([seed, 0]), np.zeros_like(flat.contexts[:1]))
    on = features.active(winner)[0, 1:]

    def weights(average: float, gain: float) -> Floats:
        found = np.zeros(features.size)
        found[on[on >= 0]] = gain
        found[0] = average - gain * sum(1 / len(names) for names in experiment.slots.values())
        return found

    base, names, orders = assumptions.base, experiment.goal.signals, None
    ratio = NormalDist().cdf(_probit(base) + lift) / base
    if assumptions.order_spread is not None:
        ratio = math.sqrt(ratio)
        orders = OrderValues(weights(0.0, math.log(ratio)), log_normal(assumptions.order_spread))
    steps = [_probit(base)]
    if first := assumptions.signal_rate:
        steps = [_probit(first), *[_probit((base / first) ** (1 / len(names)))] * len(names)]
    if experiment.goal.value or names:
        lift = brentq(lambda gain: ndtr(np.add(steps, gain)).prod() - base * ratio, 0, 10)
    *earlier, last = (weights(step, lift) for step in steps)
    signals = dict(zip(names, map(Signal, earlier), strict=True))
    return World(experiment, features, last, signals=signals, orders=orders, others=others)


def _share_right(worlds: list[World], seeds: range, horizon: int, track: Track) -> list[tuple[int, float]]:
    """Runs all worlds in step until enough of them have settled on the best layout."""
    players = [Product(world, np.random.default_rng([seed, 1])) for world, seed in zip(worlds, seeds, strict=True)]
    traffic = Traffic(horizon, batch=horizon // (50 * _HORIZON), growth=0.08, draws=200)
    runs = [batches(player, world, traffic, seed) for player, world, seed in zip(players, worlds, seeds, strict=True)]
    curve = []
    for steps in track(zip(*runs, strict=True)):
        right = [player.best() == world.best for player, world in zip(players, worlds, strict=True)]
        curve.append((steps[0][0], float(np.mean(right))))
        if _first_lasting(curve) is not None:
            break
    return curve


def _first_lasting(curve: list[tuple[int, float]]) -> int | None:
    first = None
    for visitors, share in curve:
        first = (first or visitors) if share >= POWER else None
    return first if first and curve[-1][0] >= _HOLD * first else None
