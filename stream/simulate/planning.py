"""How long an experiment will take, beside a full-factorial A/B test of the same page."""

import math
from statistics import NormalDist

import msgspec
import numpy as np

from stream.errors import InputError
from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.experiment.file import Experiment
from stream.simulate.players import Product
from stream.simulate.run import Track, Traffic, batches
from stream.simulate.worlds import World

POWER, ALPHA = 0.8, 0.05
_DAY_MS = 86_400_000
_SIMULATED = 300_000  # an A/B test of the largest slot needs at most this many visitors, or the effect is enlarged
_LARGEST_LIFT = 0.5  # in probits, for an enlarged effect
_HORIZON = 16  # times that test's visitors
_HOLD = 1.5  # the share that is right must last until this many times the visitors
_probit = NormalDist().inv_cdf


class Plan(msgspec.Struct):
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


def visitors_per_layout(base: float, effect: float, alpha: float = ALPHA) -> float:
    """For a two-sided test of two proportions to find a relative lift of `effect` with probability `POWER`."""
    lifted = base * (1 + effect)
    mean = (base + lifted) / 2
    null, true = math.sqrt(2 * mean * (1 - mean)), math.sqrt(base * (1 - base) + lifted * (1 - lifted))
    return ((-_probit(alpha / 2) * null + _probit(POWER) * true) / (lifted - base)) ** 2


def plan(
    experiment: Experiment,
    daily_visitors: float,
    base: float,
    effect: float,
    seeds: range,
    track: Track,
) -> Plan:
    """Simulates pages on which one variant of each slot beats the others by `effect`, and nothing else matters."""
    _check(daily_visitors, base, effect)
    widest = max(map(len, experiment.slots.values()))
    lift = _probit(base * (1 + effect)) - _probit(base)
    # Visitors needed go with the inverse square of the lift, so a larger one is simulated and the time scaled back.
    enlarged = min(lift * math.sqrt(widest * visitors_per_layout(base, effect) / _SIMULATED), _LARGEST_LIFT)
    simulated = NormalDist().cdf(_probit(base) + enlarged) / base - 1 if enlarged > lift else effect
    scale = visitors_per_layout(base, effect) / visitors_per_layout(base, simulated)
    horizon = _HORIZON * max(100, math.ceil(widest * visitors_per_layout(base, simulated)))

    # Outcomes are simulated as known at once, and one window is added to every figure.
    instant = msgspec.structs.replace(experiment, window="1s", grace="0s", attribution="impression")
    worlds = [_world(instant, base, max(lift, enlarged), seed) for seed in seeds]
    layouts = worlds[0].layout_count()
    if layouts < 2:
        raise InputError("slots: only one layout can be served, so there is nothing to find; add a variant")
    curve = _share_right(worlds, seeds, horizon, track)
    needed = _first_lasting(curve)

    def days(visitors: float) -> float:
        return visitors / daily_visitors + experiment.window_ms / _DAY_MS

    ab_test = layouts * math.ceil(visitors_per_layout(base, effect))
    return Plan(
        layouts=layouts,
        days=None if needed is None else days(needed * scale),
        visitors=None if needed is None else round(needed * scale),
        horizon_days=days(horizon * scale),
        ab_test_days=days(ab_test),
        ab_test_visitors=ab_test,
        ab_test_corrected_days=days(layouts * visitors_per_layout(base, effect, ALPHA / (layouts - 1))),
        runs=len(seeds),
        simulated_effect=simulated,
        curve=[(days(visitors * scale), share) for visitors, share in curve],
    )


def _check(daily_visitors: float, base: float, effect: float) -> None:
    if not 1 <= daily_visitors <= 1e12:
        raise InputError("--daily-visitors: must be from 1 to a trillion")
    if not 0.0001 <= base <= 0.99:
        raise InputError("--base-rate: must be from 0.0001 to 0.99; write 3% as 0.03 or 3%")
    if not (effect >= 0.0001 and base * (1 + effect) < 0.999):
        raise InputError("--effect: must be at least 0.0001 and leave the rate below 1; write 5% as 0.05 or 5%")


def _world(experiment: Experiment, base: float, lift: float, seed: int) -> World:
    """The winners are the variants of a random allowed layout. On average a layout converts at about `base`."""
    features = Features(Catalog.of(experiment), False)
    flat = World(experiment, features, np.zeros(features.size))
    winner = flat.random_layouts(np.random.default_rng([seed, 0]), np.zeros_like(flat.contexts[:1]))
    on = features.active(winner)[0, 1:]
    weights = np.zeros(features.size)
    weights[on[on >= 0]] = lift
    weights[0] = _probit(base) - lift * sum(1 / len(names) for names in experiment.slots.values())
    return World(experiment, features, weights)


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
