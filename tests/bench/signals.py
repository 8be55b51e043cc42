"""Regret with signals, against the goal alone: python -m tests.bench.signals [--seeds N] [--cache FILE] [CASE ...]

`--cache` keeps the runs of the goal alone, which no change to the model of signals can alter.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from stream.experiment.goal import Goal
from stream.simulate.players import Product
from stream.simulate.run import Average, play
from stream.simulate.worlds import World
from tests.bench.goal_worlds import GOAL, GOAL_ALONE, LONG, SHORT, SIGNAL, SIGNAL_WORLDS, SOONER, signal_world
from tests.bench.regret import FIRST_SEED, ratio, table

GROWING = SHORT._replace(growth=0.1)  # a third as many snapshots as in batches of 1,000


def with_useless_signals(name, seed):
    """Seven more signals, as common as the real one and with effects as large, that say nothing about the goal."""
    world = signal_world(name, seed)
    others = {f"other{k}": signal_world("early", seed + 10**6 * k).signals[SIGNAL].weights for k in range(1, 8)}
    experiment = msgspec.structs.replace(world.experiment, goal=Goal(GOAL, signals=(SIGNAL, *others)))
    return World(experiment, world.features, world.weights, link=world.link, signals=world.signals, others=others)


CASES = {
    "short": (signal_world, GROWING),
    "batches": (signal_world, SHORT),
    "long": (signal_world, LONG._replace(growth=0.1)),
    "skipped": (partial(signal_world, skipped=0.3), GROWING),
    "useless": (with_useless_signals, GROWING),
    "close": (partial(signal_world, rates=(0.06, 0.5)), GROWING),
    "rare": (partial(signal_world, rates=(0.1, 0.03)), GROWING),
    "wide": (partial(signal_world, variants=(8, 8, 8, 8)), GROWING),
    "sooner": (partial(signal_world, window="24h"), SOONER._replace(growth=0.1)),
}


def regrets(entrant, case, name, seeds):
    world, traffic = CASES[case]
    return [play(entrant, world(name, seed), traffic, seed).regret() for seed in seeds]


def goal_alone(path, case, name, seeds):
    kept = json.loads(path.read_text()) if path and path.exists() else {}
    missing = [seed for seed in seeds if f"{case} {name} {seed}" not in kept]
    kept |= zip([f"{case} {name} {seed}" for seed in missing], regrets(GOAL_ALONE, case, name, missing), strict=True)
    if path:
        path.write_text(json.dumps(kept))
    return [kept[f"{case} {name} {seed}"] for seed in seeds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--worlds", nargs="+", default=list(SIGNAL_WORLDS), choices=SIGNAL_WORLDS)
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED, help="tune on seeds below the default only")
    parser.add_argument("--cache", type=Path, help="a JSON file")
    given = parser.parse_args()
    seeds = range(given.first_seed, given.first_seed + given.seeds)
    for case in given.cases:
        alone = np.array([goal_alone(given.cache, case, name, seeds) for name in given.worlds])
        ours = np.array([regrets(Product, case, name, seeds) for name in given.worlds])
        rows = [["Goal alone", *map(Average.of, alone)], ["With signals", *map(Average.of, ours)]]
        table([case, *given.worlds], [*rows, ["Ratio", *map(ratio, ours, alone)]])


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
