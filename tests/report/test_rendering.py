import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from stream.analysis.analysis import analyse
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment
from stream.records.snapshot import Summary
from stream.records.trials import PERIOD_MS, Trials
from stream.report.page import render_page
from stream.report.terminal import print_report
from stream.simulate.worlds import page
from tests.support.tables import DAY_MS, START_MS, every_cell, tally

NAMES = [
    "<script>alert(1)</script>",
    '"><img src=x>',
    "=1+1",
    "[/bold]",
    "[red]x",
    ":smile:",
    r"$\frac$",
    "{{ 7 }}",
    "表",
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report():
    slots, context = {"<b>[i]": NAMES, "[/]": NAMES[:2]}, {"<u>": NAMES[3:5]}
    experiment, rng = Experiment(name="odd", window="1m", slots=slots, context=context), np.random.default_rng(0)
    cells = every_cell(experiment)
    score = 0.4 * (cells[:, :2] == 1).all(axis=1)
    parts = [
        tally(rng, cells, 900, score, period=START_MS + day * DAY_MS, arm=arm) for day in range(3) for arm in (1, 2)
    ]
    return analyse(
        experiment, Catalog.of(experiment), Trials.merged(parts), Summary(delays=[(10, 0), (1_000, 50), (60_000, 5)])
    )


def test_the_page_is_self_contained_and_names_stay_text(report):
    html = Page(render_page(report))
    assert all(name in html.text for name in [*NAMES, "<b>[i]", "<u>", report.verdict, "Pairs that matter"])
    assert not html.tags & {"script", "link", "u", "a"}
    assert len(html.addresses) == 4  # two slots' shares, the rate and the delays
    for address in html.addresses:
        svg = base64.b64decode(address.removeprefix("data:image/svg+xml;base64,"), validate=True)
        assert ElementTree.fromstring(svg).tag.endswith("svg")


def test_the_terminal_leads_with_the_verdict_and_names_stay_text(report, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    print_report(report)
    text = capsys.readouterr().out
    assert text.splitlines()[2] == report.verdict
    assert all(name in text for name in [*NAMES, "<b>[i]", "[/]"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("base", [0, 0.2, 1])
@pytest.mark.parametrize("periods", [[], [0], [-1, -2], [START_MS, START_MS + PERIOD_MS], [START_MS, 2 * START_MS]])
def test_thin_data_still_renders(periods, base, capsys):
    experiment, rng = page(12), np.random.default_rng(0)
    parts = [tally(rng, every_cell(experiment), 2, base=base, period=period) for period in periods]
    report = analyse(
        experiment, Catalog.of(experiment), Trials.merged([Trials.empty(1), *parts]), Summary(delays=[(1_000, 1)])
    )
    print_report(report)
    for text in (capsys.readouterr().out, Page(render_page(report)).text):
        assert "No winner" in text and "nan" not in text
        assert ("not a winner" in text) == bool(periods)  # with no outcomes there is not even a guess
