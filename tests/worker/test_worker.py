"""A worker's life: start, keys, processes, outages and stop."""

import os
import signal
import socket
import subprocess
import time

import pytest

from stream import Client, Unavailable
from stream.experiment.shipping import ContextLayout
from stream.records.snapshot import Origin, deletion_record
from tests.support.broker import free_port
from tests.support.processes import Site, until
from tests.support.serving import LAYOUT, Topics, checkout, http
from tests.support.snapshots import snapshot_of

ASK = {"experiment": "checkout"}


def test_it_refuses_to_start_unsafely_or_uselessly(tmp_path):
    site = Site(f"127.0.0.1:{free_port()}", tmp_path)
    (tmp_path / "empty").write_text("\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, status, message in [
            (["--host", "0.0.0.0"], 2, "set MVT_API_KEY"),
            (["--api-key-file", tmp_path / "empty"], 2, "API key: must be"),
            (["--api-key-file", tmp_path / "absent"], 2, "--api-key-file"),
            (["--port", taken.getsockname()[1]], 2, "cannot listen"),
            (["--port", 0], 1, "cannot reach Kafka"),
        ]:
            done = site.run("serve", *options, check=False)
            assert done.returncode == status and message in done.stderr and "Traceback" not in done.stderr


def test_the_key_guards_all_but_health_and_metrics_and_no_secret_leaks(site):
    Topics(site.settings).create().publish(snapshot_of(checkout()))
    site.variables["MVT_API_KEY"] = key = "secret-key"
    worker = site.worker().ready()
    asked = ASK | {"visitor": "secret-visitor", "record": True, "context": {"device": "secret-device"}}
    with http(worker) as web:
        for headers in ({}, {"x-api-key": "secret-guess"}, {"authorization": f"Basic {key}"}, {"x-api-key": b"\xe9"}):
            routes = [f"/v1/{name}" for name in ("decide", "impressions", "conversions", "aliases")]
            for path in (*routes, "/ofrep/v1/evaluate/flags/checkout"):
                assert web.post(path, json=asked, headers=headers).status_code == 401
        for headers in ({"x-api-key": key, "host": "worker.internal"}, {"authorization": f"bearer {key}"}):
            assert web.post("/v1/decide", json=asked, headers=headers).json()["recorded"]
        for path in ("/secret-path", "/ofrep/v1/evaluate/flags/secret-flag", "/v1/impressions?secret-query"):
            assert web.post(path, json=asked, headers={"x-api-key": key}).is_client_error
        assert [web.get(path).status_code for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
        metrics = web.get("/metrics").text
    worker.process.send_signal(signal.SIGINT)
    assert worker.process.wait(20) == 0
    assert "secret" not in metrics + worker.log() and "Traceback" not in worker.log()


def test_a_hundred_experiments_one_deleted_and_one_shipped(site):
    topics = Topics(site.settings).create().publish(*(snapshot_of(checkout(name=f"e{n}")) for n in range(100)))
    worker = site.worker().ready()
    with http(worker) as web:
        assert all(web.post("/v1/decide", json={"experiment": f"e{n}"}).is_success for n in range(100))
        topics.publish(deletion_record(Origin(name="e1", sequence=2)), b"junk", key="e1")
        topics.publish(snapshot_of(checkout(name="e2"), sequence=2, shipped=LAYOUT))
        until(lambda: web.post("/v1/decide", json={"experiment": "e1"}).status_code == 404)
        until(lambda: web.post("/ofrep/v1/evaluate/flags/e2", json={}).json()["reason"] == "STATIC")
        assert web.post("/v1/decide", json={"experiment": "e2"}).json()["layout"] == LAYOUT
        rule = ContextLayout({"device": "mobile"}, LAYOUT | {"image": "product"})
        topics.publish(snapshot_of(checkout(name="e2"), sequence=2, shipped=LAYOUT, shipped_by_context=(rule,)))
        until(lambda: web.post("/ofrep/v1/evaluate/flags/e2", json={}).json()["reason"] == "TARGETING_MATCH")
        for context, layout in ((rule.context, rule.layout), ({"device": "desktop"}, LAYOUT)):
            assert web.post("/ofrep/v1/evaluate/flags/e2", json={"context": context}).json()["value"] == layout
        assert len(web.post("/ofrep/v1/evaluate/flags", json={}).json()["flags"]) == 99
    until(lambda: worker.metric("mvt_snapshots_skipped_total", reason="unreadable") == 1)
    assert worker.metric("mvt_snapshot_sequence") == 100


def children(service):
    listed = subprocess.run(["pgrep", "-P", str(service.process.pid)], capture_output=True, text=True)
    return set(map(int, listed.stdout.split()))


def test_the_metrics_of_several_processes_add_up_even_when_one_dies(site):
    Topics(site.settings).create().publish(snapshot_of(checkout()))
    worker = site.worker("--workers", "2").ready()
    first, second = children(worker)
    for paused in (first, second):  # so that each process answers some
        os.kill(paused, signal.SIGSTOP)
        with http(worker) as web:
            assert all(web.post("/v1/decide", json=ASK | {"record": True}).json()["recorded"] for _ in range(10))
        os.kill(paused, signal.SIGCONT)
    assert worker.metric("mvt_decisions_total") == worker.metric("mvt_events_sent_total") == 20

    os.kill(first, signal.SIGKILL)
    until(lambda: len(children(worker) - {first}) == 2)
    os.kill(second, signal.SIGSTOP)
    with http(worker) as web:
        assert web.post("/v1/decide", json=ASK).is_success
    assert worker.metric("mvt_decisions_total") == 21
    os.kill(second, signal.SIGCONT)

    worker.kill()  # the children notice, and let go of the port
    until(lambda: worker.get("/healthz").status_code == 599)


def test_sigterm_stops_every_process(site):
    worker = site.worker("--workers", "2").ready()
    worker.process.terminate()
    assert worker.process.wait(20) == 0
    assert worker.get("/healthz").status_code == 599 and "Traceback" not in worker.log()


def test_decisions_go_on_through_an_outage_and_events_fail_in_bounded_time(fragile_site, own_broker):
    site, published_ms = fragile_site, int(time.time() * 1000) - 100_000
    topics = Topics(site.settings).create().publish(snapshot_of(checkout(), published_ms=published_ms))
    worker = site.worker().ready()
    with http(worker) as web, Client(site.settings).wait_ready() as client:
        assert web.post("/v1/conversions", json={"impression": "before"}).is_success
        own_broker.stop()

        assert web.post("/v1/decide", json=ASK | {"record": True}).json()["recorded"] is False
        refused = web.post("/v1/conversions", json={"impression": "during"})
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        with pytest.raises(Unavailable, match="did not confirm"):
            client.conversion("during")
        assert client.decide("checkout").snapshot == web.post("/v1/decide", json=ASK).json()["snapshot"] == 1
        assert client.snapshot_age("checkout") > 100 and worker.metric("mvt_snapshot_age_seconds") > 100
        assert web.get("/readyz").is_success
        until(lambda: worker.metric("mvt_worker_connected") == 0)
        assert worker.metric("mvt_events_sent_total", result="unconfirmed") == 2

        with Client(site.settings) as newcomer:
            with pytest.raises(Unavailable, match="not ready"):
                newcomer.wait_ready(timeout=0.5)
            own_broker.start()
            topics.publish(snapshot_of(checkout(), sequence=2))
            until(lambda: newcomer.wait_ready().decide("checkout").snapshot == client.decide("checkout").snapshot == 2)
        until(lambda: web.post("/v1/decide", json=ASK).json()["snapshot"] == 2)
        until(lambda: web.post("/v1/conversions", json={"impression": "after"}).is_success)
        assert {"before", "after"} <= {event["impression"] for event in topics.events(site.settings.conversions)}

        own_broker.process.send_signal(signal.SIGSTOP)  # silence, rather than a refused connection
        os.waitpid(own_broker.process.pid, os.WUNTRACED)  # its threads stop one by one
        assert web.post("/v1/conversions", json={"impression": "frozen"}).status_code == 503
        worker.process.terminate()
        assert worker.process.wait(20) == 0
    assert "during" not in worker.log() and "Traceback" not in worker.log()
