"""Creates the topics, and checks that existing ones are set up as the guarantees need."""

from collections.abc import Collection
from typing import NamedTuple

from stream.errors import InputError
from stream.kafka.cluster import Cluster
from stream.kafka.settings import INPUT_PARTITIONS, Settings

LEAST_RECORD_BYTES = 1_000_000


class _Need(NamedTuple):
    key: str
    value: str
    why: str


class _Plan(NamedTuple):
    partitions: int
    needs: tuple[_Need, ...]
    tuning: dict[str, str] = {}  # noqa: RUF012 (never changed)


_APPEND_TIME = _Need(
    "message.timestamp.type", "LogAppendTime", "or one producer's wrong clock could close every window"
)
_EVERY_RECORD = _Need("cleanup.policy", "delete", "or compaction would drop records")
_COMPACTED = _Need("cleanup.policy", "compact", "or the latest state would expire")
_FOR_EVER = tuple(_Need(key, "-1", "or state would expire") for key in ("retention.ms", "retention.bytes"))
# Compaction skips the active segment, so small segments keep these topics quick to read.
_SMALL_SEGMENTS = {
    "segment.bytes": str(16 << 20),
    "segment.ms": "600000",
    "min.cleanable.dirty.ratio": "0.1",
    "delete.retention.ms": "600000",
}


def _plans(settings: Settings, partitions: int) -> dict[str, _Plan]:
    return {
        settings.impressions: _Plan(partitions, (_APPEND_TIME, _EVERY_RECORD)),
        settings.conversions: _Plan(partitions, (_APPEND_TIME, _EVERY_RECORD)),
        settings.dead_letters: _Plan(1, (_EVERY_RECORD,), {"max.message.bytes": str(16 << 20)}),
        settings.commands: _Plan(1, (_EVERY_RECORD, *_FOR_EVER), {_APPEND_TIME.key: _APPEND_TIME.value}),
        settings.journal: _Plan(1, (_EVERY_RECORD, *_FOR_EVER), {"segment.bytes": str(64 << 20)}),
        settings.snapshots: _Plan(1, (_COMPACTED,), _SMALL_SEGMENTS),
        settings.checkpoints: _Plan(1, (_COMPACTED,), _SMALL_SEGMENTS),
        settings.trials: _Plan(1, (_COMPACTED,), _SMALL_SEGMENTS),
    }


def prepare(cluster: Cluster, partitions: int = INPUT_PARTITIONS, *, spare: Collection[str] = ()) -> None:
    """Creates what is missing, but for `spare`. Raises InputError if a topic's settings would lose data."""
    settings = cluster.settings
    plans = _plans(settings, partitions)
    existing = [name for name, topic in cluster.describe(plans).items() if topic.partitions]
    for name, config in cluster.configs(existing).items():
        _check(name, plans[name], config, own=name not in (settings.impressions, settings.conversions))
    if missing := {name: plan for name, plan in plans.items() if name not in existing and name not in spare}:
        cluster.create({k: (p.partitions, p.tuning | {n.key: n.value for n in p.needs}) for k, p in missing.items()})


def check(cluster: Cluster) -> None:
    """Like `prepare`, but creates nothing."""
    prepare(cluster, spare=_plans(cluster.settings, 1))


def _check(name: str, plan: _Plan, config: dict[str, str], *, own: bool) -> None:
    wrong = [need for need in plan.needs if config[need.key] != need.value]
    if own and int(config["max.message.bytes"]) < LEAST_RECORD_BYTES:
        wrong.append(_Need("max.message.bytes", "1048588", "or large records would be refused"))
    for key, value, why in wrong:
        raise InputError(
            f"topic {name}: {key} is {config[key]} and must be {value}, {why}; set it with "
            f"`kafka-configs.sh --alter --topic {name} --add-config {key}={value}`"
        )
