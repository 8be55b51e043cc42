"""Number and text keys on Kafka, from a site's events to what a worker serves."""

from itertools import product

import httpx

from stream import Admin
from stream.control.advice import live_report
from stream.experiment.shipping import ContextLayout
from stream.kafka.log import Log
from tests.support.events import conversion, impression
from tests.support.processes import until
from tests.support.traffic import counted, leading, now, page_toml, running, send


def test_a_worker_personalises_from_open_windows_and_a_new_learner_keeps_the_bins(site):
    first = running(site, page_toml("1h", "1s", more='context = { basket = "number", country = "text" }'))
    worker, time, shown, bought = site.worker(), now() - 600_000, [], []
    for n in range(4_000):
        title, basket, country = ("plain", "urgent")[n % 2], n // 2 % 100, "Chad" if n % 3 else f"{n}@example.org"
        layout = {"title": title, "image": ("none", "product", "people")[n // 6 % 3]}
        shown.append(impression(n, time, layout=layout, context={"basket": basket, "country": country}))
        if (title == "urgent") == (basket >= 50) and n % 7 < 4:
            bought.append(conversion(n, time))
    send(site, shown, bought)
    counted(site, open=4_000, open_converted=len(bought))
    http = httpx.Client(base_url=worker.ready().url)

    def titles(basket):
        asked = {"experiment": "page", "context": {"basket": basket, "country": "chad"}}
        return [http.post("/v1/decide", json=asked).json()["layout"]["title"] for _ in range(20)]

    until(lambda: titles(10).count("plain") >= 18 and titles(90.5).count("urgent") >= 18, 90, first.log)
    before = counted(site)
    assert before.catalog.bins[1].values == ("Chad", "(other)")
    first.process.terminate()
    first.process.wait(60)

    leading(site.learner())
    send(site, [impression("one more", now())])
    assert counted(site, open=4_001).catalog.bins[1] == before.catalog.bins[1]
    for topic in (site.settings.snapshots, site.settings.checkpoints, site.settings.journal):
        with Log(site.settings, topic) as log:
            assert b"example.org" not in b"".join(record.value() or b"" for record in log.to_end())


def test_a_plan_with_a_range_and_a_text_is_shipped_and_served_with_no_learner(site):
    learner = running(site, page_toml("1s", "1s", more='context = { basket = "number", country = "text" }'))
    rows = [
        f"{title};{image};{basket},50;{country};2000;{300 if (title == 'urgent') == liked else 100}"
        for title, image, basket, country in product(
            ("plain", "urgent"), ("none", "product", "people"), range(0, 100, 10), ("Chad", "Peru", "Fiji", "=1+1")
        )
        for liked in [basket >= 80 or country == "=1+1"]
    ]
    (past := site.folder / "past.csv").write_text(
        "\n".join(["Title;Image;Basket;Country;Impressions;Conversions", *rows])
    )
    admin = Admin(site.settings)
    admin.warm_start("page", past)
    until(lambda: "Chad" in counted(site).catalog.bins[1].values, 90, learner.log)
    rules = live_report(site.settings, counted(site)).context_plan.rules
    assert sorted(rule.who for rule in rules) == ["basket is 80 or more", "country==1+1", "everyone else"]
    learner.process.terminate()
    learner.process.wait(60)

    words = "to basket is 80 or more"
    assert words in site.run("ship", "page", "--by-context").stdout
    assert words in site.run("status", "page").stdout and words in site.run("history", "page").stdout
    http = httpx.Client(base_url=site.worker().ready().url)

    def titles():
        contexts = {"basket": 79.99, "country": "Peru"}, {"basket": 80}, {"basket": 3, "country": " =1+1"}, {}
        asked = ({"experiment": "page", "context": context} for context in contexts)
        return [http.post("/v1/decide", json=each).json()["layout"]["title"] for each in asked]

    assert titles() == ["plain", "urgent", "urgent", "plain"]
    before = counted(site)
    learner = site.learner()
    past.write_text(
        "title,image,basket,country,impressions,conversions\n"
        + "\n".join(f"plain,none,{500 + k},Togo,50000,9" for k in range(50))
    )
    admin.warm_start("page", past)
    until(lambda: counted(site).catalog.bins[0] != before.catalog.bins[0], 90, learner.log)
    assert titles() == ["plain", "urgent", "urgent", "plain"]
    assert counted(site).shipped_by_context == tuple(ContextLayout(rule.context, rule.layout) for rule in rules[:-1])
    assert site.run("export", "page").stdout.count(",80.5,") == 6 * 4
