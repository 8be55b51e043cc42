"""The member of the group that holds the commands topic's partition leads, and the others stand by.

Two may both think they lead for a moment. That is safe: the later one's transactions fence the other's.
"""

import logging
import threading
import time
from contextlib import suppress

from confluent_kafka import OFFSET_END, Consumer, KafkaError, KafkaException, TopicPartition

from stream.errors import InputError, Unavailable
from stream.kafka.cluster import Cluster
from stream.kafka.connect import Denied, check_transaction_properties, client, explain
from stream.kafka.settings import Settings

log = logging.getLogger(__name__)

SESSION_MS = 6_000  # the least that brokers allow by default
# A dead coordinator is replaced, and has forgotten the old sessions, well within this time.
_REJOIN_SECONDS = 30.0
_CANNOT_JOIN = (
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.INVALID_SESSION_TIMEOUT,
    KafkaError.INCONSISTENT_GROUP_PROTOCOL,
)
_CLIENT_ID = "mvt-learner:"  # then the topic prefix


class Election:
    """Polls on a thread of its own, so that a long restore or compile does not cost the lead."""

    def __init__(self, settings: Settings) -> None:
        """Raises InputError if the user's properties would keep this learner from ever leading."""
        check_transaction_properties(settings)
        self.leading = threading.Event()
        self.joined = False  # whether the group has taken it in, as leader or standby
        self._resign_at: float | None = None
        self._settings = settings
        self._stop = threading.Event()
        self._offsets: list[TopicPartition] = []
        self._sent: list[tuple[str, int, int]] = []
        own = member_of_group(settings, settings.group, _CLIENT_ID + settings.topic_prefix)
        self._consumer = client(Consumer, settings, own | {"on_commit": self._committed})
        self._consumer.subscribe(
            [settings.commands], on_assign=self._assigned, on_revoke=self._revoked, on_lost=self._session_lost
        )
        self._thread = threading.Thread(target=self._run, name="mvt-election", daemon=True)
        self._thread.start()

    def show_progress(self, offsets: list[TopicPartition]) -> None:
        """Sets the group's offsets, soon. They are only for lag tools: the checkpoint has the ones that count.

        They are not sent with the transaction, because that call can hang for good if the broker goes away.
        """
        self._offsets = offsets

    def resign(self) -> None:
        """Hands over at once, if the broker can be told."""
        self._stop.set()
        self._thread.join(2)

    def _run(self) -> None:
        while not self._stop.is_set():
            try:
                message = self._consumer.poll(0.2)
                error = message.error() if message is not None else None
                self._commit()
            except KafkaException as failure:
                error = failure.args[0]
            if error is not None:
                self._report(error)
                self._stop.wait(1)
            if self._resign_at is not None and time.monotonic() > self._resign_at:
                self._stop_leading()
        with suppress(KafkaException):
            self._commit()
        self._consumer.close()  # which waits for that commit

    def _report(self, error: KafkaError) -> None:
        settings = self._settings
        about_topic = error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
        right = f"Read on topic {settings.commands}" if about_topic else f"Read on group {settings.group}"
        cause = explain(settings, error, right)
        if error.code() == KafkaError.INVALID_SESSION_TIMEOUT:
            cause += "; set session.timeout.ms in --kafka-config to at least the brokers' group.min.session.timeout.ms"
        if error.code() in _CANNOT_JOIN:
            self.joined = False
        log.warning("in group %s: %s", settings.group, cause)

    def _commit(self) -> None:
        offsets = self._offsets
        wanted = [(each.topic, each.partition, each.offset) for each in offsets]
        if wanted and wanted != self._sent and self.leading.is_set():
            self._sent = wanted
            self._consumer.commit(offsets=offsets, asynchronous=True)

    def _committed(self, error: KafkaError | None, _: list[TopicPartition]) -> None:
        if error is not None:
            self._sent = []  # so that it is tried again

    def _assigned(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        """Called after every rebalance, with the partitions that are new to this member."""
        consumer.incremental_assign([TopicPartition(each.topic, each.partition, OFFSET_END) for each in partitions])
        consumer.pause(partitions)
        if any(each.partition == 0 for each in partitions):
            self._resign_at = None
            self.leading.set()
        elif self._resign_at is not None:
            self._stop_leading()
        self.joined = True

    def _revoked(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        if any(each.partition == 0 for each in partitions):
            self._stop_leading()

    def _session_lost(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        """The session also runs out when the coordinator's broker dies, and then nobody else can be elected.

        So the leader carries on until it has joined again and knows. If there is a new leader, it is fenced anyway.
        """
        if any(each.partition == 0 for each in partitions):
            self._resign_at = time.monotonic() + _REJOIN_SECONDS

    def _stop_leading(self) -> None:
        self.leading.clear()
        self._offsets, self._resign_at = [], None


def member_of_group(settings: Settings, group: str, client_id: str) -> dict[str, object]:
    """What every consumer that joins a group is set to."""
    return {
        "client.id": client_id,
        "group.id": group,
        "enable.auto.commit": False,
        "partition.assignment.strategy": "cooperative-sticky",  # a new member disturbs the others as little as it can
        "session.timeout.ms": settings.properties.get("session.timeout.ms", SESSION_MS),
        "heartbeat.interval.ms": 500,
    }


def has_learner(cluster: Cluster, group: str) -> bool:
    """One that died in the last few seconds may still count. False too if the group has no coordinator."""
    return cluster.settings.topic_prefix in (_member_names(cluster, group, _CLIENT_ID) or ())


def check_group_is_free(cluster: Cluster, stop: threading.Event) -> None:
    """Learners on different topics with one transactional id would fence each other for ever."""
    settings = cluster.settings
    if other := unlike_member(cluster, settings.group, _CLIENT_ID, settings.topic_prefix, stop):
        raise InputError(f"--group: {settings.group!r} is in use with topic prefix {other!r}; choose another group")


def unlike_member(cluster: Cluster, group: str, kind: str, name: str, stop: threading.Event) -> str | None:
    """The name of a live member whose client id is `kind` and then another name than this one, if there is any.

    A new cluster may be slow to give the group a coordinator. This waits for one, until `stop` is set.
    """
    deadline = None
    while not stop.is_set():
        if (names := _member_names(cluster, group, kind)) is not None:
            if not (others := names - {name}):
                break
            deadline = deadline or time.monotonic() + 2 * SESSION_MS / 1000  # a dead one stays listed for a while
            if time.monotonic() > deadline:
                return min(others)
        stop.wait(0.5)
    return None


def _member_names(cluster: Cluster, group: str, kind: str) -> set[str] | None:
    """What follows `kind` in the members' client ids, or None if the group's coordinator does not answer."""
    try:
        clients = cluster.client_ids(group)
    except Denied:
        raise
    except Unavailable as error:
        log.warning("the group's coordinator is not ready: %s", error)
        return None
    return {name.removeprefix(kind) for name in clients if name.startswith(kind)}
