"""Ingest beside a consumer that only reads and decodes: 2 KB Segment events, of which 5% are orders, refunds or logins.

Both read the same topic from Apache Kafka, in turns. The time is the process's CPU, librdkafka's threads included.
"""

import os
import random
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from stream.ingest.file import SourcesFile
from stream.ingest.formats import Formats
from stream.ingest.monitor import Monitor
from stream.ingest.relay import Relay
from stream.ingest.router import Router
from stream.ingest.service import REPORT_SECONDS
from stream.kafka import topics
from stream.kafka.cluster import reach
from stream.kafka.log import reading
from tests.support.broker import Broker
from tests.support.processes import Site
from tests.support.shop_events import create_source, example_file, segment
from tests.support.traffic import admin, now, producer

RECORDS, PARTITIONS, ROUNDS = 300_000, 3, 5


def event(rng, number):
    if rng.random() < 0.05:
        kind = rng.choice(["Order Completed", "Order Completed", "Order Refunded", "identify"])
        return segment(kind, now(), f"a{number}", f"u{number}", order_id=number, total=59.9)
    return segment(rng.choice(["page", "Product Viewed", "Product Added"]), now(), f"a{number}")


def only_decode(site, topic):
    config = site.settings.client_config(reading(site.settings) | {"enable.partition.eof": False})
    decode, read = msgspec.json.Decoder().decode, 0
    with closing(Consumer(config)) as consumer:
        consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in range(PARTITIONS)])
        while read < RECORDS:
            for message in (messages := consumer.consume(2_000, 0.1)):
                decode(message.value())
            read += len(messages)


def ingest(site, topic):
    file = SourcesFile.load(example_file(site, topic))
    routers, monitor = {topic: Router(file.rules[topic], Formats({}))}, Monitor(file)
    with ExitStack() as stack:
        keys = [(topic, number) for number in range(PARTITIONS)]
        relay = Relay(reach(site.settings), routers, file.digests, keys, monitor, threading.Event(), stack)
        while sum(monitor.records.values()) < RECORDS:
            report_at = time.monotonic() + REPORT_SECONDS
            while time.monotonic() < report_at and sum(monitor.records.values()) < RECORDS:
                relay.step()
            relay.report()
    assert 0.04 < monitor.records[topic, "relayed"] / RECORDS < 0.06


def measure(site):
    topics.prepare(reach(site.settings))
    topic, rng, sender = create_source(site, partitions=PARTITIONS), random.Random(1), producer(site)
    records = [event(rng, number) for number in range(10_000)]
    for number in range(RECORDS):
        sender.produce(topic, records[number % len(records)], partition=number % PARTITIONS)
    assert not sender.flush(120)
    print(f"{RECORDS:,} records of {statistics.mean(map(len, records)):,.0f} bytes")
    rates = {only_decode: [], ingest: []}
    for side in [*rates] * ROUNDS:
        started = time.process_time()
        side(site, topic)
        rates[side].append(RECORDS / (time.process_time() - started))
    for side, own in rates.items():
        print(f"{side.__name__}: {statistics.median(own):,.0f} a CPU second ({min(own):,.0f} to {max(own):,.0f})")
    print(f"ratio: {statistics.median(rates[ingest]) / statistics.median(rates[only_decode]):.2f}")
    client = admin(site)
    client.delete_topics([topic])[topic].result()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if not (address := os.environ.get("MVT_TEST_KAFKA")):
            stack.callback((broker := Broker(Path(folder) / "kafka").start()).stop)
            address = broker.address
        measure(Site(address, Path(folder)))
