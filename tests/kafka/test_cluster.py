"""Three brokers with logins, ACLs and a topic policy. One cluster serves all of these tests."""

import json
import re
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest
from confluent_kafka.admin import NewTopic

from stream import Admin, Client
from stream.errors import InputError, Unavailable
from stream.kafka import topics
from stream.kafka.cluster import Brokers, reach
from stream.kafka.creation import expected_durability, replica_choices
from tests.support import chaos, kafka_manual
from tests.support.broker import BRIEF_JAVA
from tests.support.events import LAYOUT
from tests.support.processes import Site, until
from tests.support.shop_events import create_source, example_file, segment
from tests.support.three_brokers import ThreeBrokers
from tests.support.traffic import counted, leading, now, page_toml, producer

README = (Path(__file__).parents[2] / "README.md").read_text()


@pytest.fixture(scope="module")
def brokers(java, tmp_path_factory):
    brokers = ThreeBrokers(tmp_path_factory.mktemp("cluster"))
    yield brokers
    brokers.stop()


@pytest.fixture
def new_site(brokers, tmp_path):
    brokers.revive()
    sites = []

    def new(start_of_name="t"):
        sites.append(Site(brokers.address, tmp_path, start_of_name))
        return sites[-1]

    yield new
    for site in sites:
        site.close()


def login_options(brokers, site, user):
    path = site.folder / f"{user}.properties"
    path.write_text("".join(f"{key}={value}\n" for key, value in brokers.login(user).items()))
    return "--bootstrap-servers", brokers.login_address, "--kafka-config", str(path)


def login_settings(brokers, site, user):
    return replace(site.settings, bootstrap_servers=brokers.login_address, properties=brokers.login(user))


def refusal(call):
    """The message with which it fails, once every broker has heard of the last change to the ACLs."""

    def attempt():
        try:
            call()
        except Unavailable as error:
            return str(error)

    return until(attempt)


def test_the_readmes_loop_runs_from_java_with_only_the_documented_topics_and_rights(brokers, new_site):
    site, admin = new_site(), brokers.admin()
    name, journal = site.settings.group, site.settings.journal
    kafka_manual.create_topics(admin, name)
    source = create_source(site, replicas=3)
    kafka_manual.grant(admin, [*kafka_manual.rights(name), ("ingest", "Topic", source, "Read")])
    kafka_manual.grant(admin, [("operator", "Topic", source, "Describe")])
    operator = login_options(brokers, site, "operator")
    checkout = re.search(r"```toml\n(.*?)```", README, re.S)[1].replace('"30m"', '"3s"\ngrace = "3s"')
    applied = site.apply(checkout, *operator)
    assert not applied.stderr
    learner = site.learner(*login_options(brokers, site, "learner"))
    worker = site.worker(*login_options(brokers, site, "worker")).ready()
    until(lambda: worker.metric("mvt_snapshot_sequence"), 120, learner.log)

    requests = re.findall(r"curl http://127.0.0.1:8080(\S+)[\s\\]+-d '(.*)'", README)
    arguments = [part for path, body in requests for part in (worker.url + path, body)]
    shop = subprocess.run(
        [*BRIEF_JAVA, Path(__file__).with_name("Shop.java"), *arguments], capture_output=True, check=True
    )
    decision, receipt = map(json.loads, shop.stdout.splitlines())
    assert (decision["id"], receipt["accepted"]) == ("view-1", 1)
    counted(site, "checkout", converted=1, open=0)
    until(lambda: reach(site.settings).start_offsets([(journal, 0)])[journal, 0] > 0, 60, learner.log)

    (sender := producer(site)).produce(source, segment("identify", now(), "a", "u"))
    sender.produce(source, b"not JSON")
    assert not sender.flush(60)
    as_ingest = example_file(site, source), *login_options(brokers, site, "ingest")
    relay = site.ingest(*as_ingest)
    until(lambda: counted(site, "checkout", aliases=1).summary.sources and relay.metric("mvt_ingest_records_total") > 1)
    relay.process.terminate()
    assert relay.process.wait(60) == 0, relay.log()
    assert "not authorized" not in relay.log()
    Admin(login_settings(brokers, site, "operator")).retire(source, keep_trials=True)

    table = site.folder / "past.csv"
    table.write_text("title,image,button,impressions,conversions,value\nplain,none,red,100,5,250\n")
    assert "done" in site.run("import", "checkout", table, *operator).stdout
    assert site.json("status", "checkout", *operator)["learner_running"]
    assert site.json("report", "checkout", *operator)["conversions"] == 6
    ship = ["ship", "title=plain", "image=none", "button=red"]
    for command, *options in (["export"], ["relearn"], ["history"], ship, ["reset", "-y"], ["delete", "-y"]):
        site.run(command, "checkout", *options, *operator)
    site.run("dead-letters", *operator)
    assert worker.metric("mvt_worker_hears_commands")
    assert not learner.metric("mvt_learner_faults_total"), learner.log()
    assert not learner.metric("mvt_journal_trim_failures_total")
    denials = "\n".join(line for each in brokers.brokers.values() for line in each.log() if "Denied" in line)
    assert "DESCRIBE_CONFIGS" in denials  # of the cluster, which is optional
    assert name not in denials


def test_a_missing_right_is_named_with_its_resource(brokers, new_site, caplog):
    site, admin = new_site(), brokers.admin()
    settings, name = site.settings, site.settings.group
    as_operator = reach(login_settings(brokers, site, "operator"))
    assert f"grant Describe on topic {settings.impressions}, " in refusal(lambda: topics.prepare(as_operator))
    assert f"grant Describe on group {name}" in refusal(lambda: as_operator.client_ids(name))
    withheld = {
        ("learner", "Group", name, "Read"): f"Read on group {name}",
        ("learner", "Transactional id", name, "Write"): f"Write on transactional id {name}",
        ("learner", "Topic", settings.checkpoints, "Read"): f"Read on topic {settings.checkpoints}",
        ("learner", "Topic", settings.snapshots, "Write"): f"Write on topic {settings.snapshots}",
        ("learner", "Topic", settings.conversions, "Read"): f"Read on topic {settings.conversions}",
        ("learner", "Topic", settings.journal, "Delete"): f"Delete on topic {settings.journal}",
    }
    kafka_manual.grant(admin, set(kafka_manual.rights(name)) - withheld.keys())
    kafka_manual.grant(admin, [("learner", kind, resource, "Describe") for _, kind, resource, _ in withheld])
    until(lambda: f"grant Create on topic {settings.impressions}, " in refusal(lambda: topics.prepare(as_operator)))
    site.apply(page_toml("1s", "1s"))
    kafka_manual.revoke(admin, [("operator", "Topic", settings.trials, "DescribeConfigs")])
    assert f"grant DescribeConfigs on topic {settings.trials}" in refusal(lambda: topics.prepare(as_operator))

    learner = site.learner(*login_options(brokers, site, "learner"))
    *until_it_learns, trim = withheld.items()
    for right, words in until_it_learns:
        until(lambda: f"not authorized; grant {words}" in learner.log(), 90, learner.log)  # noqa: B023 (called at once)
        kafka_manual.grant(admin, [right])
    with Client(login_settings(brokers, site, "worker")) as client:
        until(lambda: leading(learner) and "page" in json.dumps(site.json("status")))
        client.wait_ready("page", 60)
        client.decide("page", visitor="v", record=True)
        until(lambda: learner.metric("mvt_journal_trim_failures_total"), 90, learner.log)
        assert f"not authorized; grant {trim[1]}" in learner.log()
        # A worker that may not read the commands says so, and still hears of a control through the learner.
        follower, read_commands = client._connection.follower, ("worker", "Topic", settings.commands, "Read")
        kafka_manual.grant(admin, [("worker", "Topic", settings.commands, "Describe")])
        kafka_manual.revoke(admin, [read_commands])
        until(lambda: f"grant Read on topic {settings.commands}" in caplog.text)
        Admin(settings).ship("page", LAYOUT)
        until(lambda: client.policy("page").snapshot.shipped)
        with Client(login_settings(brokers, site, "worker")) as later:
            assert later.wait_ready("page", 60).decide("page").layout == LAYOUT
        assert not follower.hears_commands
        kafka_manual.grant(admin, [read_commands])
        until(lambda: follower.hears_commands)

        kafka_manual.revoke(admin, [("worker", "Topic", settings.conversions, "Write")])
        assert f"grant Write on topic {settings.conversions}" in refusal(lambda: client.conversion(visitor="v"))


def test_topics_get_every_setting_that_the_policy_allows(brokers, new_site):
    def created(start_of_name):
        cluster = reach(new_site(start_of_name).settings)
        topics.prepare(cluster)
        wanted = kafka_manual.topic_settings(cluster.settings.group, "Needed", "Better with")
        assert {topic.replicas for topic in cluster.describe(wanted).values()} == {3}
        return cluster.settings, wanted, cluster.configs(wanted)

    _, wanted, configs = created("t")
    assert all(config.items() <= configs[topic].items() for topic, config in wanted.items())

    settings, _, configs = created("capped")
    assert configs[settings.dead_letters]["max.message.bytes"] == str(8 << 20)
    assert configs[settings.snapshots]["segment.bytes"] == str(64 << 20)
    assert configs[settings.snapshots]["min.cleanable.dirty.ratio"] == "0.1"

    settings, _, configs = created("bare")
    needed = kafka_manual.topic_settings(settings.group, "Needed")
    assert all(config.items() <= configs[topic].items() for topic, config in needed.items())

    settings = new_site("expiring").settings
    with pytest.raises(InputError) as refused:
        topics.prepare(reach(settings))
    assert re.findall(r"topic (\S+): the cluster refuses", str(refused.value)) == [
        settings.commands,
        settings.journal,
        settings.visitors,
    ]
    assert "retention is at most 90 days" in str(refused.value)


def test_every_wrong_setting_is_reported_at_once_and_weak_topics_are_named(brokers, new_site, caplog):
    admin, wrong, weak = brokers.admin(), new_site().settings, new_site().settings
    by_hand = [NewTopic(name, 1, 3) for name in (wrong.impressions, wrong.commands, wrong.snapshots)]
    by_hand += [NewTopic(weak.dead_letters, 1, 2), NewTopic(weak.trials, 1, 3, config={"cleanup.policy": "compact"})]
    for done in admin.create_topics(by_hand).values():
        done.result()
    time.sleep(1)  # for every broker to hear of them
    with pytest.raises(InputError) as refused:
        topics.prepare(reach(wrong))
    assert re.findall(r"--topic (\S+) --add-config (\S+)`", str(refused.value)) == [
        (wrong.impressions, "message.timestamp.type=LogAppendTime"),
        (wrong.commands, "retention.ms=-1"),
        (wrong.snapshots, "cleanup.policy=compact"),
    ]
    assert not reach(wrong).describe([wrong.journal])[wrong.journal].partitions

    topics.prepare(reach(weak))
    few_replicas, few_in_sync = caplog.messages
    assert re.search(f"{weak.dead_letters} .* replicas from 2 to 3 .* min.insync.replicas from 1 to 2", few_replicas)
    assert re.search(f"{weak.trials} [^:]*: raise its min.insync.replicas from 1 to 2", few_in_sync)


def test_nothing_is_lost_with_one_broker_left_dead(brokers, new_site):
    counts = chaos.run(new_site(), brokers, seed=3, impressions=20_000, kills=1, outages=0, pauses=0, seconds=30)
    assert counts["page"].converted > 300


def test_a_dead_broker_gives_no_end_offsets_and_new_topics_still_get_three_replicas(brokers, new_site):
    admin, settings, allowed, restricted = brokers.admin(), new_site().settings, new_site(), new_site()
    name = settings.impressions
    admin.create_topics([NewTopic(name, 2, replica_assignment=[[1], [3]])])[name].result()
    cluster, keys = reach(settings), [(name, 0), (name, 1)]
    until(lambda: cluster.describe([name])[name].leaders == (1, 3))
    assert cluster.end_offsets(keys) == dict.fromkeys(keys, 0)
    brokers.kill(3)
    with pytest.raises(Unavailable, match=f"cannot get the offsets of {name}"):
        cluster.end_offsets(keys)
    brokers.wait_for_live_brokers()

    names = kafka_manual.topic_settings(restricted.settings.group)
    rights = [
        ("creator", "Topic", name, right) for name in names for right in ("Create", "Describe", "DescribeConfigs")
    ]
    kafka_manual.grant(brokers.admin(), rights)
    time.sleep(1)  # for every broker to hear of them
    for settings in (allowed.settings, login_settings(brokers, restricted, "creator")):
        cluster, names = reach(settings), kafka_manual.topic_settings(settings.group)
        topics.prepare(cluster)
        assert cluster.brokers().live == 2
        assert {topic.replicas for topic in cluster.describe(names).values()} == {3}
        assert {config["min.insync.replicas"] for config in cluster.configs(names).values()} == {"2"}


def test_a_cluster_whose_defaults_are_higher_keeps_them():
    brokers = Brokers(4, {"default.replication.factor": "5", "min.insync.replicas": "3"})
    assert replica_choices(brokers) == [5, -1]
    assert expected_durability(brokers, 3) == (5, 3)
