"""A variant that loses impressions, from a client's decisions to status, the report and the metrics."""

from stream import Client
from tests.support.events import conversion, impression
from tests.support.processes import until
from tests.support.traffic import counted, now, page_toml, running, send


def test_lost_impressions_show_everywhere_until_their_span_is_ignored(site):
    learner = running(site, page_toml("7d"))
    with Client(site.settings).wait_ready("page") as client:
        decisions = client.policy("page").decide_many([f"v{n}" for n in range(6_000)])
    start_ms, kept = now(), [(n, each) for n, each in enumerate(decisions) if n % 2 or each.layout["title"] == "plain"]
    send(site, [impression(n, start_ms, visitor=f"v{n}", layout=each.layout) for n, each in kept])
    counted(site, open=len(kept))
    send(site, conversions=[conversion(kept[0][0], start_ms)])
    counted(site, open_converted=1)

    (failed,) = (each for each in site.json("status", "page")["health"] if not each["ok"])
    assert (failed["check"], failed["withholds"]) == ("traffic", True)
    assert "traffic withholds the verdict: title=urgent has about" in site.run("status", "page").stdout
    until(lambda: learner.metric("mvt_health_level", experiment="page", check="traffic") == 3)
    report = site.json("report", "page")
    assert (report["decision"], report["provisional"]["impressions"]) == ("fix_data", len(kept))

    site.run("ignore", "page", "--from", str(start_ms), "--to", str(start_ms + 1))
    until(lambda: learner.metric("mvt_health_level") == 0)
