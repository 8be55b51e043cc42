"""Plain Kafka producers, and ways to wait for the learner."""

import time

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient

from stream.control.read import published_snapshot, read_published
from stream.records.commands import STEP_KEY, Step
from tests.support.processes import until


def now():
    return time.time_ns() // 1_000_000


def page_toml(window="2s", grace="1s", name="page", more=""):
    slots = 'title = ["plain", "urgent"]\nimage = ["none", "product", "people"]'
    return f'name = "{name}"\nwindow = "{window}"\ngrace = "{grace}"\n{more}\n[slots]\n{slots}\n'


def admin(site):
    return AdminClient({"bootstrap.servers": site.settings.bootstrap_servers, "log_level": 0})


def producer(site, **config):
    own = {"enable.idempotence": True, "log_level": 0, "reconnect.backoff.max.ms": 500, "message.max.bytes": 4 << 20}
    roomy = {"queue.buffering.max.messages": 0, "linger.ms": 5}
    return Producer({"bootstrap.servers": site.settings.bootstrap_servers, **own, **roomy, **config})


def send(site, impressions=(), conversions=(), partition=-1):
    failures = []
    sender = producer(site, **{"delivery.report.only.error": True, "on_delivery": lambda e, _: failures.append(e)})
    for topic, records in ((site.settings.conversions, conversions), (site.settings.impressions, impressions)):
        for record in records:
            sender.produce(topic, record, partition=partition)
    assert sender.flush(60) == 0
    assert not failures


def snapshot_of(site, name="page"):
    return published_snapshot(site.settings, name)


def counted(site, name="page", seconds=90, **expected):
    """Waits for a snapshot with these counts, and returns it."""
    seen = [None]

    def check():
        seen[0] = snapshot = snapshot_of(site, name)
        return snapshot if snapshot and all(getattr(snapshot.counts, k) == n for k, n in expected.items()) else None

    def what():
        logs = "\n".join(service.log()[-6000:] for service in site.services)
        return f"wanted {expected}, saw {seen[0] and seen[0].counts}\n{logs}"

    return until(check, seconds, what)


def leading(learner, seconds=120):
    until(lambda: learner.metric("mvt_learner_leader"), seconds, learner.log)
    return learner


def kill_a_learner_in_a_transaction(site, experiments):
    """Once it has published that many. Returns the producer whose transaction stays open until a learner starts."""
    settings, learner = site.settings, site.learner()
    until(lambda: len(read_published(settings)) == experiments, 120, learner.log)
    learner.kill()
    name, (_, last) = read_published(settings).popitem()
    dying = producer(site, **{"transactional.id": settings.group, "transaction.timeout.ms": 600_000})
    dying.init_transactions(60)
    dying.begin_transaction()
    dying.produce(settings.snapshots, last.to_bytes(), name, partition=0)
    dying.produce(settings.commands, Step(name, "a step").to_bytes(), STEP_KEY + name, partition=0)
    dying.produce(settings.checkpoints, None, "unused", partition=0)
    assert dying.flush(60) == 0
    return dying


def running(site, toml=None, *options):
    """A learner that has published the experiment's prior."""
    site.apply(toml or page_toml(), *options)
    learner = site.learner()
    until(lambda: read_published(site.settings), 120, learner.log)
    return learner
