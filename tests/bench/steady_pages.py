"""What it costs in regret if returning visitors keep their first page, as they do with a token.

python -m tests.bench.steady_pages [RUNS [FIRST_SEED]]
"""

import sys

import numpy as np
from threadpoolctl import threadpool_limits

from stream import Learner, Policy
from stream.events.arrays import Conversions, Impressions
from stream.simulate.worlds import Effects, World
from tests.bench.decide_traffic import table
from tests.bench.pages import PAGES
from tests.support.tables import DAY_MS, START_MS

DAYS, PER_DAY, STEPS_A_DAY = 14, 3_000, 4
MEAN_GAP_DAYS = 2
RETURNING = (0.3, 0.7)


def first_visits(returning, rng):
    """For each visit, the number of its visitor's first."""
    first = np.arange(DAYS * PER_DAY)
    earlier = first - 1 - rng.exponential(MEAN_GAP_DAYS * PER_DAY, len(first)).astype(int)
    for visit in np.flatnonzero((rng.random(len(first)) < returning) & (earlier >= 0)).tolist():
        first[visit] = first[earlier[visit]]
    return first


def run(world, returning, tokens, seed):
    """The conversions expected to be lost, and the share of return visits that saw another page than the first."""
    rng = np.random.default_rng([seed, 1])
    first, learner = first_visits(returning, rng), Learner(world.experiment)
    keys, luck = rng.integers(2**64, size=len(first), dtype=np.uint64), rng.random(len(first))
    shown = np.zeros((len(first), len(learner.catalog.columns)), np.uint16)
    for visits in np.split(np.arange(len(first)), DAYS * STEPS_A_DAY):
        shown[visits] = Policy(learner.snapshot()).choose(keys[first[visits]])
        if tokens:
            shown[visits] = shown[first[visits]]
        time_ms, converted = START_MS + visits * DAY_MS // PER_DAY, luck[visits] < world.rates(shown[visits])
        orders = Conversions(keys[visits][converted], time_ms[converted])
        learner.add_decoded(Impressions(keys[visits], time_ms, shown[visits]), orders)
        learner.advance(int(time_ms[-1]))
    changed = (shown != shown[first]).any(axis=1)[first < np.arange(len(first))]
    return (world.best_reward - world.rates(shown)).sum(), changed.mean()


def main(runs=30, first_seed=5_000):
    seeds = range(int(first_seed), int(first_seed) + int(runs))
    worlds = [World.drawn(PAGES["48 layouts"], Effects(), seed) for seed in seeds]
    at_random = np.mean([world.best_reward - world.random_reward for world in worlds]) * DAYS * PER_DAY
    at_best = np.mean([world.best_reward for world in worlds]) * DAYS * PER_DAY
    rows = [["Return visits", "Saw another page", "Regret", "With tokens", "Difference", "Of all conversions"]]
    for returning in RETURNING:
        (plain, changed), (steady, _) = (
            np.transpose([run(world, returning, tokens, seed) for world, seed in zip(worlds, seeds, strict=True)])
            for tokens in (False, True)
        )
        extra = steady - plain
        rows.append(
            [f"{returning:.0%}", f"{changed.mean():.0%}", *(f"{x.mean() / at_random:.2f}" for x in (plain, steady))]
        )
        rows[-1].append(f"{extra.mean() / at_random:+.3f} ± {extra.std(ddof=1) / len(seeds) ** 0.5 / at_random:.3f}")
        rows[-1].append(f"{extra.mean() / at_best:.1%}")
    table(*rows)


if __name__ == "__main__":
    with threadpool_limits(1):
        main(*sys.argv[1:])
