"""The /v1 routes of a real worker."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream import Policy
from stream.worker.http import _depth
from tests.support.serving import LAYOUT

SHOWN = {"id": "i1", "experiment": "checkout", "layout": LAYOUT}
ASK = {"experiment": "checkout"}


def test_a_decision_is_the_policys_and_is_not_an_impression(shared_site, web):
    policy, options = Policy(shared_site.snapshot), {"context": {"device": "mobile"}, "exclude": {"button": ["red"]}}
    for visitor in range(40):
        reply = web.post("/v1/decide", json=ASK | options | {"visitor": visitor, "id": "plain", "record": None}).json()
        expected = policy.decide(str(visitor), **options)
        assert reply == {
            "id": "plain",
            "layout": expected.layout,
            "arm": expected.arm,
            "snapshot": 3,
            "token": expected.token,
        }
    recorded = web.post("/v1/decide", json=ASK | {"record": True}).json()
    events = {event["id"]: event for event in shared_site.topics.events(shared_site.settings.impressions)}
    assert recorded["recorded"] is True and "plain" not in events
    assert (events[recorded["id"]]["layout"], events[recorded["id"]]["arm"]) == (recorded["layout"], recorded["arm"])


def test_events_come_singly_in_lists_and_at_once(shared_site, web):
    def convert(number):
        return web.post("/v1/conversions", json={"impression": f"many-{number}", "value": 9.5}).json()

    listed = [SHOWN | {"id": f"many-{number}", "visitor": None} for number in range(1000)]
    assert web.post("/v1/impressions", json=listed).json() == {"accepted": 1000}
    assert web.post("/v1/impressions", json=[]).json() == {"accepted": 0}
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(convert, range(100))) == [{"accepted": 1}] * 100
    for topic, count in ((shared_site.settings.impressions, 1000), (shared_site.settings.conversions, 100)):
        assert sum(b'"many-' in record for record in shared_site.topics.records(topic)) == count


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("decide", b"", 400, "body: empty"),
        ("impressions", b"", 400, "body: empty"),
        ("conversions", b"", 400, "body: empty"),
        ("decide", b" ", 400, "body: not JSON"),
        ("decide", b'{"experiment": "\xff"}', 400, "UTF-8"),
        ("decide", {}, 400, "`experiment`"),
        ("decide", ASK | {"visitor_id": "v1"}, 400, "`visitor_id`"),
        ("decide", ASK | {"visitor": "v" * 513}, 400, "visitor: "),
        ("decide", ASK | {"exclude": {"image": "none"}}, 400, "exclude"),
        ("decide", ASK | {"exclude": {"button": ["red", "blue"]}}, 400, "exclude: no variant is left"),
        ("decide", {"experiment": "cart", "record": True}, 400, "visitor: missing"),
        ("decide", {"experiment": "chekout"}, 404, "did you mean 'checkout'"),
        ("impressions", [SHOWN, SHOWN | {"layout": {}}], 400, "[1].layout.title: missing"),
        ("impressions", [SHOWN, SHOWN | {"id": None}], 400, "[1].id: "),
        ("impressions", SHOWN | {"time": "2027-01-02T03:04:05"}, 400, "time: has no UTC offset"),
        ("impressions", SHOWN | {"experiment": "gone"}, 404, "'gone' is not running"),
        ("impressions", [SHOWN] * 1001, 413, "at most 1,000"),
        ("conversions", {"impression": "i1", "time": 1798859100}, 400, "epoch seconds"),
        ("conversions", {"impression": "i1", "experiment": "cart"}, 400, "visitor: missing"),
        ("conversions", b'{"impression": "i", "x": ' + b"[" * 32 + b"]" * 32 + b"}", 400, "more than 32 levels"),
        ("conversions", b"[" * 1_000_000, 400, "more than 32 levels"),
        ("conversions", b" " * 1_048_577, 413, "1,048,576"),
        ("nothing", {}, 404, "no such route"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_names_its_fault(web, route, body, status, message):
    reply = web.post(f"/v1/{route}", content=body if isinstance(body, bytes) else json.dumps(body))
    assert reply.status_code == status and message in reply.json()["error"]


def test_a_chunked_body_has_the_same_limit(web):
    assert web.post("/v1/decide", content=iter([b'{"experiment":', b'"checkout"}'])).status_code == 200
    assert web.post("/v1/decide", content=iter([b" " * 65_536] * 17)).status_code == 413


TEXT = st.text('"\\[]{}a', max_size=5)


@given(st.recursive(TEXT, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3)))
def test_brackets_in_text_are_not_nesting(value):
    def depth(part):
        inner = part.values() if isinstance(part, dict) else part
        return 0 if isinstance(part, str) else 1 + max(map(depth, inner), default=0)

    assert _depth(json.dumps(value).encode()) == depth(value)


def test_with_no_key_curl_is_served_and_web_pages_are_not(web):
    form = {"content-type": "application/x-www-form-urlencoded"}
    assert web.post("/v1/decide", content=json.dumps(ASK), headers=form).status_code == 200
    assert web.post("/v1/decide", json=ASK, headers={"host": "localhost:8080"}).status_code == 200
    for headers in ({"origin": "https://example.com"}, {"origin": "null"}, {"host": "localhost.example.com:8080"}):
        assert web.post("/v1/conversions", json={"impression": "i1"}, headers=headers).status_code == 403
        assert web.get("/metrics", headers=headers).status_code == 403
        assert web.get("/healthz", headers=headers).status_code == 200


def test_the_wrong_method_is_told_the_right_one(web):
    reply = web.get("/v1/decide")
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST")
    assert web.head("/readyz").status_code == 200


def test_metrics_count_decisions_and_follow_the_conventions(shared_site, web):
    def counts():
        metric = shared_site.service.metric
        return [
            metric("mvt_decisions_total", experiment="checkout"),
            metric("mvt_variant_decisions_total", experiment="checkout", slot="button", variant="blue"),
            metric("mvt_http_requests_total", route="/v1/decide", status="200"),
            metric("mvt_http_request_duration_seconds_count", route="/v1/decide"),
        ]

    before = counts()
    for _ in range(5):
        web.post("/v1/decide", json=ASK | {"exclude": {"button": ["red"]}})
    assert counts() == [count + 5 for count in before]
    if shutil.which("promtool"):
        subprocess.run(["promtool", "check", "metrics"], input=web.get("/metrics").content, check=True)


def test_schemathesis_finds_no_crash_and_no_undocumented_reply(shared_site, web, tmp_path):
    # With the running experiment's names as examples, requests get past the 404.
    document = web.get("/openapi.json").json()
    for name in ("DecideRequest", "Impression"):
        document["components"]["schemas"][name]["properties"]["experiment"] = {"enum": ["checkout", "cart"]}
    document["paths"]["/ofrep/v1/evaluate/flags/{experiment}"]["post"]["parameters"][0]["schema"]["enum"] = ["checkout"]
    (tmp_path / "openapi.json").write_text(json.dumps(document))
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--url", shared_site.service.url, "--checks", checks, "--seed", "1", "--max-examples", "25"]
    command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", *options]
    done = subprocess.run([*command, "--phases", "coverage,fuzzing"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert shared_site.service.metric("mvt_http_requests_total", status="500") == 0
    assert "Traceback" not in shared_site.service.log()
