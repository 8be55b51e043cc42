"""Regret on pages drawn at random: python -m tests.bench.family [--pages N] [--cache FILE]

`--cache` keeps the runs of every policy but the product. The policy that is told the true priors shares the product's
updates and draws, so after a change to those, pass `--again "true priors"`.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from stream.model.adaptive import Adaptive
from stream.model.paper import Paper
from stream.simulate.players import PerSlot
from stream.simulate.run import Average, Traffic, play
from tests.bench.family_pages import drawn_page
from tests.bench.family_players import ModelAlone, told_the_priors
from tests.bench.regret import FIRST_SEED, ratio, table

ENDS = (30_000, 100_000, 1_000_000)
TRAFFIC = Traffic(ENDS[-1], growth=0.15, stops=ENDS)
POLICIES = {  # each gives the entrant for a page
    "adaptive": lambda page: lambda world, rng: ModelAlone(world.experiment, rng, Adaptive(world.features)),
    "true priors": told_the_priors,
    "per slot": lambda page: PerSlot,
    "paper": lambda page: lambda world, rng: ModelAlone(world.experiment, rng, Paper(world.features)),
}
BANDS = {
    "All": lambda page: True,
    "Base rate under 1%": lambda page: page.base < 0.01,
    "1% to 10%": lambda page: 0.01 <= page.base < 0.1,
    "10% and over": lambda page: page.base >= 0.1,
    "Up to 15 variants in all": lambda page: sum(page.variants) <= 15,
    "16 to 40": lambda page: 15 < sum(page.variants) <= 40,
    "Over 40": lambda page: sum(page.variants) > 40,
    "Dense, no pairs": lambda page: not page.sparse and not page.paired,
    "Dense, with pairs": lambda page: not page.sparse and page.paired,
    "Sparse, no pairs": lambda page: page.sparse and not page.paired,
    "Sparse, with pairs": lambda page: page.sparse and page.paired,
}


def regrets(policy, seed, traffic=TRAFFIC):
    """One run, read at each of the traffic's stops."""
    page = drawn_page(seed)
    losses = play(POLICIES[policy](page), page.world, traffic, seed)
    return [losses.regret(0, end) for end in traffic.stops]


def cached_regrets(path, policy, seeds, again):
    """A row for each of `ENDS`, and a column for each seed."""
    print(policy, file=sys.stderr, flush=True)
    kept = json.loads(path.read_text()) if path and path.exists() else {}
    runs = {} if again else kept.get(policy, {})
    runs |= {str(seed): regrets(policy, seed) for seed in seeds if str(seed) not in runs}
    if path:
        path.write_text(json.dumps(kept | {policy: runs}))
    return np.array([runs[str(seed)] for seed in seeds]).T


def print_tables(found, pages):
    ours, floor, per_slot, paper = (found[policy] for policy in POLICIES)
    rows = [
        [f"{end:,}", *(Average.of(found[policy][k]) for policy in POLICIES), ratio(ours[k], per_slot[k])]
        for k, end in enumerate(ENDS)
    ]
    table(["Visitors", *POLICIES, "adaptive ÷ per slot"], rows)
    rows = []
    for band, holds in BANDS.items():
        if inside := [k for k, page in enumerate(pages) if holds(page)]:
            pairs = (ours, per_slot), (floor, per_slot), (ours, paper), (floor, paper)
            rows.append([band, len(inside), *(ratio(a[:, inside], b[:, inside]) for a, b in pairs)])
    names = [f"{a} ÷ {b}" for b in ("per slot", "paper") for a in ("adaptive", "true priors")]
    table(["Pages", "Count", *names], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED, help="tune on seeds below the default only")
    parser.add_argument("--cache", type=Path, help="a JSON file")
    parser.add_argument("--again", nargs="*", default=[], choices=POLICIES, help="policies to run though cached")
    given = parser.parse_args()
    seeds, again = range(given.first_seed, given.first_seed + given.pages), {"adaptive", *given.again}
    found = {policy: cached_regrets(given.cache, policy, seeds, policy in again) for policy in POLICIES}
    print_tables(found, list(map(drawn_page, seeds)))


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
