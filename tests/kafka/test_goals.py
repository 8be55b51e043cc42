"""Orders, copies, refunds and other metrics, sent in each way and read in each way."""

import csv
import io
from decimal import Decimal

import httpx
import pytest

from stream import Client, InputError
from tests.support.events import conversion, impression
from tests.support.processes import until
from tests.support.traffic import counted, now, page_toml, running, send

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

        refused = http.post("/v1/conversions", json=first | {"value": "59,90"})
        assert (refused.status_code, "value: text" in refused.text) == (400, True)
        with pytest.raises(InputError, match="value: missing"):
            client.conversion("b", metric="purchase")
        send(site, conversions=[conversion("b", now(), metric="purchase")])
    counted(site, converted=1, unconverted=3, duplicate_conversions=1, unheeded=1, rejected=1)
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
