"""Seeded traffic with logins, repeats, disorder, bad records and wrong clocks, through kills, outages and a pause.

`python -m tests.support.chaos` does the full run; with `--brokers 3`, one of three is killed first and left dead.
One experiment's impressions and aliases, and another's orders, go by way of a shop's own topic and two instances of
ingest. The tally is kept apart from the product's code.
"""

import argparse
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np

from stream import Experiment, Learner
from stream.control.read import read_summed
from stream.kafka.log import Log
from stream.records.snapshot import read_record
from tests.support.broker import Broker
from tests.support.events import SLOTS, alias, conversion, impression, reference_counts
from tests.support.processes import Site, until
from tests.support.shop_events import create_source
from tests.support.three_brokers import ThreeBrokers
from tests.support.traffic import counted, leading, now, page_toml, producer

W, G = 8_000, 5_000
NAMES = {
    "page": 'attribution = "impression"',
    "visits": 'attribution = "visitor"',
    "shop": 'goal = { metric = "purchase", value = true, signals = ["cart"] }',
}
SOURCES = """
[[impressions]]
topic = "SHOP"
when = { kind = "view" }
experiment = "visits"
fields = { id = "body.id", visitor = "body.visitor", time = "body.time", layout = "body.layout" }

[[conversions]]
topic = "SHOP"
when = { kind = "order" }
metric = "purchase"
fields = { impression = "body.impression", time = "body.time", value = "body.value", id = "body.id" }

[[aliases]]
topic = "SHOP"
when = { kind = "login" }
fields = { visitor = "body.visitor", alias = "body.alias", time = "body.time" }
"""
RELAYED = {b"view": b'"experiment": "visits"', b"order": b'"metric": "purchase"', b"login": b'"alias": '}


class Traffic(threading.Thread):
    def __init__(self, site, source, seed, impressions, seconds):
        super().__init__(daemon=True)
        self.source = source
        self.site, self.rng, self.total, self.rate = site, random.Random(seed), impressions, impressions / seconds
        self.shown = {name: [] for name in NAMES}
        self.converted = {name: [] for name in NAMES}
        self.records = {site.settings.impressions: [], site.settings.conversions: []}
        self.bad, self.failures = 0, []
        report = {"delivery.report.only.error": True, "on_delivery": lambda error, _: self.failures.append(error)}
        self.producers = [producer(site, **report) for _ in range(2)]
        self.due = []
        self.value, self.carts, self.copies = 0, 0, 0

    def run(self):
        started, sent = now(), 0
        while sent < self.total or self.due:
            while sent < min(self.total, (now() - started) * self.rate / 1000):
                (self._visit if sent % 10 else self._visit_shop)(sent)
                sent += 1
            self.due.sort(key=lambda item: -item[0])
            while self.due and self.due[-1][0] <= now():
                self._send(*self.due.pop()[1:])
            time.sleep(0.05)
        self.failures += ["unsent"] * sum(each.flush(120) for each in self.producers)

    def _visit(self, number):
        rng, settings, at = self.rng, self.site.settings, now()
        name = "visits" if rng.random() < 0.3 else "page"
        visitor = f"v{number // 8}" if rng.random() < 0.99 else "monitor"
        key = f"i{number}" if name == "page" else visitor
        layout = {slot: rng.choice(variants) for slot, variants in SLOTS.items()}
        for copy_at in [at, *([at + rng.choice([0, 0, 900, W, W + 1])] if rng.random() < 0.05 else [])]:
            self.shown[name].append((key, copy_at))
            record = impression(f"i{number}", copy_at, experiment=name, visitor=visitor, layout=layout)
            self.due.append((copy_at + rng.randrange(800), settings.impressions, record))
        for _ in range(rng.choice([1, 1, 2]) if rng.random() < 0.05 + 0.05 * (layout["image"] == "people") else 0):
            done_at = at + rng.choice([-G - 1, -G, W, W + 1, *(rng.randrange(W) for _ in range(6))])
            self.converted[name].append((key, done_at))
            record = conversion(key, done_at) if name == "page" else conversion(None, done_at, visitor=key)
            if name == "visits" and key != "monitor" and rng.random() < 0.5:
                # They logged in a minute ago. The alias may arrive before or after the purchase.
                record = conversion(None, done_at, visitor=f"user of {key}")
                self.due.append(
                    (at + rng.randrange(800), settings.conversions, alias(f"user of {key}", key, at - 60_000))
                )
            # Dated before its impression, it is sent at once and is still within the grace of what it converts.
            self.due.append((max(at, done_at) + rng.randrange(800), settings.conversions, record))
        if rng.random() < 0.003:
            self.bad += 1
            ahead = [impression(f"f{number}", at + ms) for ms in (50 * 60_000, 365 * 86_400_000)]
            self._send(settings.impressions, rng.choice([None, b"{", impression("x", at, layout={}), *ahead]), False)

    def _visit_shop(self, number):
        rng, settings, at, key = self.rng, self.site.settings, now(), f"i{number}"
        layout = {slot: rng.choice(variants) for slot, variants in SLOTS.items()}
        self.shown["shop"].append((key, at))
        self.due.append((at, settings.impressions, impression(key, at, experiment="shop", layout=layout)))
        if rng.random() > 0.3:
            return
        self.carts += 1
        self.due.append((at, settings.conversions, conversion(key, at + 100, metric="cart")))
        for order in range(rng.choice([0, 0, 1, 1, 3])):
            done_at, value = at + rng.choice([W, W + 1, rng.randrange(W)]), rng.randrange(-30, 100)
            self.value += value * (done_at <= at + W)
            self.converted["shop"] += [(key, done_at)] * (value >= 0)
            record = conversion(key, done_at, metric="purchase", value=value, id=order)
            for copy in range(rng.choice([1, 1, 2])):
                self.copies += copy
                self.due.append((done_at + rng.randrange(800), settings.conversions, record))

    def _send(self, topic, record, usable=True):
        sent = topic, record
        for kind, mark in RELAYED.items():
            if usable and mark in record:
                sent = self.source, b'{"kind": "%b", "body": %b}' % (kind, record)
        self.rng.choice(self.producers).produce(*sent, partition=self.rng.randrange(4))
        if usable:
            self.records[topic].append(record)


def run(site, broker, *, seed, impressions, kills, outages, seconds, pauses=1):
    """Raises AssertionError if anything is lost or doubled. Returns the final counts."""
    files = {}
    for name, more in NAMES.items():
        files[name] = site.folder / f"{name}.toml"
        files[name].write_text(page_toml(f"{W}ms", f"{G}ms", name, more))
    site.run("apply", *files.values())
    source = create_source(site, partitions=4, replicas=3 if isinstance(broker, ThreeBrokers) else 1)
    (sources := site.folder / "sources.toml").write_text(SOURCES.replace("SHOP", source))
    relays = [site.ingest(sources), site.ingest(sources)]
    learners = [leading(site.learner()), site.learner().ready()]
    until(lambda: relays[0].ready() and relays[1].ready() and learners[0].metric("mvt_source_delay_seconds"))
    traffic = Traffic(site, source, seed, impressions, seconds)
    traffic.start()

    rng = random.Random(seed)
    faults = ["kill"] * kills + ["outage"] * outages + ["pause"] * pauses
    rng.shuffle(faults)
    if isinstance(broker, ThreeBrokers):
        broker.wait_until_in_sync()
        pause = fail_over(broker, broker.coordinator(site.settings.group), learners)
        print(f"one broker is dead; windows closed again after {pause:.1f} s", file=sys.stderr)
    for fault in faults:
        leader = until(lambda: next((each for each in learners if each.metric("mvt_learner_leader")), None), 120)
        time.sleep(rng.uniform(0, 3))
        print(f"{fault}, {sum(map(len, traffic.shown.values())):,} impressions in", file=sys.stderr)
        if fault == "kill":
            relays.pop(0).kill()
            relays.append(site.ingest(sources))
            leader.kill()
            learners[learners.index(leader)] = site.learner()
        elif fault == "outage":
            for each in [*relays, *learners]:
                each.ready()  # one that cannot reach Kafka at its start exits
            broker.stop()
            time.sleep(W / 1000)
            broker.start()
        else:
            leader.process.send_signal(signal.SIGSTOP)
            leading(learners[1 - learners.index(leader)])
            leader.process.send_signal(signal.SIGCONT)
            until(lambda: not leader.metric("mvt_learner_leader"))  # noqa: B023 (called at once)
    traffic.join()
    assert not traffic.failures
    return {name: _check(site, traffic, Experiment.load(file)) for name, file in files.items()}


def fail_over(brokers, id, learners):
    """Kills a broker. Returns the seconds until a learner has committed a watermark from after its death."""

    def watermark():
        asked_at = time.time()
        return max(asked_at - (each.metric("mvt_watermark_delay_seconds") or asked_at) for each in learners)

    def logs():
        return "\n".join(each.log() for each in learners)

    started = time.time()
    until(lambda: watermark() > started, 60, logs)
    killed_at = time.time()
    brokers.kill(id)
    until(lambda: watermark() > killed_at + 2, 90, logs)
    return time.time() - killed_at


def _check(site, traffic, experiment):
    name = experiment.name
    expected = reference_counts(traffic.shown[name], traffic.converted[name], W, G)
    snapshot = counted(site, name, 180, open=0, late=0, unknown=0, rejected=traffic.bad, **expected)

    unbroken = Learner(experiment)
    unbroken.add(*traffic.records.values())
    unbroken.advance(now())
    assert np.array_equal(snapshot.posterior.mean, unbroken.snapshot().posterior.mean)
    if name == "shop":
        assert (snapshot.counts.value, snapshot.summary.by_metric) == (traffic.value, {"cart": traffic.carts})
        assert snapshot.counts.duplicate_conversions == traffic.copies
    assert snapshot.counts.capped == unbroken.counts.capped
    tallies = read_summed(site.settings, snapshot)
    assert tallies.impressions.sum() == expected["converted"] + expected["unconverted"] - snapshot.counts.capped

    with Log(site.settings, site.settings.dead_letters) as log:
        origins = Counter(tuple(letter.headers()) for letter in log.to_end())
    assert (len(origins), origins.total()) == (traffic.bad, traffic.bad)
    with Log(site.settings, site.settings.snapshots) as log:
        origins = [read_record(record.value())[0] for record in log.to_end()]
    sequences = [origin.sequence for origin in origins if origin.name == name]
    assert sequences == sorted(set(sequences))
    return snapshot.counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("seed", type=int, nargs="?", default=1)
    parser.add_argument("--brokers", type=int, choices=(1, 3), default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        broker = (Broker if options.brokers == 1 else ThreeBrokers)(Path(folder) / "kafka")
        site = Site(broker.address, Path(folder))
        try:
            broker.start()
            counts = run(site, broker, seed=options.seed, impressions=1_000_000, kills=20, outages=3, seconds=330)
            print("Nothing was lost or doubled:", msgspec.json.encode(counts).decode())
        finally:
            site.close()
            broker.stop()
