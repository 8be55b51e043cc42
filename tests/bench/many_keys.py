"""What context keys that do not matter cost: python -m tests.bench.many_keys [--seeds N] [--first-seed N]

"Shop" is played with 20 keys, of which one or none matters, and with that one key alone or with none.
"""

import argparse
from functools import partial

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.model.adaptive import Adaptive
from stream.simulate.run import Average, Traffic, play
from tests.bench.family_players import ModelAlone
from tests.bench.regret import FIRST_SEED, ratio, table
from tests.bench.regret_worlds import world

KEYS = 20
TRAFFIC = Traffic(100_000, growth=0.15, draws=1_000)
CASES = {"One key matters": "half-shared effects", "No key matters": "shop"}


class WithIdleKeys(ModelAlone):
    """Fills the context up to `keys` keys. Those that it adds have 2, 3 or 4 values, which visitors get at random."""

    def __init__(self, world, rng, keys):
        own = world.experiment.context
        self._sizes = np.resize([2, 3, 4], max(keys - len(own), 0))
        idle = {f"key{k}": [f"value{v}" for v in range(size)] for k, size in enumerate(self._sizes)}
        experiment = msgspec.structs.replace(world.experiment, context=own | idle)
        super().__init__(experiment, rng, Adaptive(Features(Catalog.of(experiment), True)))

    def choose(self, contexts):
        idle = 1 + self._rng.integers(self._sizes, size=(len(contexts), len(self._sizes)), dtype=np.uint16)
        self._shown = super().choose(np.hstack([contexts, idle]))
        return self._shown[:, : contexts.shape[1]]

    def learn(self, visits):
        super().learn(visits._replace(shown=self._shown))


def regrets(name, keys, seeds):
    return np.array([play(partial(WithIdleKeys, keys=keys), world(name, s), TRAFFIC, s).regret() for s in seeds])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    given = parser.parse_args()
    seeds, rows = range(given.first_seed, given.first_seed + given.seeds), []
    for case, name in CASES.items():
        many, few = (regrets(name, keys, seeds) for keys in (KEYS, 0))
        rows.append([case, Average.of(many), Average.of(few), ratio(many, few)])
    table(["", f"{KEYS} keys", "Only what matters", "Ratio"], rows)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
