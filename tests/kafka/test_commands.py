"""Managing experiments, on Apache Kafka."""

import csv
import io
import random
from collections import Counter

import httpx
import pytest
from confluent_kafka.admin import NewTopic
from openfeature import api
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext

from stream import Client
from stream.control.admin import Admin
from stream.control.read import read_published
from stream.experiment.actions import Apply, Command
from stream.kafka.addressed import append
from stream.kafka.log import latest
from stream.records.commands import Queued
from tests.support.broker import free_port
from tests.support.events import conversion, experiment, impression
from tests.support.processes import Site, until
from tests.support.traffic import admin, counted, leading, now, page_toml, running, send, snapshot_of

FORBIDDEN = {"title": "urgent", "image": "product"}
LIFE = page_toml("20s", "6s", more='attribution = "visitor"\nforbid = [{ title = "urgent", image = "product" }]')
PAST = """Past test

Title;Image;Impressions;Conversions
plain;none;2000;60
urgent;people;2000;100
plain;product;500;20
"""


def test_the_life_of_an_experiment(site):
    table = site.folder / "past.csv"
    table.write_text(PAST, "utf-8-sig")
    assert "queued" in site.apply(LIFE).stdout
    assert "import 4,500 impressions with 180 conversions" in site.run("import", "page", table, "--dry-run").stdout
    assert "queued" in site.run("import", "page", table).stdout
    learner, worker = site.learner(), site.worker()
    counted(site, imported=4500)
    assert "unchanged" in site.run("import", "page", table).stdout
    api.set_provider(OFREPProvider(worker.ready().url), domain="life")
    flags, http, rng, tally = api.get_client("life"), httpx.Client(base_url=worker.url), random.Random(0), Counter()

    def visit(visitors):
        """Returns the images served and the conversions that are still to be sent."""
        sequence = snapshot_of(site).sequence
        until(lambda: worker.metric("mvt_snapshot_sequence") >= sequence)
        images, pending = set(), []
        for visitor in map(str, visitors):
            flag = flags.get_object_details("page", {}, EvaluationContext(visitor))
            assert flag.error_code is None
            assert flag.value != FORBIDDEN
            shown = {
                "experiment": "page",
                "visitor": visitor,
                "layout": flag.value,
                "time": now(),
                **flag.flag_metadata,
            }
            http.post("/v1/impressions", json=[shown, shown | {"id": "reload"}]).raise_for_status()
            converts = rng.random() < 0.1
            pending += [{"visitor": visitor, "time": now() + 3000}] * converts
            tally.update(converted=converts, unconverted=not converts, duplicate=1)
            images.add(flag.value["image"])
        return images, pending

    edited = LIFE.replace('"none", ', "").replace('"people"]', '"people", "video"]')
    assert "remove variant image=none" in site.apply(edited, "--dry-run").stdout
    assert snapshot_of(site).revision == 1
    _, pending = visit(range(100))
    assert site.apply(edited).stdout == "page: done\n  add variant image=video\n  remove variant image=none\n"
    http.post("/v1/conversions", json=pending).raise_for_status()
    until(lambda: snapshot_of(site).revision == 2)
    images, pending = visit(range(100, 300))
    assert "video" in images
    assert "none" not in images
    learner.kill()
    http.post("/v1/conversions", json=pending).raise_for_status()
    leading(site.learner())
    counted(site, open=0, late=0, rejected=0, imported=4500, **tally)

    table.write_text(site.run("export", site.folder / "experiment.toml").stdout)
    assert "its own export" in site.run("import", "page", table, check=False).stderr
    rows = list(csv.DictReader(io.StringIO(table.read_text())))
    assert sum(int(row["impressions"]) for row in rows if row["arm"]) == 300
    report = site.json("report", site.folder / "experiment.toml")
    assert (report["impressions"], report["conversions"]) == (4800, 180 + tally["converted"])

    def served():
        return {tuple(flags.get_object_value("page", {}, EvaluationContext(str(n))).items()) for n in range(60)}

    status = site.json("status", "page")
    assert status["learner_running"]
    best = status["best"]
    assert "done" in site.run("ship", "page", *map("=".join, best.items())).stdout
    until(lambda: served() == {tuple(best.items())})
    assert "forbid" in site.run("ship", "page", "title=urgent", "image=product", check=False).stderr
    twice = site.run("ship", "page", "title=urgent", "image=none", "title=plain", check=False)
    assert twice.returncode == 2 and "two variants" in twice.stderr
    site.run("ship", "page", "--undo")
    until(lambda: len(served()) > 1)


def test_reset_and_delete_ask_first_and_snapshot_numbers_never_restart(site):
    running(site)
    worker = site.worker().ready()
    send(site, [impression(n, now()) for n in range(5)])
    sequence = counted(site, unconverted=5).sequence
    for command, answer in (("reset", "n\n"), ("delete", "")):
        assert "nothing was changed" in site.run(command, "page", stdin=answer, check=False).stderr
    assert snapshot_of(site).counts.unconverted == 5
    site.run("reset", "page", stdin="y\n")
    assert counted(site, unconverted=0).sequence > sequence
    assert latest(site.settings, site.settings.trials) == {}

    def status():
        return httpx.post(f"{worker.url}/v1/decide", json={"experiment": "page"}).status_code

    assert status() == 200
    site.run("delete", "page", "--yes")
    until(lambda: status() == 404)
    assert site.run("status", "page", check=False).returncode == 2
    site.apply(page_toml(window="5s"))
    until(lambda: status() == 200)
    assert snapshot_of(site).sequence > sequence + 2


def test_a_reset_also_forgets_events_that_had_not_been_read(site):
    site.apply(page_toml(window="1h"))
    send(site, [impression(n, now()) for n in range(5)])
    site.run("reset", "page", "--yes", "--queue")
    send(site, [impression("after", now() - 60_000)])
    site.learner()
    counted(site, open=1, foreign=5)


def test_groups_share_the_topics_and_never_an_experiment(site):
    other = ["--group", f"{site.settings.group}-b"]
    site.apply(page_toml(window="1h"))
    site.apply(page_toml(window="1h", name="second"), *other)
    assert "belongs to group" in site.apply(page_toml(window="1h"), *other, check=False).stderr
    # Two `apply`s at the same moment both pass that check; the log's order decides.
    raced = Queued(Command("page", Apply(experiment()), "raced", other[1]))
    append(site.settings, site.settings.commands, [("raced", raced.to_bytes())])
    _, second = site.learner(), site.learner(*other)
    send(site, [impression(n, now(), experiment=name) for n, name in enumerate(["page", "page", "second"])])
    assert counted(site, open=2, foreign=1).origin.group == site.settings.group
    assert counted(site, "second", open=1, foreign=2).origin.group == other[1]
    assert "page: refused" in second.log()


def test_a_hundred_experiments_share_one_learner_and_one_client(site):
    names = [f"page{n}" for n in range(100)]
    Admin(site.settings).apply([experiment(name=name, window="3s", grace="5s") for name in names])
    site.learner()
    until(lambda: len(read_published(site.settings)) == 100, 120)
    shown = [impression(f"{name}-{n}", now(), experiment=name) for at, name in enumerate(names) for n in range(at + 1)]
    send(site, shown, [conversion(f"{name}-0", now()) for name in names])
    counted(site, "page99", converted=1, unconverted=99)
    with Client(site.settings) as client:
        counts = [client.policy(name).snapshot.counts for name in names]
    assert [(each.converted, each.unconverted) for each in counts] == [(1, at) for at in range(100)]


def test_an_input_topic_without_append_times_is_refused_with_the_fix(site):
    client = admin(site)
    name = f"{site.settings.group}-views"
    client.create_topics([NewTopic(name, 1)])[name].result()
    until(lambda: name in client.list_topics().topics)
    site.variables["MVT_IMPRESSIONS_TOPIC"] = name
    for done in (site.apply(page_toml(), check=False), site.run("learn", "--metrics-port", 0, check=False)):
        assert done.returncode == 2
        assert "--add-config message.timestamp.type=LogAppendTime" in done.stderr
        assert "leave it as it is and read it with `mvt-stream ingest`" in done.stderr


@pytest.mark.parametrize("command", ["status page", "learn --metrics-port 0", "apply {}", "dead-letters"])
def test_without_kafka_a_command_says_so_in_one_line(tmp_path, command):
    site = Site(f"127.0.0.1:{free_port()}", tmp_path)
    (tmp_path / "page.toml").write_text(page_toml())
    done = site.run(*command.format(tmp_path / "page.toml").split(), check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1].startswith(f"error: cannot reach Kafka at {site.settings.bootstrap_servers}")
    assert "Traceback" not in done.stderr
