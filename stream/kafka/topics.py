"""Which topics there are and how they must be set up. Creates those that are missing, and checks the others."""

import functools
import logging
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from stream.errors import InputError
from stream.kafka.cluster import LEAST_RECORD_BYTES, Brokers, Cluster, TopicInfo
from stream.kafka.connect import Denied
from stream.kafka.creation import create, expected_durability
from stream.kafka.settings import INPUT_PARTITIONS, Settings

log = logging.getLogger(__name__)

_APPEAR_SECONDS = 15.0


class _Need(NamedTuple):
    key: str
    value: str
    why: str


class _Plan(NamedTuple):
    partitions: int
    needs: tuple[_Need, ...]
    tuning: tuple[tuple[str, str], ...] = ()  # used if the cluster allows it; a key's later value is the better one


_APPEND_TIME = _Need(
    "message.timestamp.type", "LogAppendTime", "or one producer's wrong clock could close every window"
)
_EVERY_RECORD = _Need("cleanup.policy", "delete", "or compaction would drop records")
_COMPACTED = _Need("cleanup.policy", "compact", "or the latest state would expire")
_FOR_EVER = tuple(_Need(key, "-1", "or state would expire") for key in ("retention.ms", "retention.bytes"))
_RECORD_SIZE = _Need("max.message.bytes", "1048588", "or large records would be refused")
_LARGE_RECORDS = (("max.message.bytes", str(8 << 20)), ("max.message.bytes", str(16 << 20)))
_MEDIUM_SEGMENTS = ("segment.bytes", str(64 << 20))
# Compaction skips the active segment, so small segments keep these topics quick to read.
_COMPACTED_OFTEN = (
    _MEDIUM_SEGMENTS,
    ("segment.bytes", str(16 << 20)),
    ("segment.ms", "600000"),
    ("min.cleanable.dirty.ratio", "0.1"),
    ("delete.retention.ms", "600000"),
)


def _plans(settings: Settings, partitions: int) -> dict[str, _Plan]:
    return {
        settings.impressions: _Plan(partitions, (_APPEND_TIME, _EVERY_RECORD)),
        settings.conversions: _Plan(partitions, (_APPEND_TIME, _EVERY_RECORD)),
        settings.dead_letters: _Plan(1, (_EVERY_RECORD,), _LARGE_RECORDS),
        settings.commands: _Plan(1, (_EVERY_RECORD, *_FOR_EVER), (_APPEND_TIME[:2],)),
        settings.journal: _Plan(1, (_EVERY_RECORD, *_FOR_EVER), (_MEDIUM_SEGMENTS,)),
        settings.visitors: _Plan(1, (_EVERY_RECORD, *_FOR_EVER), (_MEDIUM_SEGMENTS,)),
        settings.snapshots: _Plan(1, (_COMPACTED,), _COMPACTED_OFTEN),
        settings.checkpoints: _Plan(1, (_COMPACTED,), _COMPACTED_OFTEN),
        settings.trials: _Plan(1, (_COMPACTED,), _COMPACTED_OFTEN),
    }


def prepare(cluster: Cluster, partitions: int = INPUT_PARTITIONS, *, skip: Collection[str] = ()) -> None:
    """Creates the topics that are missing, except those in `skip`, and warns of any with too few replicas.

    Raises InputError, with every wrong setting, if a topic would lose data or the cluster refuses to create it.
    """
    plans = _plans(cluster.settings, partitions)
    topics, brokers = cluster.describe(plans), cluster.brokers()
    missing = {name: plan for name, plan in plans.items() if not topics[name].partitions and name not in skip}
    configs = _checked_configs(cluster, plans, topics)
    if missing:
        topics |= _create(cluster, brokers, missing)
        configs = _checked_configs(cluster, plans, topics)
    _warn_if_weak(brokers, topics, configs)


def check(cluster: Cluster) -> None:
    """Like `prepare`, but creates nothing."""
    prepare(cluster, skip=_plans(cluster.settings, 1))


def _create(cluster: Cluster, brokers: Brokers, plans: dict[str, _Plan]) -> dict[str, TopicInfo]:
    refusals, denied = [], []
    for name, plan in plans.items():
        needed = {need.key: need.value for need in plan.needs}
        try:
            if refusal := create(cluster, brokers, name, plan.partitions, needed, [_RECORD_SIZE[:2], *plan.tuning]):
                wanted = ", ".join(f"{key}={value}" for key, value in needed.items())
                refusals.append(f"topic {name}: the cluster refuses to create it with {wanted}: {refusal}")
        except Denied:
            denied.append(name)
    if refusals:
        raise InputError("; ".join(refusals))
    if denied:
        raise Denied(
            f"cannot create a topic: not authorized; grant Create on topic {', '.join(denied)}, "
            "or create them by hand as docs/kafka.md shows"
        )
    deadline = time.monotonic() + _APPEAR_SECONDS  # brokers hear of a topic a moment after the controller
    while True:
        topics = cluster.describe(plans)
        if all(topic.partitions for topic in topics.values()) or time.monotonic() > deadline:
            return topics
        time.sleep(0.05)


def _checked_configs(
    cluster: Cluster, plans: dict[str, _Plan], topics: dict[str, TopicInfo]
) -> dict[str, dict[str, str]]:
    configs = cluster.configs([name for name, topic in topics.items() if topic.partitions])
    inputs = (cluster.settings.impressions, cluster.settings.conversions)
    faults = []
    for name, config in configs.items():
        if wrong := list(_unmet(plans[name], config, learner_writes=name not in inputs)):
            found = ", and ".join(f"{key} is {config[key]} and must be {value}, {why}" for key, value, why in wrong)
            fix = ",".join(f"{key}={value}" for key, value, _ in wrong)
            advice = f"run `kafka-configs.sh --alter --topic {name} --add-config {fix}`"
            if name in inputs:
                advice = f"if others use it, leave it as it is and read it with `mvt-stream ingest`, or else {advice}"
            faults.append(f"topic {name}: {found}; {advice}")
    if faults:
        raise InputError("; ".join(faults))
    return configs


def _unmet(plan: _Plan, config: dict[str, str], *, learner_writes: bool) -> Iterator[_Need]:
    """A setting that the cluster does not show cannot be checked."""
    yield from (need for need in plan.needs if config.get(need.key, need.value) != need.value)
    if learner_writes and int(config.get(_RECORD_SIZE.key, LEAST_RECORD_BYTES)) < LEAST_RECORD_BYTES:
        yield _RECORD_SIZE


def _warn_if_weak(brokers: Brokers, topics: dict[str, TopicInfo], configs: dict[str, dict[str, str]]) -> None:
    for name, config in configs.items():
        replicas = topics[name].replicas
        expected = expected_durability(brokers, replicas)
        in_sync = int(config.get("min.insync.replicas", expected.in_sync))
        fixes = []
        if replicas < expected.replicas:
            fixes.append(f"raise its replicas from {replicas} to {expected.replicas} with kafka-reassign-partitions.sh")
        if in_sync < expected.in_sync:
            fixes.append(f"raise its min.insync.replicas from {in_sync} to {expected.in_sync} with kafka-configs.sh")
        if fixes:
            _warn_once(f"topic {name} is less safe from a broker's failure than it could be: {', then '.join(fixes)}")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
