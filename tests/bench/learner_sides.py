"""The learner and its floor, each timed from when it is ready until it has dealt with so many records."""

import json
import resource
import sys
import threading
import time
from typing import Literal

import msgspec
import numpy as np
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from stream.control.admin import Admin
from stream.kafka.settings import Settings
from stream.leader.monitor import Monitor
from stream.leader.service import run_learner


def clocks():
    return np.array([time.process_time(), time.perf_counter()])


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def product(settings, records):
    """`mvt-stream learn`, until a commit covers every record. That includes joining the group and restoring."""
    stop, result = threading.Event(), {}

    class Timer(Monitor):
        def __setattr__(self, name, value):
            if name == "election" and value:
                result.update(start=clocks(), idle_bytes=peak_bytes())
            super().__setattr__(name, value)

        def show(self, leader):
            super().show(leader)
            counts = list(map(leader.pipeline.counts, leader.pipeline.experiments)) if leader else []
            result["open"] = max(result.get("open", 0), sum(each.open for each in counts))
            if leader and sum(offset.offset for offset in leader.inputs.offsets()) >= records:
                assert not any(each.late or each.rejected for each in counts)
                result.update(restored=clocks()[1] - result["start"][1])
                stop.set()

    run_learner(settings, Timer(), stop)  # which ends by committing the last snapshots
    return clocks() - result.pop("start"), result | {"peak_bytes": peak_bytes()}


def floor(settings, records):
    """Only reads the records, with their origin and time, and decodes them into arrays."""
    (page,) = (definition.experiment for definition in Admin(settings).definitions().values())

    listed = {key: values for key, values in page.context.items() if not isinstance(values, str)}
    numbers, texts = ([key for key in page.context if page.context[key] == kind] for kind in ("number", "text"))

    def struct(table, *more):
        fields = [(name, Literal[tuple(values)]) for name, values in table.items()]
        return msgspec.defstruct("Part", [*fields, *more], gc=False)

    def decoder(*fields):
        return msgspec.json.Decoder(msgspec.defstruct("Event", fields, gc=False)).decode

    fields = [("id", str), ("experiment", str), ("time", int), ("visitor", str), ("layout", struct(page.slots))]
    context = struct(listed, *((key, float) for key in numbers), *((key, str) for key in texts))
    fields += [("context", context)] * bool(page.context) + [("arm", str), ("snapshot", int)] * page.goal.value
    orders = [("metric", str, ""), ("value", float, 0.0), ("id", str, ""), ("alias", str, "")] * page.goal.value
    shown, done = decoder(*fields), decoder((page.attribution, str), ("time", int), *orders)
    codes = {value: code for names in (page.slots | listed).values() for code, value in enumerate(names)}

    def shop_columns(rows, others):
        contexts = [astuple(row.context) for row in rows]
        first_text = len(listed) + len(numbers)
        return [
            [hash(row.visitor) for row in rows + others],
            [codes[name] for values in contexts for name in values[: len(listed)]],
            [number for values in contexts for number in values[len(listed) : first_text]],
            [hash(text) for values in contexts for text in values[first_text:]],
            [hash(row.arm) for row in rows] + [row.snapshot for row in rows],
            [hash(text) for row in others for text in (row.metric, row.id, row.alias)],
            [row.value for row in others],
        ]

    def plain_columns(rows, others):
        return [
            [hash(row.id) for row in rows] + [hash(row.impression) for row in others],
            [codes[name] for row in rows for name in astuple(row.context)] if page.context else [],
        ]

    config = {"group.id": "floor", "enable.auto.commit": False, "fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 100}
    consumer, impressions = Consumer(settings.client_config(config)), settings.impressions
    topics = consumer.list_topics().topics
    start, seen, astuple = clocks(), 0, msgspec.structs.astuple
    places = [(name, number) for name in (impressions, settings.conversions) for number in topics[name].partitions]
    consumer.assign([TopicPartition(*place, OFFSET_BEGINNING) for place in places])
    while seen < records:
        batch = consumer.consume(2000, 0.1)
        rows = [shown(message.value()) for message in batch if message.topic() == impressions]
        others = [done(m.value()) for m in batch if m.topic() != impressions] if len(rows) < len(batch) else []
        columns = [
            [message.partition() for message in batch],
            [message.timestamp()[1] for message in batch],
            [row.time for row in rows] + [row.time for row in others],
            [codes[name] for row in rows for name in astuple(row.layout)],
            *(shop_columns if page.goal.value else plain_columns)(rows, others),
        ]
        seen += len([np.array(column, np.int64) for column in columns][0])  # noqa: RUF015 (all are to be built)
    return clocks() - start, {}


if __name__ == "__main__":
    records = int(sys.argv[2])
    (cpu, wall), more = {"product": product, "floor": floor}[sys.argv[1]](Settings.resolve(), records)
    print(json.dumps({"records": records, "cpu": cpu, "wall": wall, **more}))
