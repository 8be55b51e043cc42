"""Real processes, real signals, and a real broker."""

import signal
import time

import pytest
from confluent_kafka import OFFSET_END, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic

from stream.control.read import read_summed
from stream.kafka.log import Log, key_of, latest
from tests.support import chaos
from tests.support.events import alias, conversion, impression
from tests.support.processes import until
from tests.support.traffic import admin, counted, leading, now, page_toml, producer, running, send, snapshot_of


def stop(learner):
    learner.process.terminate()
    assert learner.process.wait(15) == 0, learner.log()


def test_a_short_chaos_run_loses_and_doubles_nothing(fragile_site, own_broker):
    counts = chaos.run(fragile_site, own_broker, seed=7, impressions=60_000, kills=3, outages=1, seconds=60)
    assert counts["page"].converted > 1000
    assert counts["visits"].duplicate > 1000
    assert counts["shop"].duplicate_conversions > 100


def test_a_restart_keeps_open_windows_and_the_checkpoint_does_not_grow(site):
    learner = running(site, page_toml(window="1h", more='model = { preset = "paper" }'))
    sizes = []
    for first, last in ((0, 100), (100, 50_000)):
        send(site, [impression(n, now()) for n in range(first, last)])
        counted(site, open=last)
        sizes.append(sum(map(len, latest(site.settings, site.settings.checkpoints).values())))
    assert sizes[1] < sizes[0] + 200
    sequence = snapshot_of(site).sequence
    stop(learner)
    send(site, [impression(n, now()) for n in range(49_990, 50_010)], [conversion(3, now())])
    site.learner()
    assert counted(site, open=50_010, duplicate=10, open_converted=1).sequence > sequence


def test_a_paused_leader_is_replaced_and_returns_to_standby(site):
    first = leading(running(site, page_toml(window="1h")))
    second = site.learner().ready()
    first.process.send_signal(signal.SIGSTOP)
    leading(second)
    send(site, [impression(n, now()) for n in range(10)] + [b"bad"])
    counted(site, open=10, rejected=1)
    first.process.send_signal(signal.SIGCONT)
    until(lambda: not first.metric("mvt_learner_leader"), 30, first.log)
    stop(second)
    leading(first)
    send(site, [impression("more", now())])
    counted(site, open=11, rejected=1, duplicate=0)
    assert site.json("dead-letters")["total"] == 1


def test_no_window_closes_while_the_broker_is_down(fragile_site, own_broker):
    site = fragile_site
    learner = running(site, page_toml(window="4s"))
    prompt, slow = producer(site), producer(site, **{"linger.ms": 200_000})
    start = now()
    send(site, [impression(n, start) for n in range(10)])
    time.sleep(0.3)  # the learner has read them, so its next commit meets the outage
    own_broker.stop()
    for n in range(3):
        slow.produce(site.settings.conversions, conversion(n, start + 1000))
    time.sleep(7)
    own_broker.start()
    until(lambda: admin(site).list_topics(timeout=30).topics[site.settings.impressions].partitions[0].leader > 0)
    for partition in range(6):  # fresh traffic on every partition must not close the windows either
        prompt.produce(site.settings.impressions, impression(f"new{partition}", now()), partition=partition)
        prompt.produce(site.settings.conversions, conversion("nobody", now()), partition=partition)
    assert prompt.flush(30) == 0
    time.sleep(4)
    assert slow.flush(30) == 0
    counted(site, converted=3, unconverted=13, late=0)

    own_broker.stop()
    stop(learner)


@pytest.mark.parametrize("loss", ["expired", "recreated"])
def test_lost_conversions_are_a_gap_and_not_failures(site, loss):
    learner = running(site, page_toml(window="8s"), "--partitions", 1)
    topic, client = site.settings.conversions, admin(site)
    send(site, [impression(n, now()) for n in range(10)], [conversion(0, now())])
    counted(site, open=10)
    if loss == "expired":
        stop(learner)
        send(site, conversions=[conversion(n, now()) for n in range(1, 5)])
        next(iter(client.delete_records([TopicPartition(topic, 0, OFFSET_END)]).values())).result()
        learner = site.learner()
    else:
        client.delete_topics([topic])[topic].result()
        fresh = NewTopic(topic, 2, config={"message.timestamp.type": "LogAppendTime"})
        client.create_topics([fresh])[topic].result()
    counted(site, unknown=10, converted=0, unconverted=0)
    assert "gap:" in learner.log()
    assert learner.metric("mvt_gaps_total", source="conversions") == 1
    assert learner.metric("mvt_lost_records_total") == (4 if loss == "expired" else 0)
    send(site, [impression(n, now()) for n in range(10, 15)], [conversion(10, now())])
    counted(site, unknown=10, converted=1, unconverted=4)


def test_a_topic_recreated_without_append_times_is_not_read_until_that_is_mended(site):
    learner = running(site, page_toml(window="1h"))
    topic, client = site.settings.conversions, admin(site)
    send(site, [impression("a", now())])
    counted(site, open=1)
    client.delete_topics([topic])[topic].result()
    client.create_topics([NewTopic(topic, 1)])[topic].result()
    until(lambda: "--add-config message.timestamp.type=LogAppendTime" in learner.log(), 60, learner.log)
    send(site, conversions=[conversion("a", now())])
    assert not learner.metric("mvt_learner_leader")
    fix = ConfigEntry("message.timestamp.type", "LogAppendTime", incremental_operation=AlterConfigOpType.SET)
    for done in client.incremental_alter_configs([ConfigResource("topic", topic, incremental_configs=[fix])]).values():
        done.result()
    counted(site, matched=1)


def test_journal_records_of_a_transaction_that_never_finished_do_not_count(site):
    learner = running(site, page_toml(window="1h"))
    send(site, [impression("first", now())])
    counted(site, open=1)
    stop(learner)
    # As a broker leaves things when it loses a marker: the dead term's next record, in a transaction still open.
    with Log(site.settings, site.settings.journal) as journal:
        (record,) = journal.to_end()
    term, serial, until_ms = key_of(record).split()
    orphan = producer(site, **{"transactional.id": f"{site.settings.group}-orphan"})
    orphan.init_transactions(30)
    orphan.begin_transaction()
    orphan.produce(site.settings.journal, record.value(), f"{term} {int(serial) + 1} {until_ms}")
    orphan.flush(30)
    for count in (2, 3):
        learner = site.learner()
        send(site, [impression(count, now())])
        counted(site, open=count, unknown=0)
        stop(learner)


def test_a_deleted_checkpoint_topic_starts_the_group_afresh_with_nothing_doubled(site):
    learner = running(site, page_toml(window="1s", grace="3s"))
    send(site, [impression(n, now()) for n in range(10)])
    before = counted(site, unconverted=10)
    client = admin(site)
    client.delete_topics([site.settings.checkpoints])[site.settings.checkpoints].result()
    send(site, [impression("next", now())])
    after = counted(site, unconverted=11)
    assert after.origin.era != before.origin.era, learner.log()
    assert after.sequence > before.sequence
    assert read_summed(site.settings, after).impressions.sum() == 11


def test_the_journal_is_cut_once_a_long_experiment_is_deleted(site):
    site.apply(page_toml(window="30d", name="long"))
    running(site, page_toml(window="1s"))
    send(site, [impression("a", now(), experiment="long")])
    counted(site, "long", open=1)
    site.run("delete", "long", "--yes")

    def cut():
        send(site, [impression("b", now())])
        time.sleep(0.5)
        with Log(site.settings, site.settings.journal) as journal:
            return all(record.offset() > 0 for record in journal.to_end())

    until(cut)


def test_a_lost_journal_is_a_gap_and_what_had_settled_is_kept(site):
    learner = running(site, page_toml(window="6s"))
    send(site, [impression("old", now() - 5000)])
    counted(site, unconverted=1)
    send(site, [impression(n, now() + 900) for n in range(10)], [alias(n, -n, now()) for n in range(1, 101)])
    counted(site, open=10, aliases=100)
    stop(learner)
    client = admin(site)
    journals = [TopicPartition(topic, 0, OFFSET_END) for topic in (site.settings.journal, site.settings.visitors)]
    for deleted in client.delete_records(journals).values():
        deleted.result()
    learner = site.learner()
    counted(site, unconverted=1, unknown=10, open=0, duplicate=0)
    until(lambda: learner.metric("mvt_gaps_total", source="journal") == 1)
    assert learner.metric("mvt_gaps_total", source="visitors") == 1
