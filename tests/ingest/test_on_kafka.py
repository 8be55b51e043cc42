"""A shop's own topics drive a revenue experiment, as docs/ingest.md has it. One test shares the processes."""

import json
import random
from collections import Counter
from contextlib import closing

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import NewPartitions

from stream import Admin, Client
from stream.control.read import read_summed
from stream.errors import InputError, Unavailable
from stream.kafka import ingest_member
from stream.kafka.cluster import reach
from stream.kafka.dead_letters import summarise
from stream.kafka.log import Log
from stream.kafka.source_reader import SourceReader
from tests.support.processes import until
from tests.support.registry import avro_order
from tests.support.shop_events import create_source, example_file, segment
from tests.support.traffic import admin, counted, now, producer, running, snapshot_of

W, DAY, VISITORS = 2_000, 86_400_000, 400
PAGE = f"""name = "page"
window = "{W}ms"
grace = "1s"
attribution = "visitor"
goal = {{ metric = "purchase", value = true }}
slots = {{ title = ["plain", "urgent"] }}
"""
TILLS = """
[[conversions]]
topic = "%s"
format = "avro"
metric = "purchase"
fields = { visitor = "guest", time = "at", value = "total" }
"""


class Shop:
    """Writes to its topics, and keeps its own tally. Amounts are whole quarters, so that sums are exact."""

    def __init__(self, site, registry):
        self.events, self.tills = create_source(site), create_source(site, "tills", 1)
        self.registry, self.producer, self.rng = registry, producer(site), random.Random(14)
        self.value, self.buyers, self.conversions, self.copies = Counter(), set(), 0, 0

    def send(self, record):
        # The last partition stays idle, and the producer's clock is a minute fast.
        self.producer.produce(self.events, record, partition=self.rng.randrange(2), timestamp=now() + 60_000)

    def write_history(self):
        for number in range(0, VISITORS, 4):
            self.send(segment("identify", now() - 20 * DAY, f"a{number}", f"u{number}"))
            self.send(
                segment("Order Completed", now() - 19 * DAY, None, f"u{number}", order_id=f"old{number}", total=9)
            )
        self.send(b"not JSON")
        assert not self.producer.flush(60)

    def visit(self, number, shown_ms):
        rng, visitor, user = self.rng, f"a{number}", f"u{number}"
        self.send(segment("page", shown_ms, visitor))
        if number % 4 == 1:
            self.send(segment("identify", shown_ms + rng.randrange(W), visitor, user))
        if number % 8 == 0:  # its order is from before the experiment, so it counts for no trial
            self.send(segment("Order Refunded", shown_ms + 1, None, user, order_id=f"old{number}", total=9))
            self.conversions += 1
        # They logged in weeks ago; just now; as they bought; or never.
        ids = [(None, user), ("null", user), (visitor, user), (visitor, "undefined")][number % 4]
        for order in range(rng.choice([0, 0, 1, 1, 2])):
            total, refund = rng.randrange(40, 400) / 4, rng.choice([0, 0, 2.5])
            delay_ms = rng.choice([W, W + 1, *rng.sample(range(W), 3)])
            for kind, amount in [("Order Completed", total), *[("Order Refunded", refund)] * bool(refund)]:
                copies = rng.choice([1, 1, 2])
                for _ in range(copies):
                    self.send(segment(kind, shown_ms + delay_ms, *ids, order_id=f"{number}-{order}", total=str(amount)))
                self.conversions, self.copies = self.conversions + 1, self.copies + copies - 1
            if delay_ms <= W:
                self.value[visitor] += total - refund
                self.buyers.add(visitor)
        if number % 100 == 0:
            self.producer.produce(self.tills, avro_order(self.registry, visitor, shown_ms, 7.25))
            self.value[visitor] += 7.25
            self.buyers.add(visitor)
            self.conversions += 1


def stop(*services):
    for service in services:
        service.ready().process.terminate()
    for service in services:
        assert service.process.wait(60) == 0, service.log()


def test_segment_events_drive_a_revenue_experiment(site, registry, monkeypatch):
    shop, learner = Shop(site, registry), running(site, PAGE)
    file = example_file(site, shop.events)
    file.write_text(file.read_text() + TILLS % shop.tills)
    site.variables["MVT_SCHEMA_REGISTRY"] = registry.url

    shop.write_history()
    a_dry_run_shows_the_history(site, shop, file)
    first = site.ingest(file)
    until(lambda: first.metric("mvt_ingest_records_total", fate="old") == VISITORS / 4, 90, first.log)
    until(lambda: snapshot_of(site).summary.sources, 60, learner.log)
    stop(first)
    rewind(site, shop)

    shown = visit_while_ingest_is_down(site, shop)
    until(lambda: now() > max(each["time"] for each in shown) + 2 * W)
    until(lambda: [holding for *_, holding in snapshot_of(site).summary.sources] == [True, True])
    assert f"{shop.events} holds the watermark" in site.run("status").stdout
    assert learner.metric("mvt_source_delay_seconds", source=shop.events) > 2 * W / 1000

    registry.fault = 503
    pair = [site.ingest(file), site.ingest(file)]
    until(lambda: any(each.metric("mvt_ingest_waiting_for_registry") for each in pair), 90, pair[0].log)
    counted(site, open=VISITORS)
    registry.fault = None

    totals = {"converted": len(shop.buyers), "unconverted": VISITORS - len(shop.buyers), "value": shop.value.total()}
    snapshot = counted(site, open=0, late=0, late_conversions=0, unknown=0, rejected=1, **totals)
    counts = snapshot.counts
    assert counts.duplicate_conversions == shop.copies
    assert counts.matched + counts.waiting + counts.unmatched == shop.conversions
    trials = read_summed(site.settings, snapshot)
    for code, title in enumerate(["plain", "urgent"], 1):
        expected = sum(shop.value[each["visitor"]] for each in shown if each["layout"]["title"] == title)
        assert trials.value[trials.codes[:, 0] == code].sum() == expected
    assert [(cause.reason, cause.count) for cause in summarise(site.settings, 1)] == [("wrong_format", 1)]

    with monkeypatch.context() as patch, pytest.raises(InputError, match="still reading"):
        patch.setattr(ingest_member, "SESSION_MS", 0)
        until(lambda: shop.events in reach(site.settings).assigned_topics(site.settings.ingest_group))
        Admin(site.settings).retire(shop.events)
    stop(*pair)
    retired_sources_let_windows_close(site, shop)


def test_a_partition_that_is_assigned_before_it_is_listed_restarts_the_reader(site):
    """Or nobody would read it, and it would hold the watermark."""
    topic, client = create_source(site, partitions=1), admin(site)
    with closing(SourceReader(reach(site.settings), [(topic, 0), (topic, 1)])) as reader:
        assert not list(reader.poll())
        client.create_partitions([NewPartitions(topic, 2)])[topic].result()
        until(lambda: any((topic, 1) in probe.ends for probe in list(reader.prober.probes)))
        with pytest.raises(Unavailable, match="has a new partition"):
            list(reader.poll())


def a_dry_run_shows_the_history(site, shop, file):
    text, each = site.run("ingest", file, "--dry-run", "--records", 1000).stdout, VISITORS // 4
    assert f"{shop.events}: {2 * each + 1} recent records: {2 * each} relayed, 1 rejected" in text
    assert f"aliases[1]      matched {2 * each}, events {each}\n{'':18}{each} with no alias (previousId or" in text
    assert text.count('"metric":"purchase"') == each


def rewind(site, shop):
    """As if the first instance had died before storing any offset."""
    offsets = [TopicPartition(shop.events, number, 0) for number in range(3)]
    client, group = admin(site), site.settings.ingest_group

    def rewound():  # which Kafka refuses until the group is empty
        answer = client.alter_consumer_group_offsets([ConsumerGroupTopicPartitions(group, offsets)])[group]
        return not answer.exception() and not any(each.error for each in answer.result().topic_partitions)

    until(rewound)


def decide(site, visitors):
    with Client(site.settings) as client:
        client.wait_ready("page", 60)
        for visitor in visitors:
            client.decide("page", visitor=visitor, record=True)


def visit_while_ingest_is_down(site, shop):
    decide(site, (f"a{number}" for number in range(VISITORS)))
    counted(site, open=VISITORS)
    with Log(site.settings, site.settings.impressions) as log:
        shown = [json.loads(record.value()) for record in log.to_end() if record.key() is None]
    for impression in shown:
        shop.visit(int(impression["visitor"][1:]), impression["time"])
    assert not shop.producer.flush(60)
    return shown


def retired_sources_let_windows_close(site, shop):
    decide(site, ["last"])
    counted(site, open=1)
    shop.send(segment("Order Completed", now(), "last", order_id="unread", total=1))
    assert not shop.producer.flush(60)
    operator = Admin(site.settings)
    operator.retire(shop.tills)
    site.run("retire", shop.events, "--reason", "moved")
    counts = counted(site, open=0).counts
    assert counts.unknown >= 1
    assert counts.unconverted <= VISITORS - len(shop.buyers)
    history = "\n".join(event.what for event in operator.history("page")) + "\n"
    assert f"retired the source {shop.tills}\n" in history
    assert f"retired the source {shop.events}, which still had unread records (moved)\n" in history
