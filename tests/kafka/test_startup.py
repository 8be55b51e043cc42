"""A learner either comes to lead, or stops at its start with one line."""

import pytest

from stream import Client
from stream.errors import InputError
from stream.kafka.settings import Settings
from tests.support.broker import Broker
from tests.support.processes import Site, until
from tests.support.traffic import counted, leading, page_toml, running

ROOMY = """
socket.timeout.ms=60000
delivery.timeout.ms=300000
transaction.timeout.ms=600000
max.in.flight.requests.per.connection=100
reconnect.backoff.ms=1500
queue.buffering.max.ms=20
compression.codec=gzip
"""


def use_properties(site, text):
    (site.folder / "kafka.properties").write_text(text)
    site.variables["MVT_KAFKA_CONFIG"] = str(site.folder / "kafka.properties")


def test_values_that_suit_most_clients_are_capped_for_the_rest(site):
    use_properties(site, ROOMY)
    running(site, page_toml(window="1h"))
    where = {"topic_prefix": site.settings.topic_prefix, "kafka_config": site.variables["MVT_KAFKA_CONFIG"]}
    with Client(site.settings.bootstrap_servers, **where) as client:
        client.wait_ready("page", 60).decide("page", record=True)
    counted(site, open=1)


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("learn --metrics-port 0", "retries=0"),
        ("learn --metrics-port 0", "max.poll.interval.ms=10000"),
        ("serve --port 0", "receive.message.max.bytes=1000000"),
    ],
)
def test_a_value_with_which_some_client_cannot_be_built_stops_the_start(site, command, line):
    use_properties(site, line)
    done = site.run(*command.split(), check=False)
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith("error: --kafka-config: Failed to create ")
    assert line.split("=")[0] in done.stderr.splitlines()[-1]


def test_a_client_refuses_what_only_its_consumer_would_trip_on(site):
    with pytest.raises(InputError, match=r"fetch\.max\.bytes"):
        Client(site.settings.bootstrap_servers, kafka_config={"fetch.max.bytes": "1000"})


def test_the_group_protocol_does_not_follow_librdkafkas_default():
    assert Settings().client_config({"group.id": "mvt"})["group.protocol"] == "classic"


def test_the_first_learner_waits_for_a_group_coordinator(java, tmp_path):
    # Kafka makes its offsets topic when a group is first used, and cannot until enough brokers have started.
    first = Broker(tmp_path / "first", extra={"offsets.topic.replication.factor": 2})
    second = Broker(tmp_path / "second")
    second.config |= {
        "process.roles": "broker",
        "node.id": 2,
        "controller.quorum.voters": first.config["controller.quorum.voters"],
        "listeners": f"PLAINTEXT://{second.address}",
        "offsets.topic.replication.factor": 2,
    }
    site = Site(first.address, tmp_path)
    try:
        first.start()
        learner = site.learner()
        until(lambda: "coordinator is not ready" in learner.log(), 90, learner.log)
        assert learner.get("/readyz").status_code == 503
        second.start()
        leading(learner)
    finally:
        site.close()
        second.stop()
        first.stop()
