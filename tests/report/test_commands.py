import csv
import io
import json
import shlex
import time

import pytest
from confluent_kafka import Producer

from stream import Admin, Client, Experiment, InputError
from stream.control.read import read_experiments
from tests.support.events import conversion, impression
from tests.support.processes import Site, until

TOML = """
name = "page"
window = "1s"
grace = "2s"
min_duration = "0s"
[slots]
title = ["=1+1", "007"]
image = ["none", "NA"]
"""
SHOP = """
name = "page"
window = "1s"
min_duration = "0s"
control = { offer = "none" }
slots = { offer = ["none", "gift", "sale", "popup"] }
goal = { metric = "purchase", value = true }
guardrails = { error = { at_most = "+20%" } }
"""
PAST = "Title;Image;Impressions;Conversions\n=1+1;none;5000;100\n=1+1;NA;5000;105\n007;none;5000;110\n007;NA;5000;300\n"


@pytest.fixture
def offline(tmp_path):
    (tmp_path / "page.toml").write_text(TOML)
    (tmp_path / "past.csv").write_text(PAST)
    return Site("127.0.0.1:1", tmp_path)


def test_a_report_from_a_table_needs_no_broker(offline, tmp_path):
    report = offline.json("report", tmp_path / "page.toml", "--from", tmp_path / "past.csv", "--html", tmp_path / "out")
    assert (report["impressions"], report["conversions"]) == (20_000, 615)
    assert report["best"] == {"title": "007", "image": "NA"}
    assert report["layouts_differ"] and report["interactions_p_value"] < 1e-4
    assert "Ship it" in (tmp_path / "out").read_text()


def test_options_name_the_columns(offline, tmp_path):
    rows = PAST.splitlines()[1:]
    (tmp_path / "own.csv").write_text(
        "Datum;Std;Title;Image;Views;Orders\n" + "".join(f"4.1.2027;{hour};{row}\n" for hour in (9, 10) for row in rows)
    )
    command = [
        "report",
        tmp_path / "page.toml",
        "--from",
        tmp_path / "own.csv",
        "--impressions",
        "views",
        "--conversions",
        "orders",
    ]
    asked = offline.run(*command, check=False)
    assert asked.returncode == 2 and "is 'Datum' the period?" in asked.stderr
    report = offline.json(*command, "--period", "Datum", "--period", "Std")
    assert (report["conversions"], report["timeline"]["periods"]) == (
        1_230,
        ["2027-01-04T09:00:00Z", "2027-01-04T10:00:00Z"],
    )
    assert offline.json(*command, "--no-period")["timeline"] is None


@pytest.mark.parametrize(
    ("file", "out", "message"),
    [("gone.toml", "out", "No such file"), ("page.toml", "past.csv", "is an input"), ("page.toml", "a/b", "No such")],
)
def test_a_mistake_gets_one_line(offline, tmp_path, file, out, message):
    done = offline.run(
        "report", tmp_path / file, "--from", tmp_path / "past.csv", "--html", tmp_path / out, check=False
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and message in done.stderr
    assert (tmp_path / "past.csv").read_text() == PAST


def test_an_export_gives_the_live_report_again(site, tmp_path):
    site.apply(TOML)
    site.learner()
    (tmp_path / "past.csv").write_text(PAST.replace("Conversions", "Orders"))
    until(lambda: site.run("status", "page", check=False).returncode == 0)
    site.run("import", "page", tmp_path / "past.csv", "--conversions", "orders")
    producer, now = Producer({"bootstrap.servers": site.settings.bootstrap_servers}), int(time.time() * 1000)
    for id in range(400):
        layout, arm = {"title": ["=1+1", "007"][id % 2], "image": "NA"}, "holdout" if id < 100 else "bandit"
        producer.produce(site.settings.impressions, impression(str(id), now, layout=layout, arm=arm))
        if id % 5 == 0:
            producer.produce(site.settings.conversions, conversion(str(id), now + 100))
    assert producer.flush(30) == 0
    until(lambda: site.json("status", "page")["unconverted"] == 320)

    live = site.json("report", "page")
    assert (live["impressions"], live["conversions"]) == (20_400, 695)
    assert (live["holdout"]["bandit_impressions"], live["holdout"]["holdout_conversions"]) == (300, 20)
    assert live["delays"]["median_ms"] == pytest.approx(100, rel=0.2)

    exported = site.run("export", "page").stdout
    assert {row["title"] for row in csv.DictReader(io.StringIO(exported))} == {"'=1+1", "'007"}
    (tmp_path / "export.csv").write_text(exported)
    again = site.run("report", tmp_path / "experiment.toml", "--from", tmp_path / "export.csv", "--json")
    # A table has only the hours of its trials, and not what the learner saw besides them.
    only_live = dict.fromkeys(["delays", "serving", "health", "wait"])
    assert json.loads(again.stdout) | only_live == live | only_live


def test_bare_ship_follows_value_guardrails_and_context(site, tmp_path):
    site.apply(SHOP)
    site.learner()

    def imported(header, rows, total):
        (tmp_path / "past.csv").write_text("\n".join([header, *rows]))
        Admin(site.settings).warm_start("page", tmp_path / "past.csv", value="spend")
        until(lambda: any(each.counts.imported == total for each in read_experiments(site.settings).values()))

    rows = ["none,50000,1500,$45000", "gift,50000,2200,$66000", "sale,50000,4000,$40000", "popup,50000,3000,$90000"]
    imported("offer,impressions,purchase,spend", rows, 200_000)
    with pytest.raises(InputError, match=r"the guardrail on error.*mvt-stream ship page offer="):
        Admin(site.settings).ship("page")
    rows[0] = "none,50000,1510,$45300"  # a second past test, since the same one counts once
    rows = [f"{row},{errors}" for row, errors in zip(rows, (2_000, 2_000, 2_000, 6_000), strict=True)]
    imported("offer,impressions,purchase,spend,error", rows, 400_000)
    assert "gift" in site.run("ship", "page").stdout

    # The slot's name would be taken for an option, and cut at its "=", if the printed command did not allow for that.
    admin, mobile, desktop = Admin(site.settings), {"-v=": "a"}, {"-v=": "b"}
    page = {"name": "devices", "window": "1s", "slots": {"-v=": ["a", "b"]}, "context": {"device": ["phone", "desk"]}}
    admin.apply([Experiment.from_dict(page | {"min_duration": "0s"})])
    until(lambda: "devices" in read_experiments(site.settings))
    refusal = site.run("ship", "devices", check=False)
    assert (
        refusal.returncode == 2 and "done" in site.run(*shlex.split(refusal.stderr.partition("mvt-stream ")[2])).stdout
    )
    rows = ["a,phone,35000,2100", "b,phone,35000,1400", "a,desk,15000,600", "b,desk,15000,1000"]
    (tmp_path / "past.csv").write_text("\n".join(["-v=,device,impressions,conversions", *rows]))
    admin.warm_start("devices", tmp_path / "past.csv")
    until(lambda: read_experiments(site.settings)["devices"].counts.imported)
    assert admin.ship("devices").state == "done"
    assert site.run("ship", "devices", "--by-context").stdout == "devices: unchanged\n"
    with Client(site.settings) as client:
        until(lambda: client.decide("devices", context={"device": "desk"}).layout == desktop)
        assert client.decide("devices", context={"device": "phone"}).layout == mobile
    assert "-v==b to device=desk" in site.run("status", "devices").stdout
