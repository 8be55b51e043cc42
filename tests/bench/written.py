"""Bytes that the learner adds to the broker's disk at ten visitors a second, and a command's wait meanwhile."""

import tempfile
import time
from pathlib import Path

import numpy as np

from stream.control.admin import Admin
from tests.bench.backlog import events, fill, installed
from tests.bench.pages import page
from tests.support.broker import Broker
from tests.support.traffic import leading, now, producer

RATE, DAY = 10, 86_400
SETTLING_SECONDS, TIMED_SECONDS = 200, 450  # the first are left out, since a new leader commits freely


def segment_sizes(folder, site):
    """Only growth is counted, so that compaction hides nothing."""
    inputs = (site.settings.impressions, site.settings.conversions)
    return {
        (topic, path.name, path.parent.name): path.stat().st_size
        for path in Path(folder).glob("data/*/*.log")
        if (topic := path.parent.name.rpartition("-")[0]) not in (*inputs, "__cluster_metadata")
    }


def main():
    shop, rng, sizes, written = page("shop", [6, 6, 6]), np.random.default_rng(0), {}, {}
    with tempfile.TemporaryDirectory() as folder:
        broker = Broker(folder, extra={"log.cleaner.enable": "false"}).start()
        try:
            with installed(broker.address, [shop]) as site:
                fill(site, [shop], RATE * DAY, DAY * 1000)
                learner, sender, started = leading(site.learner()), producer(site), time.monotonic()
                for second in range(SETTLING_SECONDS + TIMED_SECONDS):
                    ((shown, converted),) = events([shop], RATE, now() - 1000, now(), rng)
                    for key, record in shown:
                        sender.produce(site.settings.impressions, record, key)
                    for key, record in converted * (second % 3 == 0):
                        sender.produce(site.settings.conversions, record, key)
                    sender.flush(10)
                    time.sleep(max(0.0, started + second + 1 - time.monotonic()))
                    before, sizes = sizes, segment_sizes(folder, site)
                    for key, size in sizes.items() if second >= SETTLING_SECONDS else ():
                        topic = key[0].removeprefix(site.settings.topic_prefix + ".").partition(".")[0]
                        written[topic] = written.get(topic, 0) + max(0, size - before.get(key, 0))
                assert not learner.metric("mvt_learner_faults_total")
                started = time.monotonic()
                Admin(site.settings).reset(shop.name)
                print(f"A command is carried out and confirmed in {time.monotonic() - started:.1f} s\n")
        finally:
            broker.stop()
    print("| Topic | GB a day |\n|---|---|")
    for topic, size in [*sorted(written.items()), ("All", sum(written.values()))]:
        print(f"| {topic} | {size * DAY / TIMED_SECONDS / 1e9:.3f} |")


if __name__ == "__main__":
    main()
