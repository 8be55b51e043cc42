"""Revenue regret beside other bandits: python -m tests.bench.value [--hillstrom CSV] [--cache FILE]

The peers need the `peers` extra and GrowthBook's gbstats; docs/regret.md says where to get it. Their settings are
searched on seeds below 10,000, and figures come from seeds above. `--cache` keeps the peers' runs and never the
product's, so with a full cache only the product runs and no peer need be installed.
"""

import argparse
import json
import math
import sys
from functools import cache
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from stream.simulate.players import Product
from stream.simulate.run import Average, play
from tests.bench.goal_worlds import GOAL_ALONE, LOG_NORMAL, SHORT, VALUE_WORLDS, hillstrom, value_world
from tests.bench.regret import FIRST_SEED, ratio, table
from tests.bench.value_peers import PEERS

SEARCH_SEEDS = (4, 12, 30)  # after each round the best third of the settings go on
REAL = {"discount, real amounts": "discount", "both, real amounts": "both"}


class Bench:
    def __init__(self, cache_path, amounts_path):
        self.path = cache_path
        self.kept = json.loads(cache_path.read_text()) if cache_path and cache_path.exists() else {}
        self.names = [*VALUE_WORLDS, *(REAL if amounts_path else ())]
        real = hillstrom(amounts_path) if amounts_path else None
        self.world = cache(
            lambda name, seed: value_world(REAL.get(name, name), seed, real if name in REAL else LOG_NORMAL)
        )

    def regret(self, entrant, name, seed):
        return play(entrant, self.world(name, seed), SHORT, seed).regret()

    def cached_regrets(self, label, entrant, names, seeds):
        """A row for each world, and a column for each seed."""
        runs = self.kept.setdefault(label, {})
        missing = [(name, seed) for name in names for seed in seeds if f"{name} {seed}" not in runs]
        runs |= {f"{name} {seed}": self.regret(entrant, name, seed) for name, seed in missing}
        if missing and self.path:
            draft = self.path.with_suffix(".draft")
            draft.write_text(json.dumps(self.kept))
            draft.replace(self.path)
        return np.array([[runs[f"{name} {seed}"] for seed in seeds] for name in names])

    def best_setting(self, peer):
        """By successive halving, on the geometric mean over the worlds with log-normal amounts."""
        left = list(PEERS[peer])
        for count in SEARCH_SEEDS:
            if len(left) > 1:
                scores = {}
                for text in left:
                    found = self.cached_regrets(f"{peer}: {text}", PEERS[peer][text], VALUE_WORLDS, range(count))
                    scores[text] = math.exp(np.log(found.mean(axis=1)).mean())
                left = sorted(left, key=scores.get)[: math.ceil(len(left) / 3)]
                print(f"{peer}, {count} seeds:", *(f"{t}: {scores[t]:.3f}" for t in left), sep="\n  ", file=sys.stderr)
        return left[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--hillstrom", type=Path, help="a CSV of Kevin Hillstrom's e-mail test, for real amounts")
    parser.add_argument("--cache", type=Path, help="a JSON file for the peers' runs")
    parser.add_argument("--peers-only", action="store_true", help="leave the product's value goal out")
    given = parser.parse_args()
    bench, seeds = Bench(given.cache, given.hillstrom), range(FIRST_SEED, FIRST_SEED + given.seeds)

    settings = {peer: bench.best_setting(peer) for peer in PEERS}
    table(["Peer", "Settings tried", "Best"], [[peer, len(PEERS[peer]), text] for peer, text in settings.items()])
    found = {
        peer: bench.cached_regrets(f"{peer}: {text}", PEERS[peer][text], bench.names, seeds)
        for peer, text in settings.items()
    }
    found["Rate goal"] = bench.cached_regrets("Rate goal", GOAL_ALONE, bench.names, seeds)
    table(["Regret", *bench.names], [[policy, *map(Average.of, rows)] for policy, rows in found.items()])
    if given.peers_only:
        return

    ours = np.array([[bench.regret(Product, name, seed) for seed in seeds] for name in bench.names])
    table(["Regret", *bench.names], [["Value goal", *map(Average.of, ours)]])
    three = slice(len(VALUE_WORLDS))
    rows = [[policy, ratio(ours[three], theirs[three]), *map(ratio, ours, theirs)] for policy, theirs in found.items()]
    table(["Value goal ÷", "geometric mean of the first three", *bench.names], rows)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
