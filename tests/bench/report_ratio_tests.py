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
STEADY = Scene(snapshot_hours=12)
VISITORS = {
    "Rate": (SHOP, STEADY),
    "Rate, extreme repeat visitors": (SHOP, STEADY._replace(loyal_share=0.5, loyal_sd=1.0)),
    "Heavy-tailed values": (replace(SHOP, goal=Goal(value=True)), STEADY._replace(variation=3.0)),
}
TRUTHS = {"None": Effects(variant=0, pair=0), "Variants' own": Effects(pair=0, context=0.1)}
INTERACTING = Effects(pair=0.06, variant_context=0.06)


def print_row(visitors, truth, effects, seeds):
    (experiment, scene), rejected = VISITORS[visitors], []
    for seed in seeds:
        traffic = BanditDays(experiment, effects, scene, seed).live(DAYS)
        catalog = traffic.learner.catalog
        tests = Fits.of(experiment, catalog, Tallies.of([traffic.trials()], len(catalog.columns))).ratio_tests()
        rejected.append([tests[name].p_value is not None and tests[name].p_value < 0.05 for name in TESTS])
    shares = " | ".join(f"{share:.1%}" for share in np.mean(rejected, axis=0))
    print(f"| {visitors} | {truth} | {len(seeds)} | {shares} |", flush=True)


def main(runs=300, first_seed=0):
    print(
        f"48 layouts on three devices, a rate of 3%, 3,000 impressions a day for {DAYS} days, two posteriors a day.\n"
    )
    print(f"| Goal | Real effects | Runs | {' | '.join(map(str.title, TESTS))} |\n{'|---' * 6}|")
    for visitors in VISITORS:
        for truth, effects in TRUTHS.items():
            print_row(visitors, truth, effects, range(first_seed, first_seed + runs))
    print_row("Rate", "Pairs and context too", INTERACTING, range(first_seed, first_seed + runs // 3))
    print(f"\n{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    with threadpool_limits(1):
        main(*map(int, sys.argv[1:]))
