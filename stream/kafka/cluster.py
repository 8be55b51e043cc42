"""Everything that is asked of a Kafka cluster besides reading and writing records."""

import logging
import threading
import time
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, MemberDescription, NewTopic, OffsetSpec  # type: ignore[attr-defined]

from stream.errors import Unavailable
from stream.kafka.admin_requests import REFUSED, AdminRequests, error_of, is_final
from stream.kafka.connect import Denied, check_consumer_properties, client, explain, is_denied, translating_errors
from stream.kafka.progress import FLUSH_MS, PartitionKey
from stream.kafka.settings import Settings

log = logging.getLogger(__name__)

ANSWER_SECONDS = 4.0
LEAST_RECORD_BYTES = 1_000_000
_ADMINISTER_SECONDS = 16.0
_NEVER_SECONDS = 3_000.0
_EARLIEST, _LATEST = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]


class TopicInfo(NamedTuple):
    id: str = ""  # a topic that is deleted and created again gets a new one
    partitions: int = 0  # 0 if the topic does not exist
    leaders: tuple[int | None, ...] = ()  # each partition's broker
    replicas: int = 0  # of the partition that has the fewest


class TopicRequest(NamedTuple):
    name: str
    partitions: int
    replicas: int  # -1 for the cluster's default
    config: dict[str, str]


class Brokers(NamedTuple):
    live: int  # brokers that are down are not listed
    config: dict[str, str]  # of one of them; empty if the cluster does not tell


class Cluster:
    """Threads may share it. Methods block for a bounded time, and raise Unavailable."""

    flush_ms = FLUSH_MS  # how long producers get to send what they buffered during an outage

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.trim_failures = 0
        self.requests = AdminRequests(settings)
        self._admin = self.requests.client
        self._group_admin: AdminClient | None = None

    @staticmethod
    def of(settings: Settings) -> "Cluster":
        """Does not wait for a broker. Raises InputError if the user's properties are wrong."""
        return (settings.cluster_class or Cluster)(settings)

    def wait_for_broker(self) -> None:
        self.requests.wait_for_broker()

    def describe(self, names: Collection[str]) -> dict[str, TopicInfo]:
        topics = dict.fromkeys(names, TopicInfo())
        found = self.requests.results(self._describe(names), "describe", "Describe", KafkaError.UNKNOWN_TOPIC_OR_PART)
        for name, topic in found.items():
            leaders = tuple(partition.leader.id if partition.leader else None for partition in topic.partitions)
            replicas = min((len(partition.replicas) for partition in topic.partitions), default=0)
            topics[name] = TopicInfo(str(topic.topic_id), len(leaders), leaders, replicas)
        return topics

    def describe_later(self, name: str) -> Future[TopicInfo]:
        """Never blocks. The future raises Unavailable."""
        answer: Future[TopicInfo] = Future()

        def run() -> None:
            try:
                answer.set_result(self.describe([name])[name])
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=run, name="mvt-describe", daemon=True).start()
        return answer

    def check_may_write(self, names: Collection[str]) -> None:
        """Raises Denied if the cluster says that this login may not write to some of these topics."""
        denied = []
        for name, answer in self._describe(names, with_rights=True).items() if names else ():
            error = error_of(answer)
            rights = None if error else answer.result().authorized_operations
            if is_denied(error) or (rights and not {"WRITE", "ALL"} & {right.name for right in rights}):
                denied.append(name)
        if denied:
            raise Denied(f"cannot write: not authorized; grant Write on topic {', '.join(denied)}")

    def start_offsets(self, keys: Iterable[PartitionKey]) -> dict[PartitionKey, int]:
        return self._offsets(keys, _EARLIEST, IsolationLevel.READ_UNCOMMITTED)

    def end_offsets(self, keys: Iterable[PartitionKey]) -> dict[PartitionKey, int]:
        """These lie beyond any open transaction."""
        return self._offsets(keys, _LATEST, IsolationLevel.READ_UNCOMMITTED)

    def with_open_transaction(self, names: Collection[str]) -> list[str]:
        """Those of these topics whose first partition has one."""
        keys = [(name, 0) for name in names]
        ends, stable = self.end_offsets(keys), self._offsets(keys, _LATEST, IsolationLevel.READ_COMMITTED)
        return [name for name in names if stable[name, 0] < ends[name, 0]]

    def configs(self, names: Collection[str]) -> dict[str, dict[str, str]]:
        """Each topic's settings. A managed service may leave some out."""

        def request(seconds: float) -> dict[str, Future[Any]]:
            resources = [ConfigResource(ConfigResource.Type.TOPIC, name) for name in names]
            return {k.name: v for k, v in self._admin.describe_configs(resources, request_timeout=seconds).items()}

        answers = self.requests.ask(request, _ADMINISTER_SECONDS) if names else {}
        found = self.requests.results(
            answers, "read the settings of", "DescribeConfigs", KafkaError.UNKNOWN_TOPIC_OR_PART
        )
        return {name: _values(entries) for name, entries in found.items()}

    def largest_record(self, topic: str) -> int:
        """In bytes."""
        return int(self.configs([topic]).get(topic, {}).get("max.message.bytes", LEAST_RECORD_BYTES))

    def brokers(self) -> Brokers:
        with translating_errors(self.settings, "list the brokers"):
            ids = list(self._admin.list_topics(self.settings.snapshots, _ADMINISTER_SECONDS).brokers)
        for id in ids[:2]:  # one that has just died is still listed
            resource = ConfigResource(ConfigResource.Type.BROKER, str(id))
            with suppress(KafkaException):
                answer = self._admin.describe_configs([resource], request_timeout=ANSWER_SECONDS)[resource]
                return Brokers(len(ids), _values(answer.result()))
        return Brokers(len(ids), {})

    def create(self, topic: TopicRequest, *, dry_run: bool = False) -> str | None:
        """Returns the cluster's reason if it refuses the topic as asked for. A topic that exists is left alone."""

        def request(seconds: float) -> dict[str, Future[Any]]:
            new = NewTopic(topic.name, topic.partitions, topic.replicas, config=topic.config)
            return self._admin.create_topics(
                [new], validate_only=dry_run, request_timeout=seconds, operation_timeout=seconds
            )

        answers = self.requests.ask(request, _ADMINISTER_SECONDS)
        if (error := error_of(answers[topic.name])) and error.code() in REFUSED:
            return explain(self.settings, error)
        self.requests.results(answers, "create", "Create", KafkaError.TOPIC_ALREADY_EXISTS)
        return None

    def client_ids(self, group: str) -> list[str]:
        """One for each member of the consumer group."""
        return [member.client_id for member in self._members(group)]

    def assigned_topics(self, group: str) -> set[str]:
        """Those of which some member of the consumer group has a partition."""
        assignments = (member.assignment for member in self._members(group) if member.assignment)
        return {each.topic for assignment in assignments for each in assignment.topic_partitions}

    def _members(self, group: str) -> list[MemberDescription]:
        deadline, seconds = time.monotonic() + _ADMINISTER_SECONDS, 2.0
        while True:
            # librdkafka aborts the process if this request times out and its coordinator is found afterwards. So
            # it never times out: it has a client of its own, which is dropped if no answer comes.
            self._group_admin = self._group_admin or client(AdminClient, self.settings, {})
            answer = self._group_admin.describe_consumer_groups([group], request_timeout=_NEVER_SECONDS)[group]
            if not wait([answer], seconds).done:
                self._group_admin, seconds = None, min(2 * seconds, _ADMINISTER_SECONDS / 2)
            elif is_final(error_of(answer)) or time.monotonic() > deadline:
                with translating_errors(self.settings, f"describe group {group}", f"Describe on group {group}"):
                    return list(answer.result().members)
            else:
                time.sleep(0.2)
            if self._group_admin is None and time.monotonic() > deadline - seconds / 2:
                raise Unavailable(f"cannot describe group {group}: its coordinator does not answer")

    def trim(self, topic: str, offset: int) -> None:
        """Deletes the first partition's records before `offset`. Never blocks; a failure is logged and counted."""

        def request(seconds: float) -> dict[str, Future[Any]]:
            (answer,) = self._admin.delete_records([TopicPartition(topic, 0, offset)], request_timeout=seconds).values()
            return {topic: answer}

        def run() -> None:
            try:
                self.requests.results(
                    self.requests.ask(request, _ADMINISTER_SECONDS, [topic]), "delete old records of", "Delete"
                )
            except Unavailable as error:
                self.trim_failures += 1
                log.warning("%s keeps growing: %s", topic, error)

        threading.Thread(target=run, name="mvt-trim", daemon=True).start()

    def _describe(self, names: Collection[str], *, with_rights: bool = False) -> Mapping[str, Future[Any]]:
        return self.requests.ask(
            lambda seconds: self._admin.describe_topics(
                TopicCollection(list(names)), include_authorized_operations=with_rights, request_timeout=seconds
            ),
            ANSWER_SECONDS,
        )

    def _offsets(
        self, keys: Iterable[PartitionKey], which: OffsetSpec, level: IsolationLevel
    ) -> dict[PartitionKey, int]:
        wanted = {TopicPartition(*key): which for key in keys}

        def request(seconds: float) -> dict[PartitionKey, Future[int]]:
            asked = self._admin.list_offsets(wanted, isolation_level=level, request_timeout=seconds)
            return {(each.topic, each.partition): _offset_in(answer) for each, answer in asked.items()}

        offsets = {}
        for key, answer in self.requests.ask(request, ANSWER_SECONDS, {each.topic for each in wanted}).items():
            with translating_errors(self.settings, f"get the offsets of {key[0]}", f"Describe on topic {key[0]}"):
                offsets[key] = answer.result()
        return offsets


def reach(settings: Settings) -> Cluster:
    """A cluster that has answered. Raises Unavailable within seconds otherwise."""
    check_consumer_properties(settings)
    cluster = Cluster.of(settings)
    cluster.wait_for_broker()
    return cluster


def _offset_in(answer: Future[Any]) -> Future[int]:
    """librdkafka reports no error for a partition whose broker did not answer, only a negative offset."""
    offset: Future[int] = Future()

    def settle(_: object) -> None:
        if (failure := answer.exception()) is not None:
            offset.set_exception(failure)
        elif answer.result().offset < 0:
            offset.set_exception(KafkaException(KafkaError(KafkaError._TIMED_OUT, "its broker did not answer")))
        else:
            offset.set_result(answer.result().offset)

    answer.add_done_callback(settle)
    return offset


def _values(entries: Mapping[str, Any]) -> dict[str, str]:
    return {key: entry.value for key, entry in entries.items() if entry.value is not None}
