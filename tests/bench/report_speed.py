"""How long tables take to read, and reports to make.

python -m tests.bench.report_speed [large]

`large` runs only the reports on 100 million trials, which take about 1 GB of the broker's disk.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from stream import Learner
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.experiment.goal import Goal
from stream.hashing import GOLDEN_RATIO
from stream.kafka.addressed import append
from stream.leader.trial_store import DIRECTORY_SIZE, SEALED_ROWS
from stream.records.pages import Page
from stream.records.snapshot import TrialRecord
from stream.records.trial_index import Address, TrialIndex, directory_record, key_of_record
from stream.records.trials import Trials
from stream.simulate.worlds import Effects, World, page
from stream.tables.export import write_sums, write_trials
from stream.tables.table import read_table
from tests.bench.backlog import broker_address, installed
from tests.support.processes import COMMAND
from tests.support.tables import DAY_MS, START_MS

DAYS, VISITS = 90, 3
SHOP, GRID, WIDE = page(2, 3, 2, 2, 2, devices=2), page(8, 8, 8, devices=3), page(*[8] * 10)
WITH_VALUE, WIDE_EFFECTS = replace(SHOP, goal=Goal(value=True)), Effects(variant=0.05, pair=0.012)
REPORTS = [
    ("48 layouts, context", SHOP, Effects(), 10_000_000),
    ("48 layouts, context, a value", WITH_VALUE, Effects(), 10_000_000),
    ("3 slots of 8, context", GRID, Effects(), 10_000_000),
    ("10 slots of 8", WIDE, WIDE_EFFECTS, 1_500_000),
]
LARGE_REPORTS = [(*case[:3], 100_000_000) for case in REPORTS[:2]]


def trials(experiment, effects, count):
    """Pages in order of time, of uniformly random layouts: a bandit's traffic has fewer distinct rows."""
    world, rng = World.drawn(experiment, effects, 0), np.random.default_rng(0)
    for first in range(0, count, SEALED_ROWS):
        size = min(SEALED_ROWS, count - first)
        codes = world.contexts[world.arrivals(rng, size)]
        for column, names in enumerate(experiment.slots.values()):
            codes[:, column] = rng.integers(1, len(names) + 1, size)
        time_ms = START_MS + ((first + np.arange(size)) * (DAYS * DAY_MS / count)).astype(np.int64)
        arm = np.where(rng.random(size) < 0.05, Arm.HOLDOUT, Arm.BANDIT)
        converted = (rng.random(size) < world.rates(codes)).astype(np.int64)
        visitor = (rng.integers(count // VISITS, size=size, dtype=np.uint64) * GOLDEN_RATIO >> 32).astype(np.uint32) | 1
        delay_ms = converted * rng.integers(60_000, size=size)
        value = converted * rng.lognormal(3, 1, size).round(2) if experiment.goal.value else None
        yield Trials(time_ms, arm, codes, np.ones(size, np.int64), converted, visitor, delay_ms, value=value)


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def tables():
    print("| Table of 1,000,000 rows | MB | Write, CPU s | Read, CPU s |\n|---|---|---|---|")
    for name, experiment in (("48 layouts, context", SHOP), ("10 slots of 8", WIDE)):
        catalog, parts = Catalog.of(experiment), list(trials(experiment, Effects(), 1_000_000))
        rows = Trials.concatenated(parts)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "table.csv")
            with path.open("wb") as file:
                _, writing = timed(write_sums, file, catalog, [rows])
            tallies, reading = timed(read_table, path, catalog)
            assert tallies.impressions.sum() == 1_000_000
            print(f"| {name} | {path.stat().st_size / 1e6:.0f} | {writing:.1f} | {reading:.1f} |", flush=True)


def exports():
    print("\n| Export of 10,000,000 trials | CSV, CPU s | Parquet, CPU s |\n|---|---|---|")
    rng, part = np.random.default_rng(0), Trials.concatenated(list(trials(SHOP, Effects(), 100_000)))
    part = replace(part, time_ms=START_MS + rng.integers(DAY_MS, size=len(part)))
    part = replace(part, snapshot=rng.integers(10**5, size=len(part)))
    for name, chances in (("48 layouts, context", None), ("With propensities that all differ", rng.random(len(part)))):
        pieces = [replace(part, propensity=chances)] * 100
        with open(os.devnull, "wb") as file:
            seconds = [timed(write_trials, file, Catalog.of(SHOP), pieces, kind)[1] for kind in ("csv", "parquet")]
        print(f"| {name} | {seconds[0]:.1f} | {seconds[1]:.1f} |", flush=True)


def store(settings, experiment, pages):
    """Writes the pages to Kafka as a learner does, and publishes a snapshot that names them."""
    sizes = Catalog.of(experiment).sizes

    def written(records, depth):
        """Takes each record's number of trials and its bytes, and returns their addresses."""
        new = []

        def keyed():
            for rows, data in records:
                new.append(Address.new(rows, depth))
                yield key_of_record(experiment.name, new[-1].id), data

        offsets = append(settings, settings.trials, keyed())
        return [replace(address, offset=offset) for address, offset in zip(new, offsets, strict=True)]

    leaves = written(((len(page), Page(page, sizes).to_bytes()) for page in pages), 0)
    groups = [leaves[start : start + DIRECTORY_SIZE] for start in range(0, len(leaves), DIRECTORY_SIZE)]
    addresses = written(((sum(each.rows for each in group), directory_record(group)) for group in groups), 1)
    snapshot = replace(Learner(experiment).snapshot(), trials=TrialRecord(TrialIndex(tuple(addresses))))
    append(settings, settings.snapshots, [(experiment.name, snapshot.to_bytes())])


def measured_report(site, name):
    """The report, with the command's wall seconds and its use of resources."""
    start, command = time.perf_counter(), [*COMMAND, "report", name, "--json"]
    with subprocess.Popen(command, env=os.environ | site.variables, stdout=subprocess.PIPE) as child:
        text, (_, _, usage) = child.stdout.read(), os.wait4(child.pid, 0)
    return json.loads(text), time.perf_counter() - start, usage


def reports(cases):
    print("\n| `mvt-stream report` | Trials | Wall s | CPU s | Peak MB |\n" + "|---" * 5 + "|")
    with broker_address() as address:
        for name, experiment, effects, count in cases:
            with installed(address, [experiment], partitions=1) as site:
                store(site.settings, experiment, trials(experiment, effects, count))
                # The first run may have to compile.
                runs = [measured_report(site, experiment.name) for _ in range(1 if count > 10**7 else 2)]
            report, seconds, usage = runs[-1]
            assert report["impressions"] > 0.999 * count  # a few are over their visitor's cap
            used = f"{seconds:.1f} | {usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1024:,.0f}"
            print(f"| {name} | {count:,} | {used} |", flush=True)


if __name__ == "__main__":
    with threadpool_limits(1):
        if sys.argv[1:] == ["large"]:
            reports(LARGE_REPORTS)
        else:
            reports(REPORTS)  # first, since a child's peak memory counts its parent's
            tables()
            exports()
