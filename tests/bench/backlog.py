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
from tests.bench.pages import METRIC_RATES, contexts
from tests.support.broker import Broker
from tests.support.processes import Site
from tests.support.traffic import admin, now, producer

_CHUNK = 50_000
_JSON = msgspec.json.encode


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
    """Chunks of (key, record) for each topic. Layouts are uniformly random, and what follows comes within a minute.

    Each is keyed by what its experiment attributes by, as a partitioned join needs.
    """
    page = experiments[0]
    for first in range(0, count, _CHUNK):
        size = min(_CHUNK, count - first)
        ids = rng.bytes(16 * size).hex(" ", 16).encode().split()
        person = rng.integers(size // reloads, size=size) if reloads > 1 else np.arange(size)
        visitors = [b"visitor-" + ids[row][:12] for row in person.tolist()]
        times = (from_ms + (first + np.arange(size)) * (to_ms - from_ms) // count).tolist()
        names = _drawn([each.name for each in experiments], rng.integers(len(experiments), size=size))
        layouts = [_drawn(variants, rng.integers(len(variants), size=size)[person]) for variants in page.slots.values()]
        values = [_JSON(column)[1:-1].split(b",") for column in contexts(page, rng, size).values()]
        form = b'{"id":"%s","experiment":%s,"time":%d,"visitor":"%s","layout":' + _object(page.slots)
        form += (b',"context":' + _object(page.context)) * bool(page.context)
        form += b',"arm":"bandit","snapshot":1234}' if page.goal.value else b"}"
        records = map(form.__mod__, zip(ids, names, times, visitors, *layouts, *values, strict=True))
        keys = visitors if page.attribution == "visitor" else ids
        yield list(zip(keys, records, strict=True)), _what_follows(page, keys, times, to_ms, rng)


def _drawn(names, places):
    return np.array(list(map(_JSON, names)), object)[places].tolist()


def _object(names):
    return b"{" + b",".join(_JSON(name) + b":%s" for name in names) + b"}"


def _what_follows(page, keys, times, to_ms, rng):
    """In order of their impressions. In a shop, half of the buyers log in first, and buy under their new id."""
    found = []
    for metric in (page.goal.metric, *page.other_metrics):
        for row in np.flatnonzero(rng.random(len(keys)) < METRIC_RATES[metric]).tolist():
            id = keys[row].decode()
            event = {page.attribution: id, "time": min(to_ms, times[row] + int(rng.integers(60_000)))}
            if metric == "purchase" and row % 2:
                found.append((row, event | {"alias": f"user-{id[-12:]}"}))
                event["visitor"] = f"user-{id[-12:]}"
            if metric == "purchase":
                event |= {"value": round(rng.lognormal(4, 0.7), 2), "id": f"order-{id[-12:]}-{row}"}
            found.append((row, event | {"metric": metric} if metric else event))
    return [(keys[row], _JSON(event)) for row, event in sorted(found, key=lambda pair: pair[0])]


def fill(site, experiments, count, span_ms, reloads=1, **config):
    """Impressions over the last `span_ms`. Returns the number of records."""
    sender, total = producer(site, **{"partitioner": "murmur2_random", "linger.ms": 50} | config), 0
    for chunk in events(experiments, count, now() - span_ms, now(), np.random.default_rng(count), reloads):
        for topic, records in zip((site.settings.impressions, site.settings.conversions), chunk, strict=True):
            for key, record in records:
                sender.produce(topic, record, key)
            total += len(records)
        assert sender.flush(60) == 0
    return total


def timed(site, command):
    """Runs a side, which prints {"records", "cpu", "wall", ...} for the stretch that it timed."""
    done = subprocess.run(command, env=os.environ | site.variables, capture_output=True, text=True, timeout=3600)
    assert done.returncode == 0, done.stderr[-3000:]
    result = json.loads(done.stdout.splitlines()[-1])
    return result | {f"{clock}_us": result[clock] / result["records"] * 1e6 for clock in ("cpu", "wall")}


def side(site, name, records):
    return timed(site, [sys.executable, "-m", "tests.bench.learner_sides", name, str(records)])
