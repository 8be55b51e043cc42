"""Orders, copies, refunds and other metrics, sent in each way and read in each way. And aliases."""

import csv
import io
from decimal import Decimal

import httpx
import pytest

from stream import Client, InputError
from stream.kafka.log import Log
from tests.support.events import alias, conversion, impression
from tests.support.processes import until
from tests.support.traffic import counted, leading, now, page_toml, running, send

GOAL = 'goal = { metric = "purchase", value = true, signals = ["cart"] }'


def test_values_and_metrics_go_from_kafka_http_and_the_client_to_status_export_and_metrics(site):
    site.apply(page_toml("15s", "3s", "plain"))
    learner = running(site, page_toml("15s", "3s", more=GOAL))
    http = httpx.Client(base_url=site.worker().ready().url)
    with Client(site.settings).wait_ready("page") as client:
        first = {"impression": "a", "metric": "purchase", "value": 59.9, "id": "order-1"}
        shown = [impression(key, now()) for key in "abcd"] + [impression("a", now(), experiment="plain")]
        send(site, shown, [conversion("a", now(), metric="purchase", value=59.9, id="order-1")])
        http.post("/v1/conversions", json=[first, first | {"id": "order-2", "value": 10}]).raise_for_status()
        client.conversion("a", metric="purchase", value=Decimal("-20.00"), id="order-1")
        client.conversion("b", metric="cart")
        client.conversions([{"impression": "c", "metric": "newsletter"}, first | {"impression": "d", "value": -5}])

        client.alias("user", "phone")
        client.aliases([{"visitor": "user", "alias": "laptop"}])
        http.post("/v1/aliases", json={"visitor": "user", "alias": "tablet"}).raise_for_status()
        http.post("/v1/conversions", json=[{"visitor": "user", "alias": "watch"}]).raise_for_status()

        refused = http.post("/v1/aliases", json={"visitor": "user", "alias": "undefined"})
        assert (refused.status_code, "alias: missing or a placeholder" in refused.text) == (400, True)
        refused = http.post("/v1/conversions", json=first | {"value": "59,90"})
        assert (refused.status_code, "value: text" in refused.text) == (400, True)
        with pytest.raises(InputError, match="value: missing"):
            client.conversion("b", metric="purchase")
        send(site, conversions=[conversion("b", now(), metric="purchase")])
    counted(site, converted=1, unconverted=3, duplicate_conversions=1, unheeded=1, rejected=1, aliases=4)
    counted(site, "plain", converted=0, unconverted=1)

    status = site.json("status", "page")
    assert (status["value"], status["trials_by_metric"]) == (pytest.approx(44.9), {"cart": 1})
    assert status["unheeded_metrics"] == {"newsletter": 1}
    assert "its goal is those with no `metric`" in site.run("status", "plain").stdout
    assert "invalid_value" in site.run("dead-letters").stdout
    rows = list(csv.DictReader(io.StringIO(site.run("export", "page", "--trials").stdout)))
    assert sorted(float(row["value"]) for row in rows) == pytest.approx([-5, 0, 0, 49.9])
    until(lambda: learner.metric("mvt_goal_value", experiment="page") == pytest.approx(44.9))
    assert learner.metric("mvt_metric_trials_total", metric="cart") == 1


def test_aliases_outlive_their_learner_and_a_crowd_is_refused(site):
    first = running(site, page_toml("1h", "1s", more=f'attribution = "visitor"\n{GOAL}'))
    long_ago = now() - 30 * 86_400_000
    crowd = [alias(f"reader {n}", "library", long_ago + n) for n in range(100)]  # more than a checkpoint holds
    send(site, conversions=[alias("user 0", "anon 0", long_ago), *crowd])
    counted(site, aliases=20, refused_aliases=81)
    send(site, conversions=[alias("user 1", "anon 1", now()), alias("anon 0", "user 0", long_ago)])
    counted(site, aliases=21, duplicate_aliases=1)
    first.process.terminate()
    first.process.wait(60)

    learner, time = leading(site.learner()), now()
    orders = [conversion(None, time, visitor=f"user {n}", metric="purchase", value=5) for n in range(3)]
    send(site, [impression(n, time, visitor=f"anon {n}") for n in range(3)], orders)
    counted(site, open=3, open_converted=2, aliases=21, refused_aliases=81)
    assert "81 refused; ids shared by a crowd, and so unlinked: 1" in site.run("status", "page").stdout
    assert (learner.metric("mvt_aliases_total", fate="refused"), learner.metric("mvt_shared_ids_total")) == (81, 1)
    with Log(site.settings, site.settings.visitors) as log:
        stored = b"".join(record.value() for record in log.to_end())
    assert stored
    assert b"library" not in stored
