"""How long tables take to read, and reports to make.

python -m tests.bench.report_speed
"""

import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from stream.analysis.analysis import analyse
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.records.trials import PERIOD_MS, Trials
from stream.report.page import render_page
from stream.simulate.worlds import Effects, World, page
from stream.tables.export import write_trials
from stream.tables.table import read_table, write_table
from tests.support.bandit_days import BanditDays, Scene
from tests.support.tables import START_MS

SHOP, GRID, WIDE = page(2, 3, 2, 2, 2, devices=2), page(8, 8, 8, devices=3), page(*[8] * 10)
WIDE_EFFECTS = Effects(variant=0.05, pair=0.012)
REPORTS = [
    ("48 layouts, context", SHOP, Effects(), 10_000_000, 90),
    ("3 slots of 8, context", GRID, Effects(), 10_000_000, 90),
    ("10 slots of 8", WIDE, WIDE_EFFECTS, 200_000, 14),
    ("10 slots of 8", WIDE, WIDE_EFFECTS, 1_500_000, 90),
]


def outcomes(experiment, effects, count, days):
    """One row each, in uniformly random layouts: a bandit's tallies have fewer distinct rows."""
    world, rng = World.drawn(experiment, effects, 0), np.random.default_rng(0)
    for _ in range(count // 100_000):
        codes = world.random_layouts(rng, world.contexts[world.arrivals(rng, 100_000)])
        period = START_MS + PERIOD_MS * rng.integers(24 * days, size=len(codes))
        arm = np.where(rng.random(len(codes)) < 0.05, Arm.HOLDOUT, Arm.BANDIT)
        converted = (rng.random(len(codes)) < world.rates(codes)).astype(np.int64)
        yield Trials(period, arm, codes, np.ones(len(codes), np.int64), converted)


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def tables():
    print("| Table of 1,000,000 rows | MB | Write, CPU s | Read, CPU s |\n|---|---|---|---|")
    for name, experiment in (("48 layouts, context", SHOP), ("10 slots of 8", WIDE)):
        catalog, parts = Catalog.of(experiment), list(outcomes(experiment, Effects(), 1_000_000, 30))
        rows = Trials.concatenated(parts)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "table.csv")
            with path.open("w") as file:
                _, writing = timed(write_table, file, catalog, rows)
            tallies, reading = timed(read_table, path, catalog)
            assert tallies.impressions.sum() == 1_000_000
            print(f"| {name} | {path.stat().st_size / 1e6:.0f} | {writing:.1f} | {reading:.1f} |", flush=True)


def exports():
    print("\n| Export of 10,000,000 trials | CSV, CPU s | Parquet, CPU s |\n|---|---|---|")
    rng, (part,) = np.random.default_rng(0), outcomes(SHOP, Effects(), 100_000, 1)
    visitor, delay_ms, snapshot, offset_ms = rng.integers([[2**32], [10**6], [10**5], [PERIOD_MS]], size=(4, len(part)))
    part = replace(part, time_ms=part.time_ms + offset_ms, visitor=visitor, delay_ms=delay_ms, snapshot=snapshot)
    for name, chances in (("48 layouts, context", None), ("With propensities that all differ", rng.random(len(part)))):
        pieces = [replace(part, propensity=chances)] * 100
        with open(os.devnull, "wb") as file:
            seconds = [timed(write_trials, file, Catalog.of(SHOP), pieces, kind)[1] for kind in ("csv", "parquet")]
        print(f"| {name} | {seconds[0]:.1f} | {seconds[1]:.1f} |", flush=True)


def report_row(name, experiment, tallies, days):
    report, analysing = timed(analyse, experiment, Catalog.of(experiment), tallies)
    _, drawing = timed(render_page, report)
    sizes = f"{report.impressions:,} | {24 * days:,} | {len(tallies):,}"
    print(f"| {name} | {sizes} | {analysing:.1f} | {drawing:.1f} |", flush=True)


def reports():
    render_page(analyse(WIDE, Catalog.of(WIDE), Trials.empty(10)))  # imports and compiles
    print("\n| Report | Outcomes | Hourly periods | Tally rows | Analysis, CPU s | Page, CPU s |\n" + "|---" * 6 + "|")
    for name, experiment, effects, count, days in REPORTS:
        report_row(name, experiment, Trials.merged(list(outcomes(experiment, effects, count, days))), days)
    traffic = BanditDays(WIDE, WIDE_EFFECTS, Scene(), 0, per_day=50_000).live(20)
    report_row("10 slots of 8, bandit's traffic", WIDE, traffic.tallies(), 20)
    print(f"\nPeak memory, with making the data: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")


if __name__ == "__main__":
    with threadpool_limits(1):
        tables()
        exports()
        reports()
