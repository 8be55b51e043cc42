"""How soon `pause` and `ship` are served, after a learner was killed with a transaction open.

python -m tests.bench.controls [ROUNDS]. It starts a broker of its own, unless MVT_TEST_KAFKA names one.
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from stream import Admin, Client
from tests.bench.decide_traffic import table
from tests.support.broker import Broker
from tests.support.events import LAYOUT, experiment
from tests.support.processes import Site
from tests.support.serving import http
from tests.support.traffic import kill_a_learner_in_a_transaction

URGENT = {"title": "urgent", "image": "people"}
EXPERIMENTS = 20


def when_served(ask, layout):
    while ask() != layout:
        time.sleep(0.01)
    return time.time()


def measure(site, rounds):
    admin = Admin(site.settings)
    admin.apply([experiment(name=f"page{n or ''}", control=LAYOUT) for n in range(EXPERIMENTS)])
    transaction = kill_a_learner_in_a_transaction(site, EXPERIMENTS)
    admin.ship("page", URGENT)
    ways = {
        "`Admin.pause`": (lambda: admin.pause("page"), LAYOUT),
        "`Admin.ship`": (lambda: admin.ship("page", URGENT), URGENT),
        "`mvt-stream pause`": (lambda: site.run("pause", "page"), LAYOUT),
        "`mvt-stream ship`": (lambda: site.run("ship", "page", "title=urgent", "image=people"), URGENT),
    }
    seconds = {name: [] for name in ways}
    with http(site.worker().ready()) as web, Client(site.settings) as client, ThreadPoolExecutor(2) as pool:
        askers = (
            lambda: web.post("/v1/decide", json={"experiment": "page"}).json()["layout"],
            lambda: client.decide("page").layout,
        )
        for _ in range(rounds):
            for name, (command, layout) in ways.items():
                start, waits = time.time(), [pool.submit(when_served, ask, layout) for ask in askers]
                command()
                served = max(wait.result() for wait in waits)
                seconds[name].append((served - start, served - admin.history("page")[-1].time_ms / 1000))
    transaction.abort_transaction()
    rows = [["Seconds until both serve it", "From the start: median", "Worst", "From Kafka's append: median", "Worst"]]
    for name, taken in seconds.items():
        figures = np.column_stack([np.median(taken, axis=0), np.max(taken, axis=0)]).ravel()
        rows.append([name, *(f"{figure:.2f}" for figure in figures)])
    table(*rows)


def main(rounds=10):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if not (address := os.environ.get("MVT_TEST_KAFKA")):
            broker = Broker(Path(folder) / "kafka").start()
            stack.callback(broker.stop)
            address = broker.address
        site = Site(address, Path(folder))
        stack.callback(site.close)
        measure(site, int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
