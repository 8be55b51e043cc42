"""Follows the snapshot topic, and keeps a policy for each experiment's latest good snapshot.

A pass reads the topic from its start. Until it reaches the end it only notes each experiment's newest record, so a
long backlog costs little and no old snapshot is ever served. Should one of those records prove bad, the pass is made
again with every record parsed. A recreated or repartitioned topic gets a new pass too.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, TopicCollection
from confluent_kafka import TopicPartition as Partition
from confluent_kafka.admin import AdminClient

from stream.decide.policy import Policy
from stream.errors import InputError
from stream.kafka.connect import client, explain
from stream.kafka.settings import Settings
from stream.records.envelope import unseal
from stream.records.snapshot import Origin, read_record

log = logging.getLogger(__name__)

Skip: TypeAlias = Literal["unreadable", "older"]

_LOOK_SECONDS = 1.0  # between looks at the topic's identity
_ANSWER_SECONDS = 5.0
_POLL_SECONDS = 0.2
_REPEAT_LOG_SECONDS = 60.0


class _Head(msgspec.Struct):
    """As much of a snapshot record as says whose it is."""

    origin: Origin


class _Topic(NamedTuple):
    id: str
    partitions: int


class _Pass:
    """Sifts the records of one reading of the topic."""

    def __init__(self, partitions: int, *, careful: bool) -> None:
        self.unfinished = set(range(partitions))
        self.careful = careful
        self.skipped: Counter[tuple[Skip, str]] = Counter()
        self._origins: dict[str, Origin] = {}
        self._newest: dict[str, bytes | Policy | None] = {}

    def add(self, record: bytes | None) -> None:
        try:
            origin = unseal("snapshot", record, _Head).origin
            if origin.name in self._origins and self._origins[origin.name].follows(origin):
                self.skipped["older", "a later one came before it"] += 1
                return
            self._newest[origin.name] = _policy(record) if self.careful else record
            self._origins[origin.name] = origin
        except InputError as error:
            self.skipped["unreadable", str(error)[:200]] += 1

    def take(self) -> list[tuple[Origin, Policy | None]]:
        """What is new, with None for a deletion. Raises InputError if a record that was only noted is bad."""
        newest, self._newest, self.careful = self._newest, {}, True
        return [(self._origins[name], _policy(new) if isinstance(new, bytes) else new) for name, new in newest.items()]


def _policy(record: bytes | None) -> Policy | None:
    _, snapshot = read_record(record)
    return None if snapshot is None else Policy(snapshot)


class Follower:
    """Works on a thread of its own, through any outage. `policies` is replaced whole, so readers need no lock."""

    def __init__(
        self, settings: Settings, on_skip: Callable[[Skip, int], None], inherited: Mapping[str, Policy] | None = None
    ) -> None:
        self.policies: Mapping[str, Policy] = inherited or {}
        self.ready = inherited is not None
        self.connected = False
        self.trouble = "no answer yet"
        self._changed = threading.Condition()
        self._settings, self._on_skip = settings, on_skip
        self._origins = {name: policy.snapshot.origin for name, policy in self.policies.items()}
        self._admin: AdminClient | None = None
        self._consumer: Consumer | None = None
        self._topic: _Topic | None = None
        self._pass = _Pass(0, careful=True)
        self._asked: Future[Any] | None = None
        self._look_at = 0.0
        self._cause: KafkaError | None = None
        self._logged_at: dict[str, float] = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mvt-snapshots", daemon=True)
        self._thread.start()

    def wait(self, seconds: float, experiment: str | None = None) -> None:
        """Returns when it is ready and has the experiment, if one is named, or when the time is up."""
        with self._changed:
            self._changed.wait_for(lambda: self.ready and (experiment is None or experiment in self.policies), seconds)

    def close(self) -> None:
        self._stop.set()
        self._thread.join(_ANSWER_SECONDS)

    def _run(self) -> None:
        while not self._stop.is_set():
            try:
                self._look()
                self._read()
            except Exception as error:  # were this thread to end, the policies would grow stale for good
                self._report(error.args[0] if isinstance(error, KafkaException) else error)
                self._topic = None
                self._stop.wait(_LOOK_SECONDS)
        self._drop_consumer()
        self._admin = self._asked = None

    def _look(self) -> None:
        """Asks what the topic is now, without waiting for the answer."""
        name = self._settings.snapshots
        if self._admin is None:
            self._admin = client(AdminClient, self._settings, {"error_cb": self._note})
        self._admin.poll(0)
        if self._settings.embedded:
            if self._topic is None:
                found = self._admin.list_topics(name, timeout=_ANSWER_SECONDS).topics[name]
                if found.error:
                    raise KafkaException(found.error)
                self._found(_Topic("", len(found.partitions)))
        elif self._asked is None:
            if time.monotonic() >= self._look_at:
                topics = TopicCollection([name])
                self._asked = self._admin.describe_topics(topics, request_timeout=_ANSWER_SECONDS)[name]
        elif self._asked.done():
            asked, self._asked, self._look_at = self._asked, None, time.monotonic() + _LOOK_SECONDS
            try:
                self._found(_Topic(str(asked.result().topic_id), len(asked.result().partitions)))
            except KafkaException as error:
                if error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                    self._found(_Topic("", 0))
                else:
                    self._report(self._cause or error.args[0])

    def _found(self, topic: _Topic) -> None:
        if self._logged_at.pop("kafka", None) is not None:
            log.info("Kafka answers again")
        self.connected, self._cause, self.trouble = True, None, "still reading it"
        if topic != self._topic:
            if not topic.partitions:
                log.warning("topic %s does not exist; `mvt-stream apply` creates it", self._settings.snapshots)
            self._begin(topic, careful=False)

    def _begin(self, topic: _Topic, *, careful: bool) -> None:
        # A new consumer each time: an old one would remember the leader epochs of a deleted topic.
        self._drop_consumer()
        self._pass = _Pass(topic.partitions, careful=careful)
        if topic.partitions:
            own = {
                "group.id": f"{self._settings.group}.workers",  # required, though never joined
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "isolation.level": "read_committed",
                "auto.offset.reset": "earliest",
                "fetch.wait.max.ms": 20 if self._settings.embedded else 100,
                "fetch.queue.backoff.ms": 10,
                "queued.max.messages.kbytes": 16_384,
            }
            self._consumer = client(Consumer, self._settings, own)
            name = self._settings.snapshots
            self._consumer.assign([Partition(name, number, OFFSET_BEGINNING) for number in range(topic.partitions)])
        self._topic = topic

    def _drop_consumer(self) -> None:
        if self._consumer is not None:
            self._consumer.close()
            self._consumer = None

    def _read(self) -> None:
        if self._consumer is None:
            self._stop.wait(0.01 if self._asked else _POLL_SECONDS)
        elif (first := self._consumer.poll(_POLL_SECONDS)) is not None:
            for message in [first, *self._consumer.consume(100, 0)]:
                self._sift(message)
        if self._topic is not None and not self._pass.unfinished:
            try:
                self._publish(self._pass.take())
            except InputError:
                self._begin(self._topic, careful=True)

    def _sift(self, message: Message) -> None:
        error = message.error()
        if error is None:
            self._pass.add(message.value())
        elif error.code() == KafkaError._PARTITION_EOF:  # the end of what is committed
            self._pass.unfinished.discard(message.partition())
        elif error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED or error.fatal():
            raise KafkaException(error)

    def _publish(self, news: list[tuple[Origin, Policy | None]]) -> None:
        while self._pass.skipped:
            (reason, detail), count = self._pass.skipped.popitem()
            self._on_skip(reason, count)
            self._warn(reason, f"skipped a snapshot: {detail!r}")
        if self.ready and not news:
            return
        policies = dict(self.policies)
        for origin, policy in news:
            if origin.name in self._origins and self._origins[origin.name].follows(origin):
                self._on_skip("older", 1)
                continue
            self._origins[origin.name] = origin
            if policy is None:
                policies.pop(origin.name, None)
            else:
                policies[origin.name] = policy
        with self._changed:
            self.policies, self.ready = policies, True
            self._changed.notify_all()

    def _note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:  # which says nothing of why
            self._cause = error

    def _report(self, error: object) -> None:
        self.connected, self.trouble = False, explain(self._settings, error)
        self._warn("kafka", f"cannot read {self._settings.snapshots}, and will keep trying: {self.trouble}")

    def _warn(self, subject: str, message: str) -> None:
        if subject not in self._logged_at or time.monotonic() > self._logged_at[subject] + _REPEAT_LOG_SECONDS:
            self._logged_at[subject] = time.monotonic()
            log.warning("%s", message)
