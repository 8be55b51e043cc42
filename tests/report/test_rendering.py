import re
from html.parser import HTMLParser

import numpy as np
import pytest
from msgspec.structs import replace

from stream.analysis.analysis import analyse
from stream.analysis.result import Estimate, Serving, Wait
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment
from stream.records.snapshot import Summary
from stream.records.trials import PERIOD_MS, Trials
from stream.report.page import render_page
from stream.report.terminal import print_report
from stream.simulate.worlds import page
from tests.support.reports import BEST, CONTROL, REPORTS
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
    assert not html.addresses and "img" not in html.tags
    assert render_page(report).count('<svg role="img"') == 5  # two slots' shares, the rate, impressions and delays


def test_the_terminal_leads_with_the_verdict_and_names_stay_text(report, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "600")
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
        assert report.decision == "keep_going" and "nan" not in text and "To ship" not in text
        assert ("not a winner" in text) == (report.expected_loss is not None)  # with no outcomes there is no guess
        assert not re.search(r"\d,\d{3}(\.\d)?%", text)


@pytest.fixture
def words(capsys, monkeypatch):
    """What the terminal and the page say of a report."""
    monkeypatch.setenv("COLUMNS", "250")

    def both(report):
        print_report(report)
        return [" ".join(text.split()) for text in (capsys.readouterr().out, Page(render_page(report)).text)]

    return both


@pytest.mark.parametrize(("shown", "won"), [(20, [0, 4]), (1_000, [0, 6]), (5_000, [0, 40])])
def test_a_handful_of_conversions_gives_no_absurd_interval(words, shown, won):
    experiment = Experiment(name="few", window="1m", control={"v": "a"}, slots={"v": ["a", "b"]})
    trials = Trials.counted(np.zeros(2, np.int64), every_cell(experiment), np.full(2, shown), np.array(won))
    for text in words(analyse(experiment, Catalog.of(experiment), trials)):
        assert "too little data to tell" in text and not re.search(r"to \+[\d,]{4}", text)


SHIP, WAITING = REPORTS["ship"], REPORTS["keep_going"]
SHIP_BEST = "mvt-stream ship checkout title=urgent image=product"
HUGE = Estimate(3.0, -0.999, 485_165_194.0)


@pytest.mark.parametrize(
    ("report", "said", "unsaid"),
    [
        (
            SHIP,
            [
                SHIP_BEST,
                "+28.4%",
                "+1,700 conversions",
                "Holds",
                "-17.0% to -7.0%",
                "7,550",
                "Nobody saw image = video",
            ],
            ["+5.0%", "another leader", "Until a verdict"],
        ),
        (
            REPORTS["ship_by_context"],
            ["ship checkout --by-context", "+41.0%", "device = mobile"],
            ["+28.4%", SHIP_BEST],
        ),
        (REPORTS["keep_control"], [SHIP_BEST, "Same page", "+3.1%"], ["+28.4%"]),
        (REPORTS["no_difference"], ["ship checkout title=plain image=none", "still possible +3.1%"], [SHIP_BEST]),
        (REPORTS["fix_data"], ["12% fewer impressions", "7,550", "2 of 3 checks"], ["mvt-stream", "+28.4%", ">99%"]),
        (WAITING, ["About 6 days", "120,000 more", "4 Jan 2027, 14:00", "favours title = urgent, image = people"], []),
        (replace(WAITING, wait=Wait(None, None)), ["Too far off"], ["mvt-stream ship"]),
        (replace(WAITING, serving=Serving(BEST, CONTROL)), ["is served title = plain", "--undo"], ["About 6 days"]),
        (replace(SHIP, serving=Serving(BEST, BEST)), ["That is what this report advises"], [SHIP_BEST]),
        (replace(SHIP, serving=Serving(BEST, CONTROL)), ["That is not what this report advises", SHIP_BEST], []),
        (replace(SHIP, control=None, holdout=None, arms=[]), ["No control", "No holdout", "share = 0.05"], []),
        (
            replace(SHIP, lift_over_control=HUGE, holdout=replace(SHIP.holdout, lift=HUGE, earned=HUGE)),
            ["too little data to tell"],
            ["485,", "48,516", "+300%"],
        ),
    ],
)
def test_the_terminal_and_the_page_say_the_same(words, report, said, unsaid):
    for text in words(report):
        assert [each for each in said if each not in text] == [each for each in unsaid if each in text] == []
