"""A stand-in for the learner's side of the topics, so that tests choose exactly what a worker reads."""

import json

import httpx
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from stream.experiment.file import Experiment
from tests.support.processes import until

CHECKOUT = {
    "name": "checkout",
    "window": "30m",
    "forbid": [{"title": "urgent", "image": "none"}],
    "slots": {"title": ["plain", "urgent"], "image": ["none", "product", "people"], "button": ["red", "blue"]},
    "context": {"device": ["mobile", "desktop"]},
}
LAYOUT = {"title": "plain", "image": "people", "button": "red"}


def checkout(**changes):
    return Experiment.from_dict(CHECKOUT | changes)


def http(service, **options):
    return httpx.Client(base_url=service.url, timeout=30, trust_env=False, verify=False, **options)


class Topics:
    def __init__(self, settings):
        self.settings = settings
        self.config = {"bootstrap.servers": settings.bootstrap_servers, "log_level": 0}
        self.admin = AdminClient(self.config)

    def create(self, *names, partitions=2):
        names = names or (self.settings.snapshots, self.settings.impressions, self.settings.conversions)
        for future in self.admin.create_topics([NewTopic(name, partitions) for name in names]).values():
            future.result()
        until(lambda: set(names) <= self.admin.list_topics(timeout=10).topics.keys())
        return self

    def delete(self, name):
        self.admin.delete_topics([name])[name].result()
        until(lambda: name not in self.admin.list_topics(timeout=10).topics)

    def publish(self, *records, key="checkout", producer=None):
        """Snapshots, or bytes as they are."""
        producer = Producer(self.config) if producer is None else producer
        errors = []
        for record in records:
            name, value = (record.origin.name, record.to_bytes()) if hasattr(record, "origin") else (key, record)
            producer.produce(self.settings.snapshots, value, name, on_delivery=lambda error, _: errors.append(error))
        producer.flush(30)
        assert errors == [None] * len(records)
        return self

    def records(self, topic):
        consumer = Consumer(self.config | {"group.id": "test", "enable.partition.eof": True, "fetch.wait.max.ms": 10})
        unfinished = set(consumer.list_topics(topic, timeout=30).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in unfinished])
        values = []
        while unfinished:
            message = consumer.poll(30)
            if message.error() is None:
                values.append(message.value())
            elif message.error().code() == KafkaError._PARTITION_EOF:
                unfinished.discard(message.partition())
        consumer.close()
        return values

    def events(self, topic):
        return [json.loads(record) for record in self.records(topic)]
