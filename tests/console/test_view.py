"""What one experiment's page says, from the learner's snapshot, the history and the findings."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from stream.console.access import Access
from stream.console.analyses import Analysis
from stream.console.api import details
from stream.console.findings import Findings
from stream.console.mirror import ImpressionRate
from stream.console.templating import templates
from stream.console.traffic import TrafficTimeline
from stream.console.view import View
from stream.control.admin import Standing
from stream.experiment.revisions import Definition
from stream.records.commands import HistoryLine
from stream.records.reactions import Fall, LayoutProbe, Reactions
from stream.records.snapshot import TrialRecord
from stream.records.trials import Trials
from tests.support.reports import SHIP
from tests.support.serving import checkout
from tests.support.snapshots import snapshot_of
from tests.support.tables import DAY_MS, START_MS


def view_of(history=(), ignored=(), shipped=None, **changes):
    snapshot = replace(snapshot_of(checkout()), trials=TrialRecord(ignored=ignored), **changes)
    traffic, ones = TrafficTimeline(snapshot.catalog), np.ones(10, np.int64)
    codes = np.ones((10, len(snapshot.catalog.columns)), np.uint16)
    traffic.add(Trials.counted(START_MS + DAY_MS * np.arange(10), codes, ones, ones))
    definition = Definition(
        snapshot.experiment, snapshot.catalog, "mvt", START_MS, "", shipped=shipped, ignored=ignored
    )
    findings = Findings(SHIP, traffic.timeline(), [])
    return View(Standing(definition, 1, True, history), snapshot, Analysis(findings, snapshot), None)


def test_edits_the_learners_steps_and_ignored_spans_are_marked_on_the_traffic():
    history = [
        HistoryLine(START_MS + 1, "operator", "start with title (2)"),
        HistoryLine(START_MS + 2 * DAY_MS, "operator", "add variant title=new"),
        HistoryLine(START_MS + 4 * DAY_MS, "learner", "withdrawn: title=new"),
    ]
    view = view_of(history, ignored=((START_MS + 6 * DAY_MS, START_MS + 7 * DAY_MS),))
    marks = [(mark["kind"], mark["by"], bool(mark["to"])) for mark in details(view)["marks"]]
    assert marks == [("edit", "operator", False), ("step", "learner", False), ("ignored", None, True)]
    drawn = templates().get_template("views.html").module.traffic(view.plots())
    assert all(part in drawn for part in ('"pin step"', "· the learner", "· operator", '"band ignored"'))


def test_a_probe_and_a_demoted_variant_are_announced_and_it_can_be_restored():
    probe, fall = (
        LayoutProbe("conversions fell", START_MS, (("title", "plain"),), 0.05),
        Fall("variant", "title", "urgent", START_MS, 0.0, 0.02),
    )
    view = view_of(reactions=Reactions(probe, (fall,)))
    assert (view.health_label.text, view.needs_attention, len(details(view)["reactions"])) == (
        "Variant demoted",
        True,
        2,
    )
    common = {"view": view, "access": Access("", None, read_only=False), "mirror": None, "user": "", "result": None}
    page = templates().get_template("history.html").render(common, tab="history", skipped=0)
    assert all(part in page for part in ("title=urgent has had next to none", "5% of visitors without", "do/restore"))
    assert view.restorable == [("title", "urgent")]


def test_it_says_whether_what_is_shipped_is_what_the_report_advises():
    other = dict.fromkeys(SHIP.best, "other")
    assert [view_of(shipped=each).is_as_advised for each in (None, SHIP.best, other)] == [None, True, False]


def test_the_manual_lists_every_key_of_the_json():
    manual = (Path(__file__).parents[2] / "docs" / "console.md").read_text()
    assert [key for key in details(view_of()) if f"`{key}`" not in manual] == []


def test_the_pace_holds_between_rare_snapshots_and_falls_to_zero_when_they_stop():
    pace, seen = ImpressionRate(), []
    for second in range(400):
        published = min(second // 50 * 50, 200)
        pace.note(second, START_MS + 1000 * published, 2 * published)
        seen.append(pace.per_minute)
    assert (set(seen[:50]), set(seen[50:260]), set(seen[261:])) == ({None}, {120}, {0})


def test_commands_and_times_are_set_for_a_page_and_the_rest_stays_text():
    text = "<i>a</i> since 2027-01-04T12:30:05.250Z; "
    text += "run `mvt-stream ignore <u> --to 2027-01-04T13:00:00Z`, or `b` 2027-99-99T00:00:00Z"
    assert templates().from_string("{{ text|prose }}").render(text=text) == (
        "&lt;i&gt;a&lt;/i&gt; since 4 Jan 2027, 12:30:05 UTC; "
        "run <code>mvt-stream ignore &lt;u&gt; --to 2027-01-04T13:00:00Z</code>, or `b` 2027-99-99T00:00:00Z"
    )
