"""`stream.Client`."""

import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import wait
from datetime import datetime
from decimal import Decimal
from typing import Self, get_args

from stream.client.connection import WAIT_SECONDS, Connection, confirm, confirmed
from stream.client.records import Event, decision_record, each, parsed
from stream.decide.contexts import Context
from stream.decide.decision import Decision, TokenStatus
from stream.decide.keys import Key
from stream.decide.policy import Policy
from stream.decide.search import Exclude
from stream.errors import InputError
from stream.events.wire import Alias, Conversion, Impression
from stream.kafka.settings import Settings

_START_SECONDS = 10.0
_SEND_RECORDS = 10_000
_SEND_BYTES = 8_000_000


class Client:
    """Follows the snapshot topic, decides in process and emits events. Threads and forked processes may share one.

    Each setting comes from its argument, else its MVT_ variable, else its default. Calls made just after the start wait
    for the first snapshots. Bad arguments raise InputError; Unavailable says that Kafka is away and a retry is safe.
    """

    def __init__(
        self,
        bootstrap_servers: str | Settings | None = None,
        *,
        topic_prefix: str | None = None,
        kafka_config: str | os.PathLike[str] | Mapping[str, str] | None = None,
        impressions_topic: str | None = None,
        conversions_topic: str | None = None,
    ) -> None:
        if isinstance(bootstrap_servers, Settings):
            settings = bootstrap_servers
        else:
            settings = Settings.resolve(
                bootstrap_servers,
                topic_prefix=topic_prefix,
                kafka_config=kafka_config,
                impressions_topic=impressions_topic,
                conversions_topic=conversions_topic,
            )
        self._connection = Connection(settings)
        self._tokens: Counter[tuple[str, TokenStatus]] = Counter()
        self._started_by = time.monotonic() + _START_SECONDS

    @property
    def ready(self) -> bool:
        """Whether the snapshot topic has been read. It stays true through an outage."""
        return self._connection.follower.ready

    def wait_ready(self, experiment: str | None = None, timeout: float = 30.0) -> Self:
        """Blocks until ready and, if one is named, until that experiment has a snapshot. `timeout` is in seconds."""
        self._connection.check_open()
        self._connection.follower.wait(timeout, experiment)
        self._connection.policies()
        if experiment is not None:
            self._connection.policy(experiment)
        return self

    def experiments(self) -> list[str]:
        return sorted(self._started().policies())

    def policy(self, experiment: str) -> Policy:
        """The policy of the latest snapshot. Raises UnknownExperiment."""
        return self._started().policy(experiment)

    def snapshot_age(self, experiment: str) -> float:
        """Seconds since the snapshot in use was published."""
        return max(0.0, time.time() - self.policy(experiment).snapshot.origin.published_ms / 1000)

    def token_counts(self, experiment: str) -> dict[TokenStatus, int]:
        """What became of the tokens that were passed to `decide` in this process."""
        return {status: self._tokens[experiment, status] for status in get_args(TokenStatus)}

    def decide(
        self,
        experiment: str,
        visitor: Key | None = None,
        context: Context | None = None,
        exclude: Exclude | None = None,
        id: Key | None = None,
        *,
        record: bool = False,
        force: Mapping[str, str] | None = None,
        token: str | None = None,
    ) -> Decision:
        """With `record`, also emits the impression and waits briefly; `recorded` says whether Kafka took it."""
        connection = self._started()
        policy = connection.policy(experiment)
        decision = policy.decide(visitor, context, exclude, id, force=force, token=token)
        if decision.token_status:
            self._tokens[experiment, decision.token_status] += 1
        if record:
            receipt = connection.send(Impression, [decision_record(decision, policy.snapshot, visitor, context)])
            wait([receipt], connection.emitter.wait_limit_seconds())
            decision.recorded = confirmed(receipt)
        return decision

    def impression(
        self,
        *,
        id: Key,
        experiment: str,
        layout: Mapping[str, str],
        visitor: Key | None = None,
        context: Context | None = None,
        arm: str | None = None,
        snapshot: int | None = None,
        propensity: float | None = None,
        time: datetime | float | str | None = None,
    ) -> None:
        """Returns once Kafka has it. `time` is an aware datetime, RFC 3339 or epoch milliseconds; by default, now.

        `arm`, `snapshot` and `propensity` are the decision's.
        """
        fields = {"id": id, "experiment": experiment, "layout": layout, "visitor": visitor, "context": context}
        self._send_one(Impression, **fields, arm=arm, snapshot=snapshot, propensity=propensity, time=time)

    def conversion(
        self,
        impression: Key | None = None,
        *,
        visitor: Key | None = None,
        experiment: str | None = None,
        time: datetime | float | str | None = None,
        metric: str | None = None,
        value: float | Decimal | None = None,
        id: Key | None = None,
    ) -> None:
        """Returns once Kafka has it. Name the impression, the visitor or both. Copies of an `id` count once."""
        if isinstance(value, float | Decimal) and not math.isfinite(value):  # JSON would make it null
            raise InputError(f"value: {value} is not finite")
        fields = {"impression": impression, "visitor": visitor, "experiment": experiment}
        self._send_one(Conversion, **fields, time=time, metric=metric, value=value, id=id)

    def alias(self, visitor: Key, alias: Key, *, time: datetime | float | str | None = None) -> None:
        """Says that two visitor ids are one person, as at a login. Returns once Kafka has it."""
        self._send_one(Alias, visitor=visitor, alias=alias, time=time)

    def impressions(self, events: Iterable[Mapping[str, object]]) -> None:
        """Returns once Kafka has them all. If one is unusable, none is sent."""
        self._send_list(Impression, events)

    def conversions(self, events: Iterable[Mapping[str, object]]) -> None:
        """Returns once Kafka has them all. If one is unusable, none is sent."""
        self._send_list(Conversion, events)

    def aliases(self, events: Iterable[Mapping[str, object]]) -> None:
        """Returns once Kafka has them all. If one is unusable, none is sent."""
        self._send_list(Alias, events)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _started(self) -> Connection:
        connection = self._connection
        connection.check_open()
        if not connection.follower.ready:
            connection.follower.wait(self._started_by - time.monotonic())
        return connection

    def _send_one(self, kind: type[Event], **fields: object) -> None:
        self._send(kind, [self._started().record(parsed(kind, fields))])

    def _send_list(self, kind: type[Event], events: Iterable[Mapping[str, object]]) -> None:
        if isinstance(events, Mapping):
            raise InputError("events: give a list of events, not one")
        connection = self._started()
        self._send(kind, each(events, lambda fields: connection.record(parsed(kind, fields))))

    def _send(self, kind: type[Event], records: Sequence[bytes]) -> None:
        """A long list goes in parts, so that it neither fills the producer's queue nor expires in it."""
        size = min(_SEND_RECORDS, _SEND_BYTES // max(map(len, records), default=1))
        for start in range(0, len(records), size):
            receipt = self._connection.send(kind, records[start : start + size])
            wait([receipt], WAIT_SECONDS)
            confirm(receipt)
