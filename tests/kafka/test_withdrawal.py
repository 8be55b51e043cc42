"""From error events on Kafka to what a worker serves."""

import httpx
import numpy as np

from stream import Admin
from tests.support.events import conversion, impression
from tests.support.processes import until
from tests.support.traffic import now, page_toml, running, send, snapshot_of

MORE = """control = { title = "plain", image = "none" }
guardrails = { page_error = { at_most = "+20%" } }"""
IMAGES = ["none", "product", "people"]


def test_a_harmful_variant_is_withdrawn_until_it_is_restored(site):
    learner, worker = running(site, page_toml(window="7d", more=MORE)), site.worker().ready()

    def images_served():
        with httpx.Client(base_url=worker.url, trust_env=False) as client:
            asked = (client.post("/v1/decide", json={"experiment": "page", "visitor": str(n)}) for n in range(80))
            return {reply.json()["layout"]["image"] for reply in asked}

    until(lambda: images_served() == set(IMAGES))
    rng, time_ms = np.random.default_rng(0), now()
    shown = [impression(n, time_ms, layout={"title": "plain", "image": IMAGES[n % 3]}) for n in range(3_000)]
    failed = [n for n in range(3_000) if rng.random() < (0.3 if n % 3 == 2 else 0.05)]
    send(site, shown, [conversion(n, time_ms, metric="page_error") for n in failed])
    until(lambda: images_served() == {"none", "product"}, what=learner.log)

    labels = {"experiment": "page", "slot": "image", "variant": "people", "metric": "page_error"}
    until(lambda: learner.metric("mvt_variant_withdrawn", **labels) == 1)
    assert "withdrawn     image=people breaks the guardrail on page_error" in site.run("status", "page").stdout
    assert "this serves a withdrawn variant" in site.run("ship", "page", "title=plain", "image=people").stdout
    admin = Admin(site.settings)
    admin.ship("page", None)

    assert site.json("restore", "page", "image=people", "--reason", "mended")["experiments"][0]["state"] == "done"
    assert snapshot_of(site).withdrawn == ()
    until(lambda: images_served() == set(IMAGES) and not learner.metric("mvt_variant_withdrawn"))
    _, step, *_, last = admin.history("page")
    assert (step.by, step.what[:30]) == ("learner", "withdrawn: image=people breaks")
    assert (last.what, last.reason) == ("restore image=people", "mended")
