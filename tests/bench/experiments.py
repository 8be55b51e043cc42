"""A learner, the commands and the console's list with many experiments, on Apache Kafka. Every tenth is the shop.

python -m tests.bench.experiments [COUNT]...
"""

import sys
import threading
import time

import numpy as np
from msgspec.structs import replace

from stream.control.read import read_published
from tests.bench.backlog import broker_address, events, installed
from tests.bench.console import time_browser, time_loads
from tests.bench.pages import PAGES, SHOP
from tests.bench.usage import cost_of, cpu_seconds, peak_mb
from tests.support.processes import until
from tests.support.traffic import now, producer, send

TRIALS = 200  # of each experiment, before anything is timed
EVENTS_A_SECOND = 100  # over them all
SECONDS = 50  # one heartbeat
LIST = {"The list": "/", "The same as JSON": "/api/experiments"}


def visits(kinds, count, span_ms, rng):
    """Chunks of impressions and conversions. The shops get a tenth."""
    for own, size in zip(kinds, (count - count // 10, count // 10), strict=True):
        for chunk in events(own, size, now() - span_ms, now(), rng):
            yield [[record for _, record in records] for records in chunk]


def keep_sending(site, kinds, stop):
    sender, rng = producer(site), np.random.default_rng(1)
    while not stop.wait(1):
        for chunk in visits(kinds, EVENTS_A_SECOND, 0, rng):
            for topic, records in zip((site.settings.impressions, site.settings.conversions), chunk, strict=True):
                for record in records:
                    sender.produce(topic, record)
        sender.poll(0)


def share_of_a_core(pid):
    before, start = cpu_seconds(pid), time.perf_counter()
    time.sleep(SECONDS)
    return f"{(cpu_seconds(pid) - before) / (time.perf_counter() - start):.0%} of a core"


def wait_for_snapshots(site, count, trials):
    def has_all():
        time.sleep(3 + count / 100)
        counts = [snapshot.counts.trials for _, snapshot in read_published(site.settings).values()]
        return (len(counts), sum(counts)) == (count, trials)

    until(has_all, 1800)


def measure(address, count):
    kinds = [
        [replace(page, name=f"{page.name}{number}") for number in range(size)]
        for page, size in ((PAGES["48 layouts"], count - count // 10), (SHOP, count // 10))
    ]
    print(f"\n### {count:,} experiments\n")
    with installed(address, [*kinds[0], *kinds[1]], partitions=1) as site:
        for chunk in visits(kinds, TRIALS * count, 25 * 60_000, np.random.default_rng(0)):
            send(site, *chunk)
        first = site.learner()
        wait_for_snapshots(site, count, TRIALS * count)
        print(f"First start, with {TRIALS} impressions each: {cpu_seconds(first.process.pid):.1f} CPU s")
        first.process.terminate()
        first.process.wait()
        start, learner = time.perf_counter(), site.learner().ready()
        pid = learner.process.pid
        print(f"Restart: ready after {time.perf_counter() - start:.1f} s, and {cpu_seconds(pid):.1f} CPU s")
        last = max(each.name for each in kinds[0])
        until(lambda: time.sleep(10) or learner.metric("mvt_published_age_seconds", experiment=last), 900)
        print(f"Every posterior has been fitted again after {cpu_seconds(pid):.0f} CPU s")
        print(f"With no traffic: {share_of_a_core(pid)}", flush=True)

        stop = threading.Event()
        threading.Thread(target=keep_sending, args=(site, kinds, stop), daemon=True).start()
        try:
            print(f"With {EVENTS_A_SECOND} impressions a second: {share_of_a_core(pid)}")
            commit = learner.metric("mvt_last_commit_duration_seconds")
            print(f"The last commit took {commit:.2f} s. Peak memory: {peak_mb(pid):.0f} MB")
            before = cpu_seconds(pid)
            size = len(learner.get("/metrics").content)
            print(f"One scrape of its metrics: {size / 1e6:.1f} MB, {cpu_seconds(pid) - before:.1f} CPU s\n")
            print("| Command | Wall s | CPU s |\n|---|---|---|")
            for command in ("status", "status shop0", "pause shop0", "resume shop0", "reset small1 --yes"):
                wall, cpu = cost_of(site, *command.split())
                print(f"| `{command}` | {wall:.1f} | {cpu:.1f} |", flush=True)
            stop.set()
            learner.process.terminate()
            console = site.console()
            until(lambda: len(console.get(LIST["The same as JSON"]).content) > 300 * count, 300, console.log)
            print()
            time_loads(console, LIST)
            time_browser(console, LIST)
            print(f"\nThe console's peak memory: {peak_mb(console.process.pid):.0f} MB")
        finally:
            stop.set()


if __name__ == "__main__":
    with broker_address() as address:
        for count in list(map(int, sys.argv[1:])) or (100, 1_000):
            measure(address, count)
