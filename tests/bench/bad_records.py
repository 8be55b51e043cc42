"""What an unusable record costs, in good records of its topic. Needs no broker.

"Read" is the reader alone. "With its letter" adds what the learner does for every record before that, taking it out
of Kafka's message, and for a rejected one holding its dead letter and handing that to the producer.
"""

import time

import numpy as np
from confluent_kafka import Message, Producer

from stream.events.reader import Reader
from stream.events.schema import Schema
from stream.experiment.catalog import Catalog
from stream.kafka.dead_letters import DeadLetters
from stream.kafka.settings import Settings
from tests.bench.decide_traffic import table
from tests.support.bad_records import floods, page_with_long_names
from tests.support.events import T0

BATCH, REPEATS = 5_000, 7


class Queue:
    """A real producer with nowhere to send, so that only its caller's work is timed."""

    def __init__(self):
        self.producer = Producer({"log_level": 0})

    def put(self, topic, key, value, **more):
        self.producer.produce(topic, value, key, partition=0, **more)


def microseconds(read, messages, queue):
    letters, append_ms = DeadLetters(Settings.resolve(), 1 << 20), np.full(BATCH, T0)
    started = time.thread_time()
    records = [message.value() for message in messages]
    for message in messages:
        message.partition(), message.timestamp()
    fetched = time.thread_time()
    _, reading = read(records, append_ms)
    read_at = time.thread_time()
    for place, error in sorted(reading.rejected.items()):
        letters.add(messages[place], error.reason, str(error))
    letters.write(queue)
    ended = time.thread_time()
    queue.producer.purge()
    queue.producer.poll(0)
    return np.array([read_at - fetched, ended - started]) / BATCH * 1e6


def main():
    queue = Queue()
    for names in (200, 1_000):
        page = page_with_long_names(names)
        schema, rows = Schema(page, Catalog.of(page)), []
        messages = {
            key: [Message(topic=key[0], partition=0, offset=n, value=record) for n, record in enumerate(records)]
            for key, records in floods(page, BATCH).items()
        }
        for topic, kind in messages:
            read = getattr(Reader({1: schema}, {}), topic)
            turns = [
                [microseconds(read, messages[topic, each], queue) for each in ("good", kind)] for _ in range(REPEATS)
            ]
            good, bad = np.median(turns, axis=0)
            rows.append([topic, kind, *(f"{bad[n]:.1f} µs, {bad[n] / good[n]:.1f}×" for n in range(2))])
        table([f"{names:,} names", "Record", "Read", "With its letter"], *rows)


if __name__ == "__main__":
    main()
