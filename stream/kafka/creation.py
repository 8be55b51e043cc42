"""Creates a topic with as many of the wanted replicas and settings as the cluster accepts.

Managed services and topic policies refuse some settings, and do not say in a standard way which. So each choice is
put to the cluster as a dry run first.
"""

import logging
from typing import NamedTuple

from stream.kafka.cluster import Brokers, Cluster, TopicRequest

log = logging.getLogger(__name__)

_REPLICAS = 3
_CLUSTER_DEFAULT = -1


class Durability(NamedTuple):
    replicas: int
    in_sync: int  # min.insync.replicas


def expected_durability(brokers: Brokers, replicas: int) -> Durability:
    """The least that a topic which now has this many replicas should have on this cluster."""
    replicas = max(replicas, int(brokers.config.get("default.replication.factor", 1)), min(_REPLICAS, brokers.live))
    in_sync = max(int(brokers.config.get("min.insync.replicas", 1)), 2 if replicas >= _REPLICAS else 1)
    return Durability(replicas, min(in_sync, replicas))


def create(
    cluster: Cluster,
    brokers: Brokers,
    name: str,
    partitions: int,
    needed: dict[str, str],
    tuning: list[tuple[str, str]],
) -> str | None:
    """Returns the cluster's reason if it refuses even the `needed` settings.

    Where `tuning` has several values for a key, the last that the cluster accepts is used.
    """
    refusal = None
    for replicas in replica_choices(brokers):
        in_sync = expected_durability(brokers, replicas).in_sync
        durable = needed | ({"min.insync.replicas": str(in_sync)} if replicas >= _REPLICAS else {})
        for config in (durable | dict(tuning), durable, needed):
            topic = TopicRequest(name, partitions, replicas, config)
            if (refusal := cluster.create(topic, dry_run=True)) is None:
                return cluster.create(_tuned(cluster, topic, tuning))
    return refusal


def replica_choices(brokers: Brokers) -> list[int]:
    """Best first, and none below the cluster's default.

    The live brokers are not counted: a broker that is down is not listed, yet it can be given replicas.
    """
    if "default.replication.factor" not in brokers.config:
        return [_REPLICAS, _CLUSTER_DEFAULT]
    default = int(brokers.config["default.replication.factor"])
    return [*range(max(default, _REPLICAS), default - 1, -1), _CLUSTER_DEFAULT]


def _tuned(cluster: Cluster, topic: TopicRequest, tuning: list[tuple[str, str]]) -> TopicRequest:
    if dict(tuning).items() <= topic.config.items():
        return topic
    for key, value in tuning:
        wider = topic._replace(config=topic.config | {key: value})
        if cluster.create(wider, dry_run=True) is None:
            topic = wider
    if refused := [key for key in dict(tuning) if key not in topic.config]:
        log.info("topic %s: the cluster refuses %s, which it can do without", topic.name, ", ".join(refused))
    return topic
