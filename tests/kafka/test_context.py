"""Number and text keys on Kafka, from a site's events to what a worker serves."""

import httpx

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
