"""Everything that is asked of a Kafka cluster besides reading and writing records."""

import logging
import time
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic, OffsetSpec  # type: ignore[attr-defined]

from stream.errors import Unavailable
from stream.kafka.connect import answering, client, explain
from stream.kafka.progress import FLUSH_MS, Place
from stream.kafka.settings import Settings

log = logging.getLogger(__name__)

REACH_SECONDS = 5.0
ANSWER_SECONDS = 4.0
_ADMINISTER_SECONDS = 15.0
_GROUP_SECONDS = 20.0
_EARLIEST, _LATEST = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]
_LOGIN_FAILED = (KafkaError._AUTHENTICATION, KafkaError._SSL)
_COORDINATOR_MOVING = (
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
)


class TopicInfo(NamedTuple):
    id: str  # a topic that is deleted and created again gets a new one
    partitions: int  # 0 if the topic does not exist


class Cluster:
    """One admin client, which threads may share. Methods block for a bounded time, and raise Unavailable."""

    flush_ms = FLUSH_MS  # how long producers get to send what they buffered during an outage

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.trim_failures = 0
        self._cause: KafkaError | None = None  # why a connection last failed
        self._admin = client(AdminClient, settings, {"error_cb": self._note})

    @staticmethod
    def of(settings: Settings) -> "Cluster":
        """Does not wait for a broker. Raises InputError if the user's properties are wrong."""
        return (settings.cluster_class or Cluster)(settings)

    def wait_for_broker(self) -> None:
        deadline, wait = time.monotonic() + REACH_SECONDS, 0.5
        while (left := deadline - time.monotonic()) > 0 and not self._login_failed():
            try:
                self._admin.list_topics(timeout=min(wait, left))
                return
            except KafkaException:
                self._admin.poll(0)
                wait *= 2
        cause = explain(self.settings, self._cause) if self._cause else "no answer"
        raise Unavailable(
            f"cannot reach Kafka at {self.settings.bootstrap_servers} ({cause}); "
            "start it, or check --bootstrap-servers and --kafka-config"
        )

    def describe(self, names: Collection[str]) -> dict[str, TopicInfo]:
        asked = {name: self.describe_later(name) for name in names}
        return {name: answer.result() for name, answer in asked.items()}

    def describe_later(self, name: str) -> Future[TopicInfo]:
        """Never blocks. The future raises Unavailable."""
        answer: Future[TopicInfo] = Future()

        def settle(asked: Future[Any]) -> None:
            if (failure := asked.exception()) is None:
                self._cause = None
                answer.set_result(TopicInfo(str(asked.result().topic_id), len(asked.result().partitions)))
            elif failure.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                answer.set_result(TopicInfo("", 0))
            else:
                cause = explain(self.settings, self._cause or failure.args[0], f"Describe on topic {name}")
                answer.set_exception(Unavailable(f"cannot describe {name}: {cause}"))

        self._admin.poll(0)
        self._admin.describe_topics(TopicCollection([name]), request_timeout=ANSWER_SECONDS)[name].add_done_callback(
            settle
        )
        return answer

    def start_offsets(self, places: Iterable[Place]) -> dict[Place, int]:
        return self._offsets(places, _EARLIEST, IsolationLevel.READ_UNCOMMITTED)

    def end_offsets(self, places: Iterable[Place]) -> dict[Place, int]:
        """These lie beyond any open transaction."""
        return self._offsets(places, _LATEST, IsolationLevel.READ_UNCOMMITTED)

    def with_open_transaction(self, names: Collection[str]) -> list[str]:
        """Those of these topics whose first partition has one."""
        places = [(name, 0) for name in names]
        ends, stable = self.end_offsets(places), self._offsets(places, _LATEST, IsolationLevel.READ_COMMITTED)
        return [name for name in names if stable[name, 0] < ends[name, 0]]

    def configs(self, names: Collection[str]) -> dict[str, dict[str, str]]:
        resources = [ConfigResource(ConfigResource.Type.TOPIC, name) for name in names]
        asked = self._admin.describe_configs(resources, request_timeout=_ADMINISTER_SECONDS) if names else {}
        configs = {}
        for topic, answer in asked.items():
            with answering(self.settings, f"describe {topic.name}", f"DescribeConfigs on topic {topic.name}"):
                configs[topic.name] = {key: entry.value for key, entry in answer.result().items()}
        return configs

    def largest_record(self, topic: str) -> int:
        """In bytes."""
        return int(self.configs([topic])[topic]["max.message.bytes"])

    def create(self, plans: Mapping[str, tuple[int, dict[str, str]]]) -> None:
        """Creates topics from their partition counts and settings."""
        with answering(self.settings, "set up the topics"):
            copies = min(3, len(self._admin.list_topics(timeout=_ADMINISTER_SECONDS).brokers))
            shared = {"min.insync.replicas": str(max(1, copies - 1)), "max.message.bytes": "1048588"}
            topics = [NewTopic(name, count, copies, config=shared | config) for name, (count, config) in plans.items()]
            seconds = _ADMINISTER_SECONDS
            for created in self._admin.create_topics(
                topics, request_timeout=seconds, operation_timeout=seconds
            ).values():
                try:
                    created.result()
                except KafkaException as error:
                    if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                        raise
        deadline = time.monotonic() + seconds  # brokers hear of a topic a moment after the controller
        while not all(topic.partitions for topic in self.describe(plans).values()) and time.monotonic() < deadline:
            time.sleep(0.05)

    def client_ids(self, group: str) -> list[str]:
        """One for each member of the consumer group."""
        deadline = time.monotonic() + _GROUP_SECONDS
        with answering(self.settings, f"describe group {group}", f"Describe on group {group}"):
            while True:
                try:
                    found = self._admin.describe_consumer_groups([group], request_timeout=_GROUP_SECONDS)
                    return [member.client_id for member in found[group].result().members]
                except KafkaException as error:
                    if error.args[0].code() not in _COORDINATOR_MOVING or time.monotonic() > deadline:
                        raise
                    time.sleep(0.2)

    def trim(self, topic: str, offset: int) -> None:
        """Deletes the first partition's records before `offset`. Never blocks; a failure is logged and counted."""

        def report(answer: Future[Any]) -> None:
            if (failure := answer.exception()) is not None:
                self.trim_failures += 1
                cause = explain(self.settings, failure.args[0], f"Delete on topic {topic}")
                log.warning("cannot delete old records of %s, so it keeps growing: %s", topic, cause)

        for answer in self._admin.delete_records([TopicPartition(topic, 0, offset)]).values():
            answer.add_done_callback(report)

    def _offsets(self, places: Iterable[Place], which: OffsetSpec, level: IsolationLevel) -> dict[Place, int]:
        wanted = {TopicPartition(*place): which for place in places}
        offsets = {}
        for at, answer in self._admin.list_offsets(
            wanted, isolation_level=level, request_timeout=ANSWER_SECONDS
        ).items():
            with answering(self.settings, f"get the offsets of {at.topic}", f"Describe on topic {at.topic}"):
                offsets[at.topic, at.partition] = answer.result().offset
        return offsets

    def _note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN and not self._login_failed():  # the first says nothing of why
            self._cause = error

    def _login_failed(self) -> bool:
        return self._cause is not None and self._cause.code() in _LOGIN_FAILED


def reach(settings: Settings) -> Cluster:
    """A cluster that has answered. Raises Unavailable within seconds otherwise."""
    cluster = Cluster.of(settings)
    cluster.wait_for_broker()
    return cluster
