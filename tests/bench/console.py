"""The console's page loads, on Apache Kafka, with 100 experiments of which one has 10 million trials.

Events keep coming for all of them, so the learner keeps publishing and the console keeps analysing. The CPU time of a
load is all that the console's process used meanwhile, so it includes following Kafka. It needs Linux, for /proc.
"""

import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import httpx
import msgspec
import numpy as np
from playwright.sync_api import sync_playwright

from tests.bench.backlog import broker_address, events, installed
from tests.bench.pages import page
from tests.bench.usage import cpu_seconds, peak_mb
from tests.support.processes import until
from tests.support.traffic import now, producer, send

DAY_MS = 86_400_000
LOADS, BROWSER_LOADS = 20, 5
EVENTS_A_SECOND = 100
SIZES = [2, 3, 2, 2, 2]
CONTROL = {f"slot{slot}": "variant0" for slot in range(len(SIZES))}
KEYS = {f"{kind}{number}": kind for kind in ("number", "text") for number in range(15)}
VALUES = {"number": range(1_000), "text": [f"text{number}" for number in range(20)]}

LARGE = page("large", SIZES, control=CONTROL)
KEYED = page("keyed", [3, 2], context=KEYS)
SMALL = [page(f"small{number}", SIZES, control=CONTROL) for number in range(98)]
PAGES = {
    "All 100 experiments": "/",
    "The same as JSON": "/api/experiments",
    "The large experiment": "/experiments/large",
    "The large one as JSON": "/api/experiments/large",
    "Contexts, with 30 keys": "/experiments/keyed/contexts",
    "`/healthz`, for comparison": "/healthz",
}


def fill(site, count):
    """In order of time, so that no event is late."""
    listed = {key: VALUES[kind] for key, kind in KEYS.items()}
    keyed = SimpleNamespace(**msgspec.structs.asdict(KEYED) | {"context": listed, "other_metrics": ()})
    end_ms, rng = now(), np.random.default_rng(0)
    for experiments, size, first_day, last_day in (
        (SMALL, 200_000, 14, 12),
        ([keyed], 20_000, 12, 10),
        ([LARGE], count, 10, 0),
    ):
        for chunk in events(experiments, size, end_ms - first_day * DAY_MS, end_ms - last_day * DAY_MS, rng):
            send(site, *([record for _, record in records] for records in chunk))


def keep_sending(site, stop):
    sender, rng = producer(site), np.random.default_rng(1)
    while not stop.wait(1):
        for shown, _ in events([LARGE, *SMALL], EVENTS_A_SECOND, now(), now(), rng):
            for _, record in shown:
                sender.produce(site.settings.impressions, record)
        sender.poll(0)


def time_loads(console, pages):
    pid, client = console.process.pid, httpx.Client(base_url=console.url, timeout=60, trust_env=False)
    print("| Page | Median ms | Slowest ms | CPU ms | kB |\n" + "|---" * 5 + "|")
    for title, path in pages.items():
        times_ms, before = [], cpu_seconds(pid)
        for _ in range(LOADS):
            start = time.perf_counter()
            response = client.get(path).raise_for_status()
            times_ms.append(1000 * (time.perf_counter() - start))
        cpu_ms = 1000 * (cpu_seconds(pid) - before) / LOADS
        figures = statistics.median(times_ms), max(times_ms), cpu_ms, response.num_bytes_downloaded / 1000
        print(f"| {title} | " + " | ".join(f"{figure:.0f}" for figure in figures) + " |", flush=True)


def time_browser(console, pages):
    print("\n| In Chromium | Median ms until loaded | Chromium's CPU ms |\n|---|---|---|")
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"]).new_page()
        tools = tab.context.new_cdp_session(tab)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})
        for title, path in pages.items():
            loads = []
            for _ in range(0 if path.startswith("/api") else BROWSER_LOADS):
                tab.goto(console.url + path)
                wall_ms = tab.evaluate("performance.getEntriesByType('navigation')[0].loadEventStart")
                metrics = {each["name"]: each["value"] for each in tools.send("Performance.getMetrics")["metrics"]}
                loads.append((wall_ms, 1000 * metrics["TaskDuration"]))
            if loads:
                print(f"| {title} | " + " | ".join(f"{each:.0f}" for each in np.median(loads, axis=0)) + " |")


def measure(console):
    pid, client = console.process.pid, httpx.Client(base_url=console.url, timeout=60, trust_env=False)
    until(lambda: console.get("/api/experiments/large").status_code == 200, 300, console.log)
    start = time.perf_counter()
    print("While the trials are first read:\n")
    time_loads(console, {title: PAGES[title] for title in ("The large experiment", "All 100 experiments")})
    report = until(lambda: time.sleep(1) or client.get("/api/experiments/large").json()["report"], 900)
    analyst = int(subprocess.check_output(["pgrep", "-P", str(pid)]))
    took = f"{time.perf_counter() - start:.0f} s, and {cpu_seconds(analyst):.0f} s of the analysis process's CPU"
    print(f"\nThe first report on {report['impressions']:,} trials was there after {took}.")
    until(
        lambda: time.sleep(1) or all(e["decision"] for e in client.get("/api/experiments").json()["experiments"]), 900
    )
    print(f"All had one after {time.perf_counter() - start:.0f} s, and {cpu_seconds(analyst):.0f} s of CPU.\n")
    print("While the reports are kept current:\n")
    time_loads(console, PAGES)
    time_browser(console, PAGES)
    print(f"\nThe machine's load average was {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores.")
    time.sleep(15)  # until no page counts as open
    before = cpu_seconds(pid) + cpu_seconds(analyst)
    time.sleep(20)
    print(f"\nWith no page open: {(cpu_seconds(pid) + cpu_seconds(analyst) - before) / 20:.0%} of a core.")
    print(f"Peak memory: {peak_mb(pid):.0f} MB for the pages, and {peak_mb(analyst):.0f} MB for the analysis.")


def main(count):
    with broker_address() as address, installed(address, [LARGE, KEYED, *SMALL], partitions=1) as site:
        fill(site, count)
        learner, stop = site.learner(), threading.Event()
        until(lambda: time.sleep(2) or learner.metric("mvt_impressions_total", experiment="large") == count, 1800)
        threading.Thread(target=keep_sending, args=(site, stop), daemon=True).start()
        try:
            measure(site.console())
        finally:
            stop.set()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000_000)
