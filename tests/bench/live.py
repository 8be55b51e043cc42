"""What a user waits for on a live system: an outcome reaching a worker, commands, and a change of leader."""

import os
import signal
import subprocess
import time

import numpy as np
from msgspec.structs import replace

from stream import Client
from tests.bench.backlog import broker_address, installed
from tests.bench.pages import PAGES
from tests.support.processes import COMMAND
from tests.support.traffic import leading, now


def settle_to_serve(site, page, count=30):
    """Seconds from the end of an impression's grace until a client decides from a snapshot that has it."""
    rng, waits = np.random.default_rng(0), []
    with Client(site.settings) as client:
        layout = client.wait_ready(page.name).decide(page.name).layout
        for number in range(count):
            shown_ms = now() - int(rng.integers(1000))
            client.impression(id=number, experiment=page.name, layout=layout, time=shown_ms)
            while client.policy(page.name).snapshot.counts.unconverted <= number:
                time.sleep(0.005)
            waits.append((now() - shown_ms - page.window_ms - page.grace_ms) / 1000)
    return np.median(waits), max(waits)


def command_seconds(site, *arguments):
    waits = []
    for _ in range(7):
        started = time.perf_counter()
        subprocess.run([*COMMAND, *arguments], env=os.environ | site.variables, capture_output=True, check=True)
        waits.append(time.perf_counter() - started)
    return np.median(waits)


def main():
    page = replace(PAGES["48 layouts"], window="1s", grace="1s")
    with broker_address() as address, installed(address, [page]) as site:
        learner = leading(site.learner())
        median, worst = settle_to_serve(site, page)
        print(f"From an outcome settling to its being served: median {median:.2f} s, worst {worst:.2f} s")
        for arguments in (["--help"], ["status", page.name]):
            print(f"{arguments[0]}: {command_seconds(site, *arguments):.2f} s")
        for how in (signal.SIGKILL, signal.SIGTERM):
            standby = site.learner().ready()
            time.sleep(3)  # for it to join the group
            started = time.perf_counter()
            learner.process.send_signal(how)
            learner = leading(standby)
            print(f"From {how.name} to the standby leading: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
