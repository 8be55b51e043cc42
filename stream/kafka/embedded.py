"""librdkafka's mock cluster, for the demo alone: it forgets old records, and fences nobody."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from confluent_kafka import Producer

from stream.kafka.cluster import ANSWER_SECONDS, Brokers, Cluster, TopicInfo
from stream.kafka.connect import client, translating_errors
from stream.kafka.election import LEARNER_CLIENT_ID
from stream.kafka.settings import Settings


class EmbeddedCluster(Cluster):
    """The mock has no administration. It creates a topic when a producer first asks about it."""

    flush_ms = 0

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._producer = client(Producer, settings, {"allow.auto.create.topics": True})

    def wait_for_broker(self) -> None:
        self.describe([self.settings.snapshots])

    def describe(self, names: Collection[str]) -> dict[str, TopicInfo]:
        with translating_errors(self.settings, "describe the topics"):
            found = {name: self._producer.list_topics(name, ANSWER_SECONDS).topics[name] for name in names}
        return {name: TopicInfo(partitions=len(topic.partitions)) for name, topic in found.items()}

    def configs(self, names: Collection[str]) -> dict[str, dict[str, str]]:
        return {}

    def brokers(self) -> Brokers:
        return Brokers(1, {})

    def client_ids(self, group: str) -> list[str]:
        """The mock lists no members. The demo ends when its learner does, so one that has published is running."""
        key = (self.settings.snapshots, 0)
        return [LEARNER_CLIENT_ID + self.settings.topic_prefix] if self.end_offsets([key])[key] else []

    def trim(self, topic: str, offset: int) -> None:
        """The mock drops old records by itself."""


def embedded_settings(address: str) -> Settings:
    # The mock answers an empty fetch only when its whole wait is over, even if records come meanwhile.
    return Settings(address, properties={"fetch.wait.max.ms": "10"}, cluster_class=EmbeddedCluster)


@contextmanager
def embedded_broker() -> Iterator[Settings]:
    """It listens on loopback, and lives in this process."""
    host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = host.list_topics(timeout=10).brokers.values()
    yield embedded_settings(f"{broker.host}:{broker.port}")
