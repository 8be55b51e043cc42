"""From conversions that stop on Kafka to what a worker serves, and what an operator is told."""

import itertools

import httpx
import numpy as np

from stream import Admin, Policy
from tests.support.events import conversion, impression
from tests.support.processes import until
from tests.support.traffic import now, page_toml, running, send, snapshot_of

LABELS = {"experiment": "page", "slot": "image", "variant": "people"}


def test_a_broken_variant_is_demoted_through_a_restart_until_it_is_restored(site):
    learner, worker = running(site, page_toml(window="7d")), site.worker().ready()
    rng, numbers = np.random.default_rng(0), itertools.count()

    def visit(count, rate_of_people):
        """Returns once the learner has judged these visitors."""
        ids, time_ms = list(itertools.islice(numbers, count)), now()
        layouts = [each.layout for each in Policy(snapshot_of(site)).decide_many(ids)]
        rates = [rate_of_people if layout["image"] == "people" else 0.2 for layout in layouts]
        shown = [impression(id, time_ms, layout=layout) for id, layout in zip(ids, layouts, strict=True)]
        send(site, shown, [conversion(id, time_ms) for id in np.array(ids)[rng.random(count) < rates].tolist()])
        until(lambda: snapshot_of(site).counts.open == ids[-1] + 1, what=learner.log)

    def share_of_people():
        with httpx.Client(base_url=worker.url, trust_env=False) as client:
            asked = (client.post("/v1/decide", json={"experiment": "page", "visitor": str(n)}) for n in range(60))
            return np.mean([reply.json()["layout"]["image"] == "people" for reply in asked])

    visit(9_000, 0.3)
    visit(9_000, 0.3)
    until(lambda: share_of_people() > 0.9)
    until(lambda: visit(150, 0) or snapshot_of(site).reactions.demoted, 60, learner.log)
    until(lambda: share_of_people() < 0.1)

    learner.kill()
    learner = site.learner()
    until(lambda: learner.metric("mvt_variant_demoted", **LABELS) == 1, 90)
    assert learner.metric("mvt_reactions_total", experiment="page", step="demoted") == 1
    assert "demoted: image=people has had next to none" in site.run("status", "page").stdout
    assert site.json("status", "page")["reactions"]["falls"][0]["variant"] == "people"

    assert site.json("restore", "page", "image=people")["experiments"][0]["state"] == "done"
    until(lambda: share_of_people() > 0.9 and not learner.metric("mvt_variant_demoted"))
    steps = [event.what.split(":")[0] for event in Admin(site.settings).history("page") if event.by == "learner"]
    assert steps[:3] == ["probe started", "probe ended", "demoted"]
    # A second probe may follow, of the title that was mostly shown with that image.
    assert [step for step in steps[3:] if not step.startswith("probe")] == ["taken back"]
