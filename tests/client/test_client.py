"""`stream.Client`, on Apache Kafka."""

import os
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone

import httpx
import numpy as np
import pytest

from stream import Client, InputError, Policy, Unavailable, UnknownExperiment
from tests.support.broker import free_port
from tests.support.processes import until
from tests.support.serving import LAYOUT, Topics, checkout
from tests.support.snapshots import snapshot_of

SNAPSHOT = snapshot_of(checkout())
SHOWN = {"id": "i1", "experiment": "checkout", "layout": LAYOUT}


@pytest.fixture
def topics(site):
    return Topics(site.settings).create().publish(SNAPSHOT, snapshot_of(checkout(name="cart", attribution="visitor")))


@pytest.fixture
def client(site, topics):
    with Client(site.settings.bootstrap_servers, topic_prefix=site.settings.topic_prefix) as client:
        yield client


def test_it_decides_as_the_policy_does_and_records_only_when_asked(site, topics, client):
    context = {"device": "mobile", "email": "someone@example.com", "cart": {"items": 2}}
    assert client.decide("checkout", "v1", context, id="a") == Policy(SNAPSHOT).decide("v1", context, id="a")
    decision = client.decide("checkout", 17, context, record=True)
    (event,) = topics.events(site.settings.impressions)
    assert decision.recorded is True
    assert event.pop("time") == pytest.approx(time.time() * 1000, abs=60_000)
    assert event == SHOWN | {
        "id": decision.id,
        "layout": decision.layout,
        "visitor": 17,
        "context": {"device": "mobile"},
        "arm": "bandit",
        "snapshot": 1,
    }
    assert client.experiments() == ["cart", "checkout"]
    with pytest.raises(UnknownExperiment, match="did you mean 'checkout'"):
        client.decide("chekout")


def test_events_are_in_kafka_when_the_call_returns(site, topics, client):
    key, noon = uuid.uuid4(), datetime(2026, 1, 1, 14, tzinfo=timezone(timedelta(hours=2)))
    client.impression(**SHOWN, time=noon)
    client.impressions(SHOWN | {"id": number} for number in np.arange(12_000))
    client.impressions([])
    client.conversion(key, time="2026-01-01T12:00:00Z")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: client.conversion(visitor=number, time=1767268800000), range(100)))
    impressions, conversions = (topics.events(name) for name in (site.settings.impressions, site.settings.conversions))
    assert sorted(str(event["id"]) for event in impressions) == sorted(["i1", *map(str, range(12_000))])
    assert SHOWN | {"time": 1767268800000} in impressions
    assert {"impression": str(key), "time": 1767268800000} in conversions and len(conversions) == 101


def test_an_unusable_event_is_named_and_none_of_its_list_is_sent(site, topics, client):
    for change, message in [
        ({"layout": LAYOUT | {"image": "peple"}}, r"layout.image: unknown variant 'peple'; did you mean"),
        ({"layout": {"title": "plain"}}, "layout.image: missing"),
        ({"time": time.time()}, "time: looks like epoch seconds"),
        ({"time": datetime.now()}, "time: has no UTC offset"),
        ({"time": datetime.now(UTC) + timedelta(hours=1)}, "time: .* in the future"),
        ({"id": "x" * 513}, "id: .*512"),
        ({"id": object()}, ".*object is not a JSON type"),
        ({"context": {"note": "x" * 200_000}}, ".*keep to 131,072"),
        ({"experiment": "cart"}, "visitor: missing"),
        ({"experiment": "gone"}, "experiment: 'gone' is not running"),
    ]:
        with pytest.raises(InputError, match=r"^\[1\]\." + message):
            client.impressions([SHOWN, SHOWN | change])
    with pytest.raises(InputError, match="names an impression or a visitor"):
        client.conversion()
    assert topics.events(site.settings.impressions) == []
    client.close()
    with pytest.raises(InputError, match="closed"):
        client.decide("checkout")


def test_events_for_a_missing_topic_fail_until_it_is_made(site):
    with Client(site.settings) as client:
        with pytest.raises(Unavailable, match="mvt-stream apply"):
            client.conversion("i1")
        topics = Topics(site.settings).create()
        client.conversion("i2")
        assert [event["impression"] for event in topics.events(site.settings.conversions)] == ["i2"]
        topics.delete(site.settings.conversions)
        topics.create(site.settings.conversions)

        def sent():
            try:
                return client.conversion("i3") is None
            except Unavailable:
                return False

        until(sent)
        assert "i3" in [event["impression"] for event in topics.events(site.settings.conversions)]


def test_a_wrong_property_is_refused_at_once(site):
    with pytest.raises(InputError, match=r"no\.such"):
        Client(site.settings.bootstrap_servers, kafka_config={"no.such": "1"})


APPLICATION = """
import json, os, stream
client = stream.Client().wait_ready("checkout")
client.conversion("before-the-fork")

def app(environ, start):
    decision = client.decide("checkout", record=True)
    client.conversion(decision.id)
    start("200 OK", [])
    return [json.dumps([os.getpid(), decision.id, decision.snapshot, decision.recorded]).encode()]
"""


def test_a_client_made_before_gunicorn_forks_works_in_every_process(site, topics, tmp_path):
    (tmp_path / "shop.py").write_text(APPLICATION)
    address = f"127.0.0.1:{free_port()}"
    options = ["--preload", "--workers", "2", "--max-requests", "10", "--no-control-socket", "--bind", address]
    command = [sys.executable, "-m", "gunicorn", *options, "shop:app"]
    with open(tmp_path / "log", "w") as log:
        server = subprocess.Popen(command, cwd=tmp_path, env=os.environ | site.variables, stderr=log)
    try:
        until(lambda: "Booting worker" in (tmp_path / "log").read_text(), 120)
        with httpx.Client(base_url=f"http://{address}", timeout=30, trust_env=False) as browser:
            replies = [browser.get("/").json() for _ in range(25)]
            topics.publish(snapshot_of(checkout(), sequence=2))
            until(lambda: replies.append(browser.get("/").json()) or replies[-1][2] == 2)
        server.terminate()
        assert server.wait(20) == 0
    finally:
        server.terminate()
    pids, ids, _, recorded = zip(*replies, strict=True)
    assert len(set(pids)) >= 3 and all(recorded)
    assert sorted(event["id"] for event in topics.events(site.settings.impressions)) == sorted(set(ids))
    converted = [event["impression"] for event in topics.events(site.settings.conversions)]
    assert sorted(converted) == sorted([*ids, "before-the-fork"])
    assert "ERROR" not in (tmp_path / "log").read_text()
