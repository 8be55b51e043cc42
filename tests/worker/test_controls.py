"""`force` and tokens through a real worker's routes, and through `Client`."""

from stream import Client

FLAGS = "/ofrep/v1/evaluate/flags"
ASK = {"experiment": "checkout", "visitor": "v1"}


def test_a_token_from_any_route_holds_on_the_others_and_a_bad_one_is_counted(shared_site, web):
    def count(status):
        return shared_site.service.metric("mvt_tokens_total", experiment="checkout", status=status)

    usual = web.post("/v1/decide", json=ASK).json()
    first = web.post("/v1/decide", json=ASK | {"exclude": {"button": [usual["layout"]["button"]]}}).json()
    token, before = first["token"], (count("kept"), count("invalid"))
    again = web.post("/v1/decide", json=ASK | {"token": token}).json()
    assert again == first | {"id": again["id"], "token_status": "kept"}

    flag = web.post(f"{FLAGS}/checkout", json={"context": {"targetingKey": "v1", "token": token}}).json()
    assert (flag["value"], flag["metadata"]["token"]) == (first["layout"], token)
    tokens = {"checkout": token, "cart": token}
    cart, checkout = web.post(FLAGS, json={"context": {"targetingKey": "v1", "token": tokens}}).json()["flags"]
    assert (checkout["value"], cart["metadata"]["token_status"]) == (first["layout"], "invalid")

    assert web.post("/v1/decide", json=ASK | {"token": token[1:]}).json()["layout"] == usual["layout"]
    assert web.post("/v1/decide", json=ASK | {"token": token, "visitor": "v2"}).json()["token_status"] == "invalid"
    assert (count("kept"), count("invalid")) == (before[0] + 3, before[1] + 2)

    with Client(shared_site.settings) as client:
        assert client.wait_ready("checkout").decide("checkout", "v1", token=token).layout == first["layout"]
        client.decide("checkout", "v2", token=token)
        assert client.token_counts("checkout") == {"kept": 1, "replaced": 0, "overruled": 0, "invalid": 1}


def test_a_forced_decision_is_recorded_as_forced(shared_site, web):
    force = {"image": "people", "button": "blue"}
    made = web.post("/v1/decide", json=ASK | {"force": force, "record": True}).json()
    assert force.items() < made["layout"].items()
    events = shared_site.topics.events(shared_site.settings.impressions)
    assert [event["arm"] for event in events if event["id"] == made["id"]] == ["forced"]

    cart, checkout = web.post(FLAGS, json={"context": {"targetingKey": "v1", "force": force}}).json()["flags"]
    assert (checkout["value"], checkout["reason"]) == (made["layout"], "TARGETING_MATCH")
    assert (checkout["metadata"]["arm"], cart["metadata"]["arm"]) == ("forced", "bandit")
    refused = web.post("/v1/decide", json=ASK | {"force": {"image": "peple"}})
    assert refused.status_code == 400 and "did you mean 'people'" in refused.json()["error"]
    for own in ("yes", ["a"], 1):  # a site's own attribute of that name
        assert web.post(f"{FLAGS}/checkout", json={"context": {"force": own}}).json()["reason"] == "SPLIT"


def test_the_openapi_document_has_them(web):
    schemas = web.get("/openapi.json").json()["components"]["schemas"]
    assert {"force", "token"} <= schemas["DecideRequest"]["properties"].keys()
    for reply in ("Decision", "Metadata"):
        assert {"token", "token_status"} <= schemas[reply]["properties"].keys()
        assert {"off", "forced"} <= set(schemas[reply]["properties"]["arm"]["enum"])
