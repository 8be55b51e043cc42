"""The paper's simulation study, as we read it, with the adaptive preset beside its models."""

import math
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from stream.arrays import Floats
from stream.decide.policy import Policy
from stream.experiment.file import ModelSettings
from stream.learn.learner import Learner
from stream.records.posterior import Posterior
from stream.simulate.players import Entrant, PerLayout, PerSlot, Product, Uniform
from stream.simulate.run import Average, Losses, Track, Traffic, play
from stream.simulate.worlds import Effects, World, page

ENTRANTS: dict[str, Entrant] = {
    "adaptive": Product,
    "MVT1": partial(Product, model=ModelSettings("paper", interactions=False), context=False),
    "MVT2": partial(Product, model=ModelSettings("paper"), context=False),
    "MVT2c": partial(Product, model=ModelSettings("paper")),
    "per layout": PerLayout,
    "per slot": PerSlot,
    "random": Uniform,
}
RESTARTS = (1, 2, 4, 8, 16, 32)
ROUNDS = (1, 2, 3, 8)
_CLIMBED_WORLDS, _CLIMBS = 100, 100


class Scenario(NamedTuple):
    """Three slots. Strengths are relative to a variant's own weight, and a score's variance is always 1."""

    interactions: float = 1
    variants: int = 8
    context: float = 0

    def world(self, seed: int) -> World:
        unit = (4 + 3 * self.interactions**2 + 4 * self.context**2) ** -0.5
        effects = Effects(0.5, unit, unit * self.interactions, unit * self.context, unit * self.context, unit)
        return World.drawn(page(*[self.variants] * 3, devices=4 if self.context else 0), effects, seed)


SWEEPS: dict[str, dict[float, Scenario]] = {
    "interactions": {strength: Scenario(interactions=strength) for strength in (0, 0.5, 1, 2)},
    "variants": {count: Scenario(variants=count) for count in (2, 4, 8, 12)},
    "context": {strength: Scenario(context=strength) for strength in (0, 0.1, 0.5, 1)},
}


class Curves(msgspec.Struct):
    """One line for each name, over the values `x`."""

    x: list[float]
    lines: dict[str, list[Average]]


class ModelComparison(msgspec.Struct):
    visitors: int
    seeds: int
    regret: dict[str, Average]  # over the whole run, in the plain setting
    over_time: Curves  # regret within each batch
    sweeps: dict[str, Curves]
    climbing: Curves  # the chance of finding the best layout, by restarts, for each number of rounds


def compare(visitors: int, seeds: range, track: Track) -> ModelComparison:
    settings = dict.fromkeys(setting for sweep in SWEEPS.values() for setting in sweep.values())
    traffic = Traffic(visitors, batch=min(1_000, math.ceil(visitors / 10)))
    runs: dict[Scenario, dict[str, list[Losses]]] = {setting: {name: [] for name in ENTRANTS} for setting in settings}
    for setting, seed in track([(setting, seed) for setting in settings for seed in seeds]):
        world = setting.world(seed)
        for name, entrant in ENTRANTS.items():
            same = name == "MVT2c" and not setting.context  # with no context it is MVT2
            runs[setting][name].append(runs[setting]["MVT2"][-1] if same else play(entrant, world, traffic, seed))

    def regret(setting: Scenario, name: str) -> Average:
        return Average.of([losses.regret() for losses in runs[setting][name]])

    sweeps = {
        axis: Curves(list(sweep), {name: [regret(setting, name) for setting in sweep.values()] for name in ENTRANTS})
        for axis, sweep in SWEEPS.items()
    }
    plain = {name: regret(Scenario(), name) for name in ENTRANTS}
    return ModelComparison(visitors, len(seeds), plain, over_time(runs[Scenario()]), sweeps, _climbing(seeds.start))


def over_time(runs: dict[str, list[Losses]]) -> Curves:
    """Each batch's regret, from runs with the same traffic."""
    lines = {}
    for name, repeats in runs.items():
        shares = np.array([np.diff(losses.lost) / np.diff(losses.random) for losses in repeats])
        lines[name] = [Average.of(batch) for batch in shares.T]
    return Curves(repeats[0].visitors[1:].tolist(), lines)


def _climbing(first_seed: int) -> Curves:
    """The policy is given the true weights with no doubt about them, so that only its search can fail."""
    found: Floats = np.zeros((len(ROUNDS), len(RESTARTS), _CLIMBED_WORLDS))
    blank = Learner(Scenario().world(first_seed).experiment).snapshot()
    visitors = np.arange(_CLIMBS, dtype=np.uint64)
    for index in range(_CLIMBED_WORLDS):
        world = Scenario().world(first_seed + index)
        certain = Posterior(world.weights.astype(np.float32), np.zeros(len(world.weights), np.float32))
        snapshot = msgspec.structs.replace(blank, posterior=certain)
        for row, column in np.ndindex(len(ROUNDS), len(RESTARTS)):
            chosen = Policy(snapshot, restarts=RESTARTS[column], rounds=ROUNDS[row]).choose(visitors)
            found[row, column, index] = np.mean(world.rates(chosen) >= world.best_rate - 1e-9)
    names = [f"{rounds} round{'s' * (rounds > 1)}" for rounds in ROUNDS]
    return Curves(list(RESTARTS), {name: list(map(Average.of, row)) for name, row in zip(names, found, strict=True)})
