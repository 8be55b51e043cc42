"""The record of trials on Apache Kafka: its size, and the commands that read it, each timed from a shell."""

import re
import sys
import threading
import time
from pathlib import Path

from stream.experiment.spans import format_time
from stream.kafka.log import latest
from tests.bench.backlog import broker_address, fill, installed
from tests.bench.pages import PAGES, page
from tests.support.events import impression
from tests.support.processes import until
from tests.support.tables import write_random_table
from tests.support.traffic import now, producer, snapshot_of

DAY_MS = 86_400_000


class Bystander(threading.Thread):
    """Sends another experiment one impression at a time, and notes the longest wait for it to be committed."""

    def __init__(self, site, learner):
        super().__init__(daemon=True)
        self.site, self.learner, self.longest, self.stopped = site, learner, 0.0, False

    def run(self):
        sender, sent = producer(self.site), 0
        while not self.stopped:
            sent, start = sent + 1, time.perf_counter()
            record = impression(sent, now(), experiment="bystander", layout={"slot0": "variant0"})
            sender.produce(self.site.settings.impressions, record)
            until(lambda sent=sent: self.learner.metric("mvt_impressions_total", experiment="bystander") == sent, 600)
            self.longest = max(self.longest, time.perf_counter() - start)


def peak_mb(learner):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{learner.process.pid}/status").read_text())[1]) / 1024


def main(count):
    small, wide = PAGES["48 layouts"], page("wide", [2] * 64)
    with broker_address() as address, installed(address, [small, wide, page("bystander", [2])]) as site:
        fill(site, [small], count, 10 * DAY_MS)
        learner = site.learner()
        until(lambda: learner.metric("mvt_impressions_total", experiment="small") == count, 1200)
        counts = snapshot_of(site, "small").counts
        stored = sum(map(len, latest(site.settings, site.settings.trials).values()))
        print(f"{stored / (counts.converted + counts.unconverted):.1f} bytes for each of {count:,} trials\n")
        span = ["--from", format_time(now() - 2 * DAY_MS), "--to", format_time(now() - DAY_MS)]
        table = write_random_table(site.folder / "past.csv", wide, 300_000)
        bystander = Bystander(site, learner)
        bystander.start()
        print("| Command | Wall s | Another experiment's longest wait, s | Learner's peak MB |\n" + "|---" * 4 + "|")
        for label, command in {
            "`ignore`": ["ignore", "small", *span],
            "`ignore --undo`": ["ignore", "small", *span, "--undo"],
            "`report`": ["report", "small"],
            "`export`": ["export", "small", "--out", site.folder / "sums.csv"],
            "`export --trials`, CSV": ["export", "small", "--trials", "--out", site.folder / "trials.csv"],
            "`export --trials`, Parquet": ["export", "small", "--trials", "--out", site.folder / "trials.parquet"],
            "`report` of the other experiment": ["report", "bystander"],
            "`import`, 300,000 rows of 64 slots": ["import", "wide", table],
        }.items():
            bystander.longest, start = 0.0, time.perf_counter()
            assert "relearning" not in site.run(*command).stdout
            seconds = time.perf_counter() - start
            print(f"| {label} | {seconds:.1f} | {bystander.longest:.1f} | {peak_mb(learner):.0f} |", flush=True)
        bystander.stopped = True
        bystander.join()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000_000)
