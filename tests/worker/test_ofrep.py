"""OFREP, through OpenFeature's own SDK and provider."""

import pytest
from openfeature import api
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext
from openfeature.exception import ErrorCode

from stream import Policy

FLAGS = "/ofrep/v1/evaluate/flags"


@pytest.fixture
def flags(shared_site):
    provider = OFREPProvider(shared_site.service.url)
    provider.session.trust_env = False
    api.set_provider_and_wait(provider)
    yield api.get_client()
    api.shutdown()


def test_a_flag_is_a_decision_and_not_an_impression(shared_site, flags):
    attributes = {"device": "mobile", "exclude": {"image": ["people"]}, "cart": {"items": [1, 2]}}
    ids = set()
    for visitor in map(str, range(30)):
        details = flags.get_object_details("checkout", {}, EvaluationContext(visitor, attributes))
        expected = Policy(shared_site.snapshot).decide(visitor, {"device": "mobile"}, {"image": ["people"]})
        assert (details.value, details.reason, details.error_code) == (expected.layout, "SPLIT", None)
        assert (details.flag_metadata["arm"], details.flag_metadata["snapshot"]) == (expected.arm, 3)
        assert details.variant == "title={title},image={image},button={button}".format(**expected.layout)
        ids.add(details.flag_metadata["id"])
    assert len(ids) == 30
    assert ids.isdisjoint(event["id"] for event in shared_site.topics.events(shared_site.settings.impressions))
    assert flags.get_object_value("checkout", {}).keys() == {"title", "image", "button"}


def test_failures_give_the_default_and_their_code(flags):
    missing = flags.get_object_details("gone", {"a": "b"})
    assert (missing.value, missing.error_code) == ({"a": "b"}, ErrorCode.FLAG_NOT_FOUND)
    invalid = flags.get_object_details("checkout", {}, EvaluationContext("v1", {"exclude": {"image": ["nope"]}}))
    assert invalid.error_code == ErrorCode.INVALID_CONTEXT and "exclude.image" in invalid.error_message
    assert flags.get_boolean_details("checkout", False).error_code == ErrorCode.TYPE_MISMATCH


def test_bad_bodies_get_the_protocols_errors(web):
    assert web.post(f"{FLAGS}/checkout", json={}).status_code == 200
    for body, code, cause in [
        (b"", "PARSE_ERROR", "empty"),
        (b"{", "PARSE_ERROR", "not JSON"),
        (b'{"context": 1}', "INVALID_CONTEXT", "context"),
        (b'{"context": {"targetingKey": []}}', "INVALID_CONTEXT", "context.targetingKey"),
    ]:
        for path, key in ((f"{FLAGS}/checkout", "checkout"), (FLAGS, None)):
            reply = web.post(path, content=body)
            assert (reply.status_code, reply.json()["errorCode"], reply.json().get("key")) == (400, code, key)
            assert cause in reply.json()["errorDetails"]


def test_an_emoji_that_javascript_cut_in_half_does_not_spoil_the_context(shared_site, web):
    body = rb'{"context": {"targetingKey": "v1", "device": "mobile", "search": "shoes \ud83d"}}'
    expected = Policy(shared_site.snapshot).decide("v1", {"device": "mobile"}).layout
    assert web.post(f"{FLAGS}/checkout", content=body).json()["value"] == expected


def test_bulk_evaluation_and_its_etag(web):
    asked = {"context": {"targetingKey": "v1", "exclude": {"image": ["big", "none"]}}}
    reply = web.post(FLAGS, json=asked)
    cart, checkout = reply.json()["flags"]
    assert (cart["key"], cart["value"], checkout["key"]) == ("cart", {"image": "small"}, "checkout")
    assert checkout["value"]["image"] != "none"
    known = {"if-none-match": reply.headers["etag"]}
    assert web.post(FLAGS, json=asked, headers=known).status_code == 304
    asked["context"]["exclude"]["image"].append("small")
    cart, checkout = web.post(FLAGS, json=asked, headers=known).json()["flags"]
    assert cart["errorCode"] == "INVALID_CONTEXT" and "value" in checkout
