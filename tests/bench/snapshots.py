"""What a snapshot costs as the open impressions grow, with the same traffic between one snapshot and the next."""

import sys
import time

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from stream import Learner
from stream.events.arrays import Conversions, Impressions, metric_hashes
from stream.experiment.readings import number_readings, text_reading
from stream.learn.learner import warm_up
from tests.bench.pages import METRIC_RATES, SPEED_PAGES, contexts
from tests.support.events import T0

SIZES = 25_000, 500_000, 10_000_000
GAP_MS, BETWEEN = 100, 200  # ten visitors a second, and a snapshot every 20 seconds
LEAST_SNAPSHOTS = 30


class Visitors:
    """Uniformly random layouts, whose events come within a minute."""

    def __init__(self, page):
        self.learner, self.page, self.count, self.rng = Learner(page), page, 0, np.random.default_rng(0)
        values, read = contexts(page, self.rng, 100_000), {"number": number_readings, "text": _text_readings}
        binned = [read[kind](values[key]) for key, kind in page.context.items() if isinstance(kind, str)]
        self.readings = np.column_stack(binned) if binned else None

    def come(self, count):
        rng, columns = self.rng, self.learner.catalog.columns
        keys, at = rng.integers(2**64, size=count, dtype=np.uint64), T0 + (self.count + np.arange(count)) * GAP_MS
        sizes = [2 if column.is_binned else len(column.values) + 1 for column in columns]
        codes = rng.integers(1, sizes, (count, len(sizes))).astype(np.uint16)
        readings = None if self.readings is None else self.readings[rng.integers(len(self.readings), size=count)]
        self.learner.add_decoded(Impressions(keys, at, codes, visitor=keys.astype(np.uint32), readings=readings))
        for metric in (self.page.goal.metric, *self.page.other_metrics):
            rows = np.flatnonzero(rng.random(count) < METRIC_RATES[metric])
            value = rng.lognormal(4, 0.7, len(rows)) if metric == "purchase" else None
            names, delays = metric_hashes([metric] * len(rows)), rng.integers(60_000, size=len(rows))
            self.learner.add_decoded(None, Conversions(keys[rows], at[rows] + delays, metric=names, value=value))
        self.count += count
        self.learner.advance(int(at[-1]))

    def snapshot_ms(self):
        started = time.process_time()
        self.learner.snapshot()
        return (time.process_time() - started) * 1000


def _text_readings(texts):
    return np.array(list(map(text_reading, texts)), np.uint32)


def main():
    """Each run is long enough for all the open trials to be read again at least once."""
    warm_up()
    sizes = [int(size) for size in sys.argv[1:]] or SIZES
    print("| Page | Open | Snapshots | Mean CPU ms | Longest |\n" + "|---" * 5 + "|")
    for name, page in SPEED_PAGES.items():
        visitors = Visitors(replace(page, window="30d"))
        for size in sizes:
            while visitors.count < size:
                visitors.come(min(size - visitors.count, 500_000))
            visitors.snapshot_ms()
            times = []
            for _ in range(max(LEAST_SNAPSHOTS, size // BETWEEN // 60)):
                visitors.come(BETWEEN)
                times.append(visitors.snapshot_ms())
            print(f"| {name} | {size:,} | {len(times)} | {np.mean(times):.1f} | {max(times):.0f} |", flush=True)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
