"""The record of trials on Apache Kafka: its size, and the commands that read it, each timed once from a shell.

python -m tests.bench.trials [PAGE TRIALS]... PAGE is `small` or `shop`, or `wide` for a table of 64 slots.
"""

import sys
import threading
import time

from msgspec.structs import replace

from stream.control.admin import Admin
from stream.experiment.spans import format_time
from stream.kafka.log import latest
from tests.bench.backlog import broker_address, fill, installed
from tests.bench.pages import PAGES, SHOP, page
from tests.bench.usage import cost_of, cpu_seconds, peak_mb
from tests.support.events import impression
from tests.support.processes import until
from tests.support.tables import write_random_table
from tests.support.traffic import now, producer, snapshot_of

DAY_MS = 86_400_000
EXPERIMENTS = {"small": PAGES["48 layouts"], "shop": SHOP, "wide": page("wide", [2] * 64)}
CASES = [("small", 1_000_000), ("small", 10_000_000), ("shop", 100_000), ("shop", 1_000_000), ("wide", 300_000)]
_TITLES = ["Command", "Wall s", "Its CPU s", "The learner's CPU s", "Another experiment's longest wait, s", "Peak MB"]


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


def commands_on_trials(site, learner, name, count):
    """Waits for the learner to store them. The export is imported into a second experiment."""
    until(lambda: time.sleep(1) or learner.metric("mvt_impressions_total", experiment=name) == count, 1800)
    until(lambda: time.sleep(1) or not learner.metric("mvt_relearning"), 1800)
    counts = snapshot_of(site, name).counts
    stored = sum(map(len, latest(site.settings, site.settings.trials).values()))
    print(f"{stored / (counts.converted + counts.unconverted):.1f} bytes for each trial.\n")
    Admin(site.settings).apply([replace(EXPERIMENTS[name], name="copy")])
    span = ["--from", format_time(now() - 2 * DAY_MS), "--to", format_time(now() - DAY_MS)]
    return {
        "`ignore`": ["ignore", name, *span],
        "`report`": ["report", name],
        "`export`": ["export", name, "--out", site.folder / "sums.csv"],
        "`export --trials`, CSV": ["export", name, "--trials", "--out", site.folder / "trials.csv"],
        "`export --trials`, Parquet": ["export", name, "--trials", "--out", site.folder / "trials.parquet"],
        "`import` of `export`'s table": ["import", "copy", site.folder / "sums.csv"],
    }


def measure(address, name, count):
    print(f"\n### {name}, {count:,} trials\n")
    with installed(address, [EXPERIMENTS[name], page("bystander", [2])]) as site:
        if name == "wide":
            table = write_random_table(site.folder / "past.csv", EXPERIMENTS[name], count)
            learner, commands = site.learner().ready(), {"`import`": ["import", name, table]}
        else:
            fill(site, [EXPERIMENTS[name]], count, 10 * DAY_MS)
            commands = commands_on_trials(site, learner := site.learner(), name, count)
        bystander, pid = Bystander(site, learner), learner.process.pid
        bystander.start()
        print("| " + " | ".join(_TITLES) + " |\n" + "|---" * len(_TITLES) + "|")
        for label, command in commands.items():
            bystander.longest, before = 0.0, cpu_seconds(pid)
            wall, cpu = cost_of(site, *command)
            start = time.perf_counter()  # a command waits only two minutes for the learner
            until(lambda: not learner.metric("mvt_relearning"), 1800)
            seconds = wall + time.perf_counter() - start, cpu, cpu_seconds(pid) - before, bystander.longest
            print(
                f"| {label} | " + " | ".join(f"{each:.1f}" for each in seconds), f"| {peak_mb(pid):.0f} |", flush=True
            )
        bystander.stopped = True
        bystander.join()


if __name__ == "__main__":
    with broker_address() as address:
        for name, count in list(zip(sys.argv[1::2], map(int, sys.argv[2::2]), strict=True)) or CASES:
            measure(address, name, count)
