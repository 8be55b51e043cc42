"""Ingest beside a consumer that only reads and decodes, for each format. ingest_formats.py has the records.

python -m tests.bench.ingest [RECORDS [FORMAT]...]

Both read the same topic from Apache Kafka, in turns. The time is the process's CPU, librdkafka's threads included.
"""

import gc
import random
import statistics
import sys
import threading
import time
import tomllib
from contextlib import ExitStack, closing

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from stream.ingest.file import FORMATS, SourcesFile
from stream.ingest.formats import Formats
from stream.ingest.monitor import IngestMonitor
from stream.ingest.relay import Relay
from stream.ingest.router import Router
from stream.ingest.service import REPORT_SECONDS
from stream.kafka.cluster import reach
from stream.kafka.log import reading
from tests.bench.backlog import broker_address, installed
from tests.bench.ingest_formats import source
from tests.bench.pages import SHOP
from tests.support.registry import MockRegistry
from tests.support.shop_events import create_source
from tests.support.traffic import producer

PARTITIONS, ROUNDS, DISTINCT_RECORDS = 3, 3, 2_000


def only_decode(site, topic, count, decode):
    config, read = site.settings.client_config(reading(site.settings) | {"enable.partition.eof": False}), 0
    with closing(Consumer(config)) as consumer:
        consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in range(PARTITIONS)])
        while read < count:
            for message in (messages := consumer.consume(2_000, 0.1)):
                decode(message.value())
            read += len(messages)


def ingest(site, topic, count, file, formats):
    routers, monitor = {topic: Router(file.rules[topic], formats)}, IngestMonitor(file)
    with ExitStack() as stack:
        keys = [(topic, number) for number in range(PARTITIONS)]
        relay = Relay(reach(site.settings), routers, file.digests, keys, monitor, threading.Event(), stack)
        while sum(monitor.records.values()) < count:
            report_at = time.monotonic() + REPORT_SECONDS
            while time.monotonic() < report_at and sum(monitor.records.values()) < count:
                relay.step()
            relay.report()
    assert 0.04 < monitor.records[topic, "relayed"] / count < 0.06 and not monitor.records[topic, "rejected"]


def rate(count, side, *arguments):
    started = time.process_time()
    side(*arguments)
    return count / (time.process_time() - started)


def measure(site, registry, format, count):
    topic, sender = create_source(site, format, PARTITIONS), producer(site)
    records, rules, decode = source(format, registry, random.Random(1), DISTINCT_RECORDS)
    for number in range(count):
        sender.produce(topic, records[number % len(records)], partition=number % PARTITIONS)
    assert not sender.flush(120)
    file, formats = SourcesFile.from_dict(tomllib.loads(rules.replace("shop.events", topic))), {"url": registry.url}
    sides = (only_decode, site, topic, count, decode), (ingest, site, topic, count, file, Formats(formats))
    rounds = [[rate(count, *side) for side in sides] for _ in range(ROUNDS)]
    plain, ours = map(statistics.median, zip(*rounds, strict=True))
    size = statistics.mean(map(len, records))
    print(f"| {format} | {size:,.0f} | {plain:,.0f} | {ours:,.0f} | {ours / plain:.2f} |", flush=True)


def main(count=200_000, *formats):
    gc.set_threshold(100_000)  # as `ingest` does
    print(f"Records a CPU second, of {int(count):,}. Medians of {ROUNDS} turns.\n")
    print("| Format | Bytes | Reading and decoding | Ingest | Ratio |\n" + "|---" * 5 + "|")
    with broker_address() as address, closing(MockRegistry()) as registry:
        for format in formats or FORMATS:
            with installed(address, [SHOP]) as site:
                measure(site, registry, format, int(count))


if __name__ == "__main__":
    main(*sys.argv[1:])
