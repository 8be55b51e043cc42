"""Fills the input topics, and times a side as it reads them. Each side is a process of its own."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np

from stream.control.admin import Admin
from tests.bench.pages import contexts
from tests.support.broker import Broker
from tests.support.processes import Site
from tests.support.traffic import admin, now, producer

_CHUNK = 50_000


@contextlib.contextmanager
def broker_address():
    with tempfile.TemporaryDirectory() as folder:
        if address := os.environ.get("MVT_TEST_KAFKA"):
            yield address
            return
        broker = Broker(folder).start()
        try:
            yield broker.address
        finally:
            broker.stop()


@contextlib.contextmanager
def installed(address, experiments, partitions=6):
    with tempfile.TemporaryDirectory() as folder:
        site = Site(address, Path(folder))
        Admin(site.settings).apply(experiments, partitions=partitions)
        try:
            yield site
        finally:
            site.close()
            client = admin(site)
            own = [name for name in client.list_topics().topics if name.startswith(site.settings.topic_prefix)]
            for deleted in client.delete_topics(own).values():
                deleted.result()


def events(experiments, count, from_ms, to_ms, rng, reloads=1):
    """Chunks of (key, record) for each topic: uniformly random layouts, of which 3% convert within a minute."""
    page, encode = experiments[0], msgspec.json.encode
    for first in range(0, count, _CHUNK):
        size = min(_CHUNK, count - first)
        ids = rng.bytes(16 * size).hex(" ", 16).split()
        visitors = (
            [f"visitor-{ids[row][:12]}" for row in rng.integers(size // reloads, size=size)] if reloads > 1 else None
        )
        times = (from_ms + (first + np.arange(size)) * (to_ms - from_ms) // count).tolist()
        names = rng.choice([each.name for each in experiments], size).tolist()
        layouts = zip(*(rng.choice(values, size).tolist() for values in page.slots.values()), strict=True)
        keys = zip(*contexts(page, rng, size).values(), strict=True) if page.context else [()] * size
        shown, converted = [], []
        for row, (id, time, name, layout, context) in enumerate(zip(ids, times, names, layouts, keys, strict=True)):
            visitor = visitors[row] if visitors else f"visitor-{id[:12]}"
            event = {"id": id, "experiment": name, "time": time, "visitor": visitor}
            event["layout"] = dict(zip(page.slots, layout, strict=True))
            if context:
                event["context"] = dict(zip(page.context, context, strict=True))
            shown.append((id, encode(event)))
            if page.goal.value:
                converted += [(id, encode(each)) for each in _shopping(row, id, visitor, time, to_ms, rng)]
            elif row % 33 == 0:
                key = {"impression": id} if page.attribution == "impression" else {"visitor": visitor}
                converted.append((id, encode(key | {"time": min(to_ms, time + int(rng.integers(60_000)))})))
        yield shown, converted


def _shopping(row, id, visitor, time, to_ms, rng):
    """The shop's other events: 10% add to the cart, 3% buy, a third of those after logging in, and 1% get an error."""
    if row % 100 == 7:
        yield {"visitor": visitor, "time": time, "metric": "page_error"}
    if row % 11 == 0 or row % 100 == 1:
        yield {"visitor": visitor, "time": min(to_ms, time + int(rng.integers(20_000))), "metric": "add_to_cart"}
    if row % 33 == 0:
        time, buyer = min(to_ms, time + int(rng.integers(20_000, 60_000))), visitor if row % 99 else f"user-{id[:12]}"
        if buyer != visitor:
            yield {"visitor": buyer, "alias": visitor, "time": time}
        yield {"visitor": buyer, "time": time, "metric": "purchase", "value": round(rng.lognormal(4, 0.7), 2), "id": id}


def fill(site, experiments, count, span_ms, reloads=1):
    """Visitors over the last `span_ms`, keyed by id as a partitioned join needs. Returns the number of records."""
    sender, total = producer(site, **{"partitioner": "murmur2_random", "linger.ms": 50}), 0
    for chunk in events(experiments, count, now() - span_ms, now(), np.random.default_rng(count), reloads):
        for topic, records in zip((site.settings.impressions, site.settings.conversions), chunk, strict=True):
            for key, record in records:
                sender.produce(topic, record, key)
            total += len(records)
        assert sender.flush(60) == 0
    return total


def timed(site, command):
    """Runs a side, which prints {"records", "cpu", "wall", ...} for the stretch that it timed."""
    done = subprocess.run(command, env=os.environ | site.variables, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-3000:]
    result = json.loads(done.stdout.splitlines()[-1])
    return result | {f"{clock}_us": result[clock] / result["records"] * 1e6 for clock in ("cpu", "wall")}


def side(site, name, records):
    return timed(site, [sys.executable, "-m", "tests.bench.learner_sides", name, str(records)])
