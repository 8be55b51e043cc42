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
CASES = ((0.3, 0.0), (0.7, 0.0), (0.3, 0.3))  # the share of return visits, and what those add to the score


def first_visits(returning, rng):
    """For each visit, the number of its visitor's first."""
    first = np.arange(DAYS * PER_DAY)
    earlier = first - 1 - rng.exponential(MEAN_GAP_DAYS * PER_DAY, len(first)).astype(int)
    for visit in np.flatnonzero((rng.random(len(first)) < returning) & (earlier >= 0)).tolist():
        first[visit] = first[earlier[visit]]
    return first


def run(world, returning, keenness, tokens, seed):
    """The share of conversions expected to be lost, and that of return visits with another page than the first."""
    rng = np.random.default_rng([seed, 1])
    first, learner = first_visits(returning, rng), Learner(world.experiment)
    keys, luck = rng.integers(2**64, size=len(first), dtype=np.uint64), rng.random(len(first))
    is_return = first < np.arange(len(first))
    shown = np.zeros((len(first), len(learner.catalog.columns)), np.uint16)
    for visits in np.split(np.arange(len(first)), DAYS * STEPS_A_DAY):
        shown[visits] = Policy(learner.snapshot()).choose(keys[first[visits]])
        if tokens:
            shown[visits] = shown[first[visits]]
        converted = luck[visits] < world.rates(shown[visits], keenness * is_return[visits])
        time_ms = START_MS + visits * DAY_MS // PER_DAY
        orders = Conversions(keys[visits][converted], time_ms[converted])
        learner.add_decoded(Impressions(keys[visits], time_ms, shown[visits]), orders)
        learner.advance(int(time_ms[-1]))
    best = np.tile(learner.catalog.encode(world.best), (len(first), 1))
    got, most = (world.rates(codes, keenness * is_return).sum() for codes in (shown, best))
    return 1 - got / most, (shown != shown[first]).any(axis=1)[is_return].mean()


def main(runs=30, first_seed=5_000):
    seeds = range(int(first_seed), int(first_seed) + int(runs))
    worlds = [World.drawn(PAGES["48 layouts"], Effects(), seed) for seed in seeds]
    rows = [["Return visits", "Keenness", "Saw another page", "Conversions lost", "With tokens", "Difference"]]
    for case in CASES:
        (plain, changed), (steady, _) = (
            np.transpose([run(world, *case, tokens, seed) for world, seed in zip(worlds, seeds, strict=True)])
            for tokens in (False, True)
        )
        extra, error = (steady - plain).mean(), (steady - plain).std(ddof=1) / len(seeds) ** 0.5
        figures = (f"{each.mean():.1%}" for each in (changed, plain, steady))
        rows.append([f"{case[0]:.0%}", case[1], *figures, f"{extra:+.1%} ± {error:.1%}"])
    table(*rows)


if __name__ == "__main__":
    with threadpool_limits(1):
        main(*sys.argv[1:])
