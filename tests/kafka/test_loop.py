"""The whole loop on Apache Kafka: a learner and two workers, each a process."""

import json
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np

from stream import Experiment
from stream.demo.caller import Caller
from stream.simulate.worlds import Effects, World
from tests.support.broker import BRIEF_JAVA, classpath
from tests.support.processes import until
from tests.support.traffic import counted, now, producer, running

PAGE = """name = "page"
window = "3s"
grace = "5s"
[slots]
title = ["plain", "urgent"]
image = ["none", "product", "people"]
bullets = ["short", "long"]
button = ["red", "blue"]
footer = ["no", "later"]
"""


def decide(caller, visitors):
    return caller.post_each("decide", [{"experiment": "page", "visitor": visitor} for visitor in visitors])


def test_100_000_visitors_are_all_counted_and_the_workers_favour_a_near_best_layout(site):
    learner = running(site, PAGE)
    workers = [site.worker(), site.worker()]
    callers = [Caller(worker.ready().url) for worker in workers]
    world = World.drawn(Experiment.load(site.folder / "experiment.toml"), Effects(0.05, 0.1, 0.05), seed=11)
    java_command = [
        *BRIEF_JAVA,
        "-cp",
        classpath(),
        Path(__file__).with_name("Send.java"),
        site.settings.bootstrap_servers,
    ]
    java = subprocess.Popen(java_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    assert java.stdout.readline() == "ready\n"
    plain, rng, tally = producer(site), np.random.default_rng(0), Counter()

    def emit(topic, key, event):
        if rng.random() < 0.3:
            java.stdin.write(f"{topic}\t{key}\t{json.dumps(event)}\n")
        else:
            plain.produce(topic, json.dumps(event), key)

    def true_rates(decisions):
        return world.rates(np.array([world.features.catalog.encode(each["layout"]) for each in decisions]))

    for first in range(0, 100_000, 100):
        if first == 20_000:  # later layouts come from a model that has learned, however fast the workers are
            until(lambda: learner.metric("mvt_outcomes_total"), 90, learner.log)
        decisions = decide(callers[first // 100 % 2], range(first, first + 100))
        for decision, rate in zip(decisions, true_rates(decisions), strict=True):
            id, time = decision["id"], now()
            converts, repeated = int(rng.random() < rate), int(rng.random() < 0.01)
            for _ in range(1 + repeated):
                emit(site.settings.impressions, id, decision | {"experiment": "page", "time": time})
            if converts:
                emit(site.settings.conversions, id, {"impression": id, "time": time + int(rng.integers(1000))})
            tally.update(converted=converts, matched=converts, unconverted=not converts, duplicate=repeated)
    java.communicate()
    assert (java.returncode, plain.flush(30)) == (0, 0)

    final = counted(site, open=0, late=0, rejected=0, unmatched=0, waiting=0, **tally)
    assert learner.metric("mvt_impressions_total", fate="opened") == 100_000
    assert sum(worker.metric("mvt_decisions_total") for worker in workers) == 100_000
    until(lambda: all(decide(each, ["anyone"])[0]["snapshot"] >= final.sequence for each in callers))
    one, other = (decide(caller, [f"later{n}" for n in range(500)]) for caller in callers)
    assert all(a["layout"] == b["layout"] for a, b in zip(one, other, strict=True) if a["snapshot"] == b["snapshot"])
    assert world.best_rate - true_rates(one).mean() < 0.15 * (world.best_rate - world.random_rate)
