"""From a client's decisions, through the learner and an export, to an off-policy estimate."""

import csv
import io

import numpy as np
import pytest
from estimators.bandits import ips

from stream import Client
from tests.support.traffic import counted, now, page_toml, running

VISITORS = 20_000
TARGET = {"title": "urgent", "image": "people"}
RATE, OTHERS_RATE = 0.6, 0.1
MORE = """propensities = true
forbid = [{ title = "urgent", image = "none" }]
holdout = { share = 0.4, layout = { title = "plain", image = "none" } }"""


def test_an_inverse_propensity_estimate_from_an_export_recovers_a_layouts_rate(site):
    running(site, page_toml(window="5s", grace="3s", more=MORE))
    rng = np.random.default_rng(0)
    with Client(site.settings).wait_ready("page") as client:
        policy, shown, bought = client.policy("page"), [], []
        for visitor in range(VISITORS):
            decision = policy.decide(visitor, exclude={"image": ["product"]} if visitor % 2 else None)
            decided = {field: getattr(decision, field) for field in ("id", "layout", "arm", "snapshot", "propensity")}
            shown.append(decided | {"experiment": "page", "visitor": visitor})
            if rng.random() < (RATE if decision.layout == TARGET else OTHERS_RATE):
                bought.append({"impression": decision.id})
        dated = {"time": now()}
        client.conversions([event | dated for event in bought])
        client.impressions([event | dated for event in shown])
    counted(site, converted=len(bought), unconverted=VISITORS - len(bought))

    rows = list(csv.DictReader(io.StringIO(site.run("export", "page", "--trials").stdout)))
    assert {row["snapshot"] for row in rows} == {str(policy.snapshot.sequence)}
    exported = sorted(float(row["propensity"]) for row in rows)
    assert exported == pytest.approx(sorted(event["propensity"] for event in shown), rel=1e-5)
    estimator = ips.Estimator()
    for row in rows:
        estimator.add_example(float(row["propensity"]), int(row["converted"]), float(TARGET.items() <= row.items()))
    assert estimator.get() == pytest.approx(RATE, abs=0.07)  # four standard errors
