"""HTTP, OFREP and the client read ids and context alike, and carry a propensity to Kafka."""

import json

from stream import Client, Policy
from tests.support.serving import LAYOUT, Topics, checkout, http
from tests.support.snapshots import snapshot_of

UUID = "6f9619ff-8b86-d011-b42d-00c04fc964ff"
SNAPSHOT = snapshot_of(checkout(propensities=True, holdout={"share": 0.2}), sequence=5)
SHOWN = {"experiment": "checkout", "layout": LAYOUT}


def post(web, path, body):
    return web.post(path, content=json.dumps(body)).json()


def test_every_way_in_gives_the_policys_decision_and_records_it(site):
    topics, policy = Topics(site.settings).create().publish(SNAPSHOT), Policy(SNAPSHOT)
    context = {"device": " Mobile", "title": "cut \ud83d"}
    with http(site.worker().ready()) as web, Client(site.settings) as client:
        for visitor in (f"{n:x}{UUID[1:]}" for n in range(16)):
            expected = policy.decide(visitor, {"device": "mobile"})
            asked = {"experiment": "checkout", "visitor": visitor.upper(), "context": context, "record": True}
            reply = post(web, "/v1/decide", asked | {"id": f"http-{visitor}"})
            flag = post(
                web, "/ofrep/v1/evaluate/flags/checkout", {"context": context | {"targetingKey": visitor.upper()}}
            )
            own = client.decide("checkout", visitor.upper(), context, id=f"client-{visitor}", record=True)
            assert reply["layout"] == flag["value"] == own.layout == expected.layout
            assert reply["propensity"] == flag["metadata"]["propensity"] == own.propensity == expected.propensity
        events = topics.events(site.settings.impressions)
        assert len(events) == 32
        for event in events:
            expected = policy.decide(event["visitor"], {"device": "mobile"})
            assert (event["snapshot"], event["propensity"]) == (5, expected.propensity)
            assert event["context"] == {"device": "mobile"}

        nobody = {"context": {"targetingKey": "undefined"}}
        assert len({post(web, "/ofrep/v1/evaluate/flags/checkout", nobody)["variant"] for _ in range(60)}) > 1
        assert "placeholder" in post(web, "/v1/impressions", SHOWN | {"id": "null"})["error"]
        assert "placeholder" in post(web, "/v1/conversions", {"visitor": "[object Object]"})["error"]
        typo = SHOWN | {"id": "a", "layout": LAYOUT | {"image": "peple"}}
        assert "did you mean 'people'" in post(web, "/v1/impressions", typo)["error"]

        decided = {"snapshot": 5, "propensity": 0.25, "visitor": "None"}
        listed = [SHOWN | decided | {"id": "sent", "note": "\ud83d"}, SHOWN | {"id": "own", "snapshot": {"cart": 1}}]
        assert post(web, "/v1/impressions", listed) == {"accepted": 2}
        client.impression(id="called", context=context, **SHOWN, **decided)
    events = {event["id"]: event for event in topics.events(site.settings.impressions)}
    kept = [[events[id].get(field) for field in decided] for id in ("sent", "called", "own")]
    assert kept == [[5, 0.25, None], [5, 0.25, None], [None, None, None]]
