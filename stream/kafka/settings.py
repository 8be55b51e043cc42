"""Where Kafka is, what the topics are called, and the user's client properties."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stream.errors import InputError

if TYPE_CHECKING:
    from stream.kafka.cluster import Cluster

INPUT_PARTITIONS = 6

# The guarantees rest on these, so a properties file may not set them.
RESERVED = frozenset(
    {
        "acks",
        "allow.auto.create.topics",
        "auto.offset.reset",
        "delivery.report.only.error",
        "enable.auto.commit",
        "enable.idempotence",
        "enable.partition.eof",
        "group.id",
        "group.instance.id",
        "group.protocol",
        "isolation.level",
        "partition.assignment.strategy",
        "request.required.acks",
        "test.mock.num.brokers",
        "transactional.id",
    }
)

# librdkafka has two names for these. Under one name, it is clear whether the user's value or ours counts.
_ALIASES = {
    "compression.codec": "compression.type",
    "delivery.timeout.ms": "message.timeout.ms",
    "fetch.message.max.bytes": "max.partition.fetch.bytes",
    "max.in.flight.requests.per.connection": "max.in.flight",
    "metadata.broker.list": "bootstrap.servers",
    "queue.buffering.max.ms": "linger.ms",
}
_IDEMPOTENT_IN_FLIGHT = 5  # the most that Kafka allows
_DEFAULT_TRANSACTION_MS = 60_000


@dataclass(frozen=True)
class Settings:
    bootstrap_servers: str = "127.0.0.1:9092"
    topic_prefix: str = "mvt"
    group: str = "mvt"
    impressions_topic: str | None = None
    conversions_topic: str | None = None
    properties: Mapping[str, str] = field(default_factory=dict, repr=False)  # may hold secrets
    cluster_class: "type[Cluster] | None" = field(default=None, repr=False)  # the demo's mock broker has its own

    @classmethod
    def resolve(
        cls,
        bootstrap_servers: str | None = None,
        *,
        topic_prefix: str | None = None,
        group: str | None = None,
        kafka_config: str | os.PathLike[str] | Mapping[str, str] | None = None,
        impressions_topic: str | None = None,
        conversions_topic: str | None = None,
    ) -> "Settings":
        """Each setting comes from its argument, else from its MVT_ variable, else from its default."""
        config = kafka_config or os.environ.get("MVT_KAFKA_CONFIG") or {}
        given = config if isinstance(config, Mapping) else read_properties(Path(config), "--kafka-config")
        properties = _under_usual_names(given)
        servers = properties.pop("bootstrap.servers", cls.bootstrap_servers)
        return cls(
            bootstrap_servers or os.environ.get("MVT_BOOTSTRAP_SERVERS") or servers,
            topic_prefix or os.environ.get("MVT_TOPIC_PREFIX") or cls.topic_prefix,
            group or os.environ.get("MVT_GROUP") or cls.group,
            impressions_topic or os.environ.get("MVT_IMPRESSIONS_TOPIC"),
            conversions_topic or os.environ.get("MVT_CONVERSIONS_TOPIC"),
            properties,
        )

    def __post_init__(self) -> None:
        for key in sorted(RESERVED & self.properties.keys()):
            raise InputError(f"--kafka-config: remove {key}; mvt-stream sets it to keep its guarantees")
        for option, name, most in (
            ("--topic-prefix", self.topic_prefix, 100),
            ("--group", self.group, 100),
            ("--impressions-topic", self.impressions, 249),
            ("--conversions-topic", self.conversions, 249),
        ):
            if not re.fullmatch(rf"[A-Za-z0-9._-]{{1,{most}}}", name):
                raise InputError(f"{option}: {name!r} must be 1 to {most} letters, digits, '.', '_' or '-'")
        if self.impressions == self.conversions:
            raise InputError("--conversions-topic: must differ from --impressions-topic")

    @property
    def impressions(self) -> str:
        return self.impressions_topic or f"{self.topic_prefix}.impressions"

    @property
    def conversions(self) -> str:
        return self.conversions_topic or f"{self.topic_prefix}.conversions"

    @property
    def snapshots(self) -> str:
        return f"{self.topic_prefix}.snapshots"

    @property
    def dead_letters(self) -> str:
        return f"{self.topic_prefix}.dead-letters"

    @property
    def commands(self) -> str:
        return f"{self.topic_prefix}.commands"

    @property
    def trials(self) -> str:
        return f"{self.topic_prefix}.trials"

    @property
    def tallies(self) -> str:
        """Release 0.1.0 kept its counts here. It is read when upgrading, if it exists."""
        return f"{self.topic_prefix}.tallies"

    @property
    def checkpoints(self) -> str:
        return f"{self.topic_prefix}.checkpoints.{self.group}"

    @property
    def journal(self) -> str:
        return f"{self.topic_prefix}.journal.{self.group}"

    @property
    def visitors(self) -> str:
        return f"{self.topic_prefix}.visitors.{self.group}"

    @property
    def ingest_group(self) -> str:
        return f"{self.group}.ingest"

    def in_group(self, group: str) -> "Settings":
        return replace(self, group=group)

    def client_config(self, own: Mapping[str, object]) -> dict[str, Any]:
        """The user's properties, under those that one client needs for its job."""
        config: dict[str, Any] = {
            "client.id": "mvt-stream",
            "reconnect.backoff.max.ms": max(1000, _number(self.properties.get("reconnect.backoff.ms"))),
            "socket.nagle.disable": True,
            # A topic that a broker made by itself would lack the settings that the learner needs.
            "allow.auto.create.topics": False,
            "log_level": 2,  # faults come through error_cb and results, once each
            "logger": logging.getLogger("stream.librdkafka"),
        }
        if "group.id" in own:
            # librdkafka means to change its default protocol to one that refuses the election's settings.
            config |= {"group.protocol": "classic", "fetch.wait.max.ms": 100}
        config |= {**_under_usual_names(self.properties), "bootstrap.servers": self.bootstrap_servers, **own}

        # One file serves every client, so values that suit the others are capped where librdkafka would refuse them.
        limits = {}
        if "transactional.id" in own or own.get("enable.idempotence"):
            limits["max.in.flight"] = _IDEMPOTENT_IN_FLIGHT
        if "transactional.id" in own:
            transaction_ms = _number(config.setdefault("transaction.timeout.ms", _DEFAULT_TRANSACTION_MS))
            limits |= dict.fromkeys(("socket.timeout.ms", "message.timeout.ms"), transaction_ms)
        return config | {key: most for key, most in limits.items() if _number(config.get(key)) > most}


def _under_usual_names(properties: Mapping[str, str]) -> dict[str, str]:
    return {_ALIASES.get(key, key): value for key, value in properties.items()}


def _number(value: object) -> int:
    """0 for what is no whole number. librdkafka says what is wrong with that."""
    return int(str(value)) if re.fullmatch(r"[0-9]{1,10}", str(value)) else 0


def read_properties(path: Path, option: str) -> dict[str, str]:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "not UTF-8 text"
        raise InputError(f"{option}: {path}: {reason}") from None
    properties = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and line[0] not in "#!":
            key, equals, value = line.partition("=")
            if not equals or not re.fullmatch(r"[\w.]+", key.strip()):
                # The line is not quoted: it may be a secret.
                raise InputError(f"{option}: {path}, line {number}: write it as key=value")
            properties[key.strip()] = value.strip()
    return properties
