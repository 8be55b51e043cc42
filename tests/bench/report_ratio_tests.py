"""How often the tests for pairs, triples and context give p < 0.05, on traffic that the bandit allocated.

python -m tests.bench.report_ratio_tests [RUNS [FIRST_SEED]]
"""

import sys
import time

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from stream.analysis.fits import Fits
from stream.analysis.tallies import Tallies
from stream.experiment.goal import Goal
from stream.simulate.worlds import Effects, page
from tests.support.bandit_days import BanditDays, Scene

DAYS, TESTS = 14, ("pairs", "triples", "context")
SHOP = page(2, 3, 2, 2, 2, devices=3)
VALUES = replace(SHOP, goal=Goal(value=True))
STEADY, HEAVY_TAIL = Scene(snapshot_hours=12), Scene(variation=3.0, snapshot_hours=24)
EQUAL, ADDITIVE = Effects(variant=0, pair=0), Effects(pair=0, context=0.1)
NULLS = {
    "Rate, no differences": (SHOP, EQUAL, STEADY),
    "Rate, variants differ": (SHOP, ADDITIVE, STEADY),
    "The same, extreme repeat visitors": (SHOP, ADDITIVE, STEADY._replace(loyal_share=0.5, loyal_sd=1.0)),
    "Heavy-tailed values, no differences": (VALUES, EQUAL, HEAVY_TAIL),
    "Heavy-tailed values, variants differ": (VALUES, ADDITIVE, HEAVY_TAIL),
}
INTERACTING = SHOP, Effects(pair=0.06, variant_context=0.06), STEADY


def print_row(name, experiment, effects, scene, seeds):
    rejected = []
    for seed in seeds:
        traffic = BanditDays(experiment, effects, scene, seed).live(DAYS)
        catalog = traffic.learner.catalog
        tests = Fits.of(experiment, catalog, Tallies.of([traffic.trials()], len(catalog.columns))).ratio_tests()
        rejected.append([tests[name].p_value is not None and tests[name].p_value < 0.05 for name in TESTS])
    shares = " | ".join(f"{share:.1%}" for share in np.mean(rejected, axis=0))
    print(f"| {name} | {len(seeds)} | {shares} |", flush=True)


def main(runs=100, first_seed=30_000):
    print(f"48 layouts on three devices, a rate of 3%, 3,000 impressions a day for {DAYS} days.\n")
    print(f"| Truth | Runs | {' | '.join(map(str.title, TESTS))} |\n{'|---' * 5}|")
    for name, case in NULLS.items():
        print_row(name, *case, range(first_seed, first_seed + runs))
    print_row("Rate, real pairs and context", *INTERACTING, range(first_seed, first_seed + runs // 3))
    print(f"\n{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    with threadpool_limits(1):
        main(*map(int, sys.argv[1:]))
