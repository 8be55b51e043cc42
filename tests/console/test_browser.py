"""Each control in Chromium, through to what a worker then serves.

The tests share a browser, a console, a learner and a worker, and each has an experiment of its own. The last one
stops the learner.
"""

import json
import re
import shutil
import subprocess
import threading
from datetime import UTC, datetime
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import msgspec
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from stream.console.analyst import Analyst
from stream.console.findings import Failure, StillReading
from stream.control.admin import Admin
from stream.control.advice import live_report
from stream.experiment.file import Experiment
from stream.records.trial_index import Address, TrialIndex
from tests.support.processes import Site, until
from tests.support.serving import http
from tests.support.traffic import counted, now, send, snapshot_of

CONTROL = {"title": "plain", "image": "none"}
SLOTS = {"title": ["plain", "urgent"], "image": ["none", "product", "people"]}
ODD = ['"><img src=x>', "</textarea><u>{{ 7 }}", "it's"]
TRIALS = 6_000
PATIENCE_MS = 60_000


def experiment(name, **changes):
    keys = {"name": name, "window": "2s", "grace": "1s", "min_duration": "0s", "control": CONTROL, "slots": SLOTS}
    return Experiment.from_dict(keys | changes)


EXPERIMENTS = [
    *map(experiment, ("pause", "share", "ship", "withdraw", "edit", "stale", "live", "gone", "alone")),
    experiment("shop", context={"device": ["mobile", "desktop"]}),
    experiment("odd", control={ODD[0]: ODD[1]}, slots={ODD[0]: ODD[1:]}, context={ODD[1]: ODD}),
]


class System:
    def __init__(self, site):
        self.site, self.admin = site, Admin(site.settings)
        self.admin.apply(EXPERIMENTS, partitions=1)
        self.shop_ms = self._go_shopping()  # before there is a learner, to which these would be late
        self.learner, self.worker = site.learner(), site.worker()
        self.console = site.console("--worker-url", self.worker.url)
        self.learner.ready(), self.worker.ready()
        self.caller = http(self.worker)
        until(lambda: self.console.get("/api/experiments/shop").status_code == 200, 120, self.console.log)

    def decisions(self, name, **more):
        asked = ({"experiment": name, "visitor": f"v{number}", **more} for number in range(60))
        return [self.caller.post("/v1/decide", json=body).json() for body in asked]

    def serves(self, name, check, **more):
        """Waits until `check` holds for the layouts and arms of 60 visitors."""

        def holds():
            decisions = self.decisions(name, **more)
            return "layout" in decisions[0] and check([d["layout"] for d in decisions], {d["arm"] for d in decisions})

        until(holds, what=lambda: str(self.decisions(name, **more)[:5]))

    def _go_shopping(self):
        """Mobile likes the urgent title and desktop the plain one. Returns when the first of 30 seconds began."""
        rng, start_ms, impressions, conversions = np.random.default_rng(0), now() // 1000 * 1000 - 30_000, [], []
        for number in range(TRIALS):
            layout = {slot: str(rng.choice(names)) for slot, names in SLOTS.items()}
            device, event = (
                str(rng.choice(["mobile", "desktop"])),
                {"time": start_ms + number * 5, "visitor": f"s{number}"},
            )
            impressions.append(
                event | {"experiment": "shop", "id": f"i{number}", "layout": layout, "context": {"device": device}}
            )
            is_liked = (device == "mobile") == (layout["title"] == "urgent")
            if rng.random() < 0.1 + 0.4 * is_liked + 0.2 * (layout["image"] == "product"):
                conversions.append(event | {"impression": f"i{number}"})
        send(self.site, *([json.dumps(each).encode() for each in events] for events in (impressions, conversions)))
        return start_ms


@pytest.fixture(scope="module")
def system(kafka_address, tmp_path_factory):
    site = Site(kafka_address, tmp_path_factory.mktemp("console"))
    try:
        system = System(site)
        yield system
        assert "Traceback" not in system.console.log()
    finally:
        site.close()


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("needs chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser, system):
    """No page may raise an error, break the content security policy, or ask another host for anything."""
    page, faults = browser.new_page(base_url=system.console.url), []
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", faults.append)
    page.on("console", lambda said: "violates the following" in said.text and faults.append(said.text))
    page.on("request", lambda request: request.url.startswith(system.console.url) or faults.append(request.url))
    yield page
    page.context.close()
    assert faults == []


def link(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def more(page, name):
    page.locator(".menu summary").click()
    link(page, name)


def press(page, name, said=None):
    """With `said`, waits for the page that gives that result."""
    before = page.url
    page.get_by_role("button", name=name, exact=True).click()
    if said:
        page.wait_for_url(lambda url: url != before)
        expect(page.locator("#result")).to_contain_text(said)


def test_pause_and_resume_by_keyboard(page, system):
    page.goto("/experiments/pause")
    page.get_by_role("link", name="Pause", exact=True).press("Enter")
    expect(page.get_by_label("Reason")).to_be_focused()
    page.keyboard.type("the page is broken")
    page.keyboard.press("Enter")
    expect(page.locator("#state")).to_have_text("Paused")
    system.serves("pause", lambda layouts, arms: arms == {"off"} and all(each == CONTROL for each in layouts))
    link(page, "History")
    expect(page.locator(".events li").first).to_contain_text(re.compile(r"\(console\)\s+Pause.*the page is broken"))
    link(page, "Resume")
    press(page, "Resume now", "Done")
    system.serves("pause", lambda layouts, arms: arms == {"bandit"})


def test_share_keeps_a_wrong_entry_beside_its_error(page, system):
    page.goto("/experiments/share")
    link(page, "Share 100%")
    field = page.get_by_label("Share of visitors, in percent")
    field.fill("250")
    press(page, "Change share")
    expect(field).to_have_accessible_description(re.compile("from 0 to 100"))
    expect(field).to_have_value("250")
    field.fill("50")
    press(page, "Change share", "50%")
    system.serves("share", lambda layouts, arms: arms == {"bandit", "off"})


def test_ship_asks_first_and_can_be_undone(page, system):
    page.goto("/experiments/ship")
    link(page, "Ship…")
    page.get_by_label("image").select_option("people")
    press(page, "Review")
    expect(page.locator("dialog")).to_contain_text("The report does not advise this")
    assert system.admin.standing("ship").state == "running"
    press(page, "Ship to everyone", "Done")
    system.serves("ship", lambda layouts, arms: all(each == CONTROL | {"image": "people"} for each in layouts))
    link(page, "Go back to learning")
    press(page, "Go back to learning", "Done")
    system.serves("ship", lambda layouts, arms: len({each["image"] for each in layouts}) == 3)


def test_withdraw_and_restore_with_no_script(browser, system):
    page = browser.new_page(base_url=system.console.url, java_script_enabled=False)
    page.goto("/experiments/withdraw/setup")
    link(page, "Withdraw one")
    page.get_by_label("Variant", exact=True).select_option("image = people")
    press(page, "Withdraw", "Done")
    system.serves("withdraw", lambda layouts, arms: {each["image"] for each in layouts} == {"none", "product"})
    page.get_by_role("link", name="Restore").first.click()
    press(page, "Restore", "Done")
    system.serves("withdraw", lambda layouts, arms: "people" in {each["image"] for each in layouts})
    page.context.close()


def test_a_new_experiment_says_how_to_send_its_first_events_and_when_they_came(page, system):
    page.goto("/")
    link(page, "New experiment")
    page.get_by_label("Name", exact=True).fill("shop")
    page.locator("#slot-0").fill("title")
    page.locator("#variants-0").fill("plain\nplain")
    page.locator("#control-0").fill("plain")
    press(page, "Add a guardrail")
    expect(page.locator("#guardrail-0")).to_be_focused()
    press(page, "Review")
    expect(page.locator("#variants-0")).to_have_accessible_description(re.compile("repeated"))
    page.locator("#variants-0").fill("plain\nurgent")
    press(page, "Review")
    expect(page.get_by_label("Name", exact=True)).to_have_accessible_description(re.compile("has this name already"))
    page.get_by_label("Name", exact=True).fill("fresh")
    page.locator("#metric").fill("purchase")
    press(page, "Review")
    press(page, "Start experiment", "Done")
    assert not page.locator("#notice-queued").count()
    system.serves("fresh", lambda layouts, arms: {each["title"] for each in layouts} == {"plain", "urgent"})
    for step, what in (("#step-2", "impression"), ("#step-3", "conversion")):
        command = page.locator(f"{step} code.block").inner_text()
        subprocess.run(["sh", "-c", f"{command} --fail --silent --noproxy '*'"], check=True, capture_output=True)
        expect(page.locator(step)).to_contain_text(f"The first {what} has arrived")


def test_an_edit_shows_its_changes_first(page, system):
    page.goto("/experiments/edit")
    more(page, "Edit the setup")
    press(page, "Edit as a file")
    text = page.get_by_label("Experiment file", exact=True)
    text.fill(text.input_value().replace('"people"', '"video"'))
    press(page, "Review")
    expect(page.locator(".changes li")).to_have_text(["Add variant image=video.", "Remove variant image=people."])
    assert system.admin.definition("edit").revision == 1
    press(page, "Apply changes", "Done")
    system.serves("edit", lambda layouts, arms: {each["image"] for each in layouts} == {"none", "product", "video"})


def test_an_edit_on_a_stale_page_is_refused(page, system):
    page.goto("/experiments/stale/edit")
    page.get_by_label("Window").fill("1h")
    press(page, "Review")
    expect(page.locator(".changes")).to_contain_text("1h")
    system.admin.set_share("stale", 0.3, by="operator")
    for button in ("Apply changes", "Review"):
        with page.expect_response("**/edit") as answered:
            press(page, button)
        assert answered.value.status == 409
        expect(page.locator(".problem")).to_contain_text(re.compile("out of date.*operator.*30%"))
        expect(page.get_by_label("Window")).to_have_value("1h")
    assert system.admin.definition("stale").experiment == experiment("stale", share=0.3)


def test_a_page_stays_current_and_keeps_focus_text_and_dialog(page, system):
    page.goto("/")
    page.get_by_label("Find by name").press_sequentially("liv")
    expect(page.locator(".list tbody tr")).to_have_count(1)
    system.admin.pause("live")
    expect(page.locator("#row-live")).to_contain_text("Paused")
    expect(page.get_by_label("Find by name")).to_be_focused()
    expect(page.get_by_label("Find by name")).to_have_value("liv")
    link(page, "live")
    link(page, "Share 100%")
    field = page.get_by_label("Share of visitors, in percent")
    field.fill("12")
    system.admin.resume("live", by="operator")
    expect(page.locator("#notice-paused")).to_have_count(0)
    expect(field).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".problem")).to_contain_text("out of date")
    expect(field).to_have_value("12")
    page.keyboard.press("Escape")
    expect(page.locator("#do-share")).to_be_focused()


def test_names_and_reasons_stay_text_and_pages_fit_a_phone(page, system):
    shown = {"experiment": "odd", "layout": {ODD[0]: ODD[1]}, "context": {ODD[1]: ODD[2]}}
    events = [shown | {"id": f"odd{n}", "time": now() - 2_100 * (n % 2)} for n in range(20)]
    send(system.site, [json.dumps(each).encode() for each in events])
    system.admin.withdraw("odd", ODD[0], ODD[2], by=ODD[0], reason=ODD[1])
    page.set_viewport_size({"width": 360, "height": 700})
    until(lambda: all(map(system.console.get("/api/experiments/odd").json().get, ("report", "withdrawn"))))
    for part in ("", "/contexts", "/history", "/setup", "/edit", "/do/ship", "/do/pause", "/do/restore"):
        page.goto(f"/experiments/odd{part}")
        assert ODD[0] in page.locator("main").text_content() or page.locator("#slot-0").input_value() == ODD[0]
        assert not page.locator("main img, main u").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, part


def test_the_report_the_plan_by_context_and_an_ignored_span(page, system):
    page.goto("/experiments/shop")
    expect(page.locator("#foot")).to_contain_text(f"{TRIALS:,} impressions")
    expect(page.locator(".headline")).to_have_text("Ship by context:")
    link(page, "Contexts")
    expect(page.locator(".served > div").first).to_contain_text(re.compile(r"mobile.*urgent", re.S))
    link(page, "Overview")

    more(page, "Ignore a span of time")
    for label, seconds in (("From", 5), ("To (UTC)", 15)):
        moment = datetime.fromtimestamp(system.shop_ms / 1000 + seconds, UTC)
        page.get_by_label(label).evaluate("(field, time) => field.value = time", f"{moment:%Y-%m-%dT%H:%M:%S}")
    press(page, "Review")
    expect(page.locator("dialog")).to_contain_text("about 2,000 of 6,000 impressions")
    press(page, "Ignore them", "Ignore the trials")
    expect(page.locator("#foot")).to_contain_text("4,000 impressions")
    expect(page.locator("#traffic .band.ignored")).to_have_count(len(SLOTS))
    expect(page.locator("#traffic .key")).to_contain_text("the trials from here are ignored")
    page.locator("#traffic .tip").first.hover()
    expect(page.locator("#tooltip")).to_contain_text(re.compile(r"impressions\s+plain: \d+%"))
    sequence = counted(system.site, "shop", ignored=2_000).sequence
    until(lambda: system.decisions("shop")[0]["snapshot"] >= sequence)
    link(page, "Setup")
    link(page, "Count again")
    press(page, "Count them", "Stop ignoring")
    page.goto("/experiments/shop/do/relearn")
    press(page, "Learn again", "Learn again from the stored trials")
    expect(page.locator("#foot")).to_contain_text(f"{TRIALS:,} impressions")

    link(page, "Ship the plan…")
    press(page, "Review")
    expect(page.locator("dialog")).to_contain_text("The report advises this")
    press(page, "Ship to everyone", "Done")
    for device, title in (("mobile", "urgent"), ("desktop", "plain")):
        system.serves(
            "shop",
            lambda layouts, _, title=title: {each["title"] for each in layouts} == {title},
            context={"device": device},
        )
    expect(page.locator("#notice-shipped")).to_contain_text("as the report advises")
    whole = system.console.get("/api/experiments/shop").json()
    assert (whole["state"], whole["report"]["impressions"], sum(whole["traffic"]["impressions"])) == (
        "shipped",
        TRIALS,
        TRIALS,
    )


def test_reading_a_little_at_a_time_gives_the_report_of_the_command(system):
    settings, snapshot = system.site.settings, counted(system.site, "shop", open=0)
    index, analyst = snapshot.trials.index, Analyst(settings, read_seconds=0)

    def with_pages(*pages):
        return msgspec.structs.replace(
            snapshot, trials=msgspec.structs.replace(snapshot.trials, index=TrialIndex(pages))
        )

    pages = (*index.sealed, *index.recent) * 3
    assert analyst.analyse(with_pages(*pages[:1])).report.impressions == pages[0].rows
    assert isinstance(analyst.analyse(with_pages(*pages)), StillReading)
    while isinstance(found := analyst.analyse(with_pages(*pages)), StillReading):
        pass
    assert found.report == live_report(settings, with_pages(*pages))
    lost = analyst.analyse(with_pages(*pages, Address(1, pages[0].offset, 10)))
    assert isinstance(lost, Failure) and "missing" in lost.message
    forgetful = Analyst(settings, kept_bytes=1, read_seconds=0)
    answers = [forgetful.analyse(with_pages(*pages)) for _ in pages]
    assert answers[-1].report == found.report and not forgetful.kept


def test_reset_and_delete_need_the_name_typed(page, system):
    page.goto("/experiments/gone")
    era = until(lambda: snapshot_of(system.site, "gone")).origin.era
    for verb in ("Reset", "Delete"):
        more(page, verb)
        press(page, f"{verb} for good")
        expect(page.get_by_label("Type gone")).to_have_attribute("aria-invalid", "true")
        page.get_by_label("Type gone").fill("gone")
        press(page, f"{verb} for good", "Done")
        until(lambda: (snapshot := snapshot_of(system.site, "gone")) is None or snapshot.origin.era != era)
    until(lambda: "layout" not in system.decisions("gone")[0])


def test_another_site_cannot_post_to_it_or_frame_it(browser, system, tmp_path):
    address = f"{system.console.url}/experiments/alone"
    form = f'<form method="post" action="{address}/do/pause"><button name="step" value="confirm">Go</button></form>'
    (tmp_path / "index.html").write_text(f'<iframe src="{address}"></iframe>{form}')
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{other.server_port}")
        assert not page.frames[1].locator("#state").count()
        page.get_by_role("button").click()
        expect(page.locator("#why")).to_contain_text("refused")
        page.context.close()
        other.shutdown()
    assert system.admin.standing("alone").state == "running"


def test_with_no_learner_a_pause_works_and_an_edit_is_only_queued(page, system):
    until(lambda: snapshot_of(system.site, "alone"))
    page.goto("/experiments/alone")
    system.learner.process.terminate()
    expect(page.locator("#notice-learner")).to_contain_text("These figures are from")
    link(page, "Pause")
    press(page, "Pause now", "Done")
    system.serves("alone", lambda layouts, arms: arms == {"off"})
    expect(page.locator("#notice-queued")).to_have_count(0)
    more(page, "Edit the setup")
    page.get_by_label("Window").fill("1h")
    press(page, "Review")
    press(page, "Apply changes", "Queued: this has not happened yet")
    expect(page.locator("#notice-queued")).to_be_visible()

    system.console.process.terminate()
    assert system.console.process.wait(60) == 0
    expect(page.locator("#offline")).to_be_visible()
