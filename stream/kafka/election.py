"""The member of the group that holds the commands topic's partition leads, and the others stand by.

Two may both think they lead for a moment. That is safe: the later one's transactions fence the other's.
"""

import logging
import threading
import time

from confluent_kafka import KafkaError

from stream.errors import InputError, Unavailable
from stream.kafka.cluster import Cluster
from stream.kafka.connect import Denied, check_transaction_properties
from stream.kafka.member import SESSION_MS, Member
from stream.kafka.progress import PartitionKey
from stream.kafka.settings import Settings

log = logging.getLogger(__name__)

# A dead coordinator is replaced, and has forgotten the old sessions, well within this time.
_REJOIN_SECONDS = 30.0
_CANNOT_JOIN = (
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.INVALID_SESSION_TIMEOUT,
    KafkaError.INCONSISTENT_GROUP_PROTOCOL,
)
LEARNER_CLIENT_ID = "mvt-learner:"  # then the topic prefix


class Election(Member):
    """The offsets that it stores are only for lag tools: the checkpoint has the ones that count.

    They are not sent with the transaction, because that call can hang for good if the broker goes away.
    """

    def __init__(self, settings: Settings) -> None:
        """Raises InputError if the user's properties would keep this learner from ever leading."""
        check_transaction_properties(settings)
        self.leading = threading.Event()
        self.joined = False  # whether the group has taken it in, as leader or standby
        self._resign_at: float | None = None
        self._lead = (settings.commands, 0)
        super().__init__(settings, settings.group, LEARNER_CLIENT_ID + settings.topic_prefix, [settings.commands], {})

    def _poll(self) -> None:
        if self._resign_at is not None and time.monotonic() > self._resign_at:
            self._stop_leading()
        super()._poll()

    def _report(self, error: KafkaError) -> None:
        if error.code() in _CANNOT_JOIN:
            self.joined = False
        super()._report(error)

    def _commit(self) -> None:
        if self.leading.is_set():
            super()._commit()

    def _assigned(self, keys: set[PartitionKey]) -> None:
        if self._lead in keys:
            self._resign_at = None
            self.leading.set()
        elif self._resign_at is not None:
            self._stop_leading()
        self.joined = True

    def _revoked(self, keys: set[PartitionKey]) -> None:
        if self._lead in keys:
            self._stop_leading()

    def _session_lost(self, keys: set[PartitionKey]) -> None:
        """The leader carries on until it has joined again and knows. If there is a new leader, it is fenced anyway."""
        if self._lead in keys:
            self._resign_at = time.monotonic() + _REJOIN_SECONDS

    def _stop_leading(self) -> None:
        self.leading.clear()
        self._offsets, self._resign_at = [], None


def has_learner(cluster: Cluster, group: str) -> bool:
    """One that died in the last few seconds may still count. False too if the group has no coordinator."""
    return cluster.settings.topic_prefix in (_member_names(cluster, group, LEARNER_CLIENT_ID) or ())


def check_group_is_free(cluster: Cluster, stop: threading.Event) -> None:
    """Learners on different topics with one transactional id would fence each other for ever."""
    settings = cluster.settings
    if other := unlike_member(cluster, settings.group, LEARNER_CLIENT_ID, settings.topic_prefix, stop):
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
