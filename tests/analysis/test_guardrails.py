"""What a report advises when there are guardrails."""

import numpy as np
import pytest

from stream.analysis.result import RuledOut
from stream.records.withdrawals import Withdrawal
from stream.report.page import render_page
from stream.report.terminal import print_report
from tests.support.orders import report_on, shop, visits
from tests.support.tables import every_cell

SLOTS = {"form": ["old", "new", "slick"], "title": ["plain", "urgent"]}
AT_MOST = {"error": {"at_most": "+20%"}}
PAGE = shop(SLOTS, goal={}, guardrails=AT_MOST)
CELLS = every_cell(PAGE)
RATES = np.outer([0.03, 0.045, 0.06], [1, 1.3]).ravel()
SLICK, SECOND = CELLS[:, 0] == 3, {"form": "new", "title": "urgent"}


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.mark.parametrize("goal", [{}, {"value": True}])
@pytest.mark.parametrize(("bound", "factor"), [({"at_most": "+20%"}, 3), ({"at_least": "-20%"}, 0.5)])
def test_the_best_of_the_others_is_shipped(rng, goal, bound, factor):
    trials = visits(rng, CELLS, 120_000, RATES, errors=0.05 * np.where(SLICK, factor, 1))
    report = report_on(shop(SLOTS, goal=goal, guardrails={"error": bound}), trials)
    assert (report.decision, report.best) == ("ship", SECOND) and "breaks the guardrail on error" in report.verdict
    assert report.ruled_out == [RuledOut("form", "slick", False, ["error"])]
    (kept,), (broken,) = report.guardrails, report.passed_over.guardrails
    assert kept.status == "holds" and kept.change.low < 0 < kept.change.high
    assert broken.status == "breaks" and broken.change.value == pytest.approx(factor - 1, rel=0.15)


def test_two_variants_that_break_it_only_together_are_passed_over(rng):
    report = report_on(PAGE, visits(rng, CELLS, 120_000, RATES * (1 + 0.3 * SLICK), errors=[0.05] * 5 + [0.12]))
    assert (report.decision, report.best) == ("ship", {"form": "slick", "title": "plain"}) and not report.ruled_out


def test_a_withdrawn_variant_is_never_advised(rng, capsys):
    withdrawn = [Withdrawal("form", "slick", "error", "at most +20%", 2.0, 0)]
    report = report_on(PAGE, visits(rng, CELLS, 120_000, RATES, errors=0.05), withdrawn=withdrawn)
    assert (report.decision, report.best) == ("ship", SECOND)
    print_report(report)
    assert all("form = slick, since it was withdrawn" in t for t in (capsys.readouterr().out, render_page(report)))


@pytest.mark.parametrize("errors", [0.0005, 0, None])
def test_it_does_not_say_ship_while_it_cannot_tell(rng, errors):
    report = report_on(PAGE, visits(rng, CELLS, 60_000, RATES, errors=errors))
    assert report.winner and (report.decision, report.guardrails[0].status) == ("keep_going", "unknown")
    assert report.verdict.startswith("Keep going") and "cannot tell yet" in report.verdict


def test_a_guardrails_rates_count_the_days_without_events(rng):
    trials = visits(rng, CELLS, 60_000, RATES, errors=0.1)
    trials.metrics[trials.time_ms > np.median(trials.time_ms)] = 0
    assert report_on(PAGE, trials).guardrails[0].rate.value == pytest.approx(0.05, rel=0.15)


def test_a_harmful_variant_does_not_make_equal_ones_differ(rng):
    report = report_on(PAGE, visits(rng, CELLS, 60_000, 0.03 * (1 + SLICK), errors=0.02 * (1 + 2 * SLICK)))
    assert not report.layouts_differ and report.best["form"] != "slick"


def test_the_control_remains_when_all_else_breaks(rng):
    page = shop({"form": ["old", "new"]}, goal={}, guardrails=AT_MOST)
    report = report_on(page, visits(rng, every_cell(page), 20_000, [0.03, 0.06], errors=[0.01, 0.04]))
    assert (report.decision, report.best) == (
        "keep_control",
        {"form": "old"},
    ) and "breaks the guardrail" in report.verdict


def test_one_harmful_variant_among_many_is_not_averaged_away(rng):
    page = shop({"form": [f"v{n}" for n in range(60)]}, goal={}, guardrails=AT_MOST)
    last = np.arange(60) == 59
    report = report_on(page, visits(rng, every_cell(page), 120_000, 0.03 + 0.07 * last, errors=0.02 + 0.012 * last))
    assert report.decision == "keep_going"


@pytest.mark.parametrize("together", [False, True])
def test_a_page_too_large_to_list_is_searched_around_what_breaks(rng, together):
    page = shop({f"s{n}": ["a", "b", "c", "d"] for n in range(6)}, goal={}, guardrails=AT_MOST)
    cells = every_cell(page)
    first, second = (cells[:, :2] == 2).T
    errors = 0.1 + 0.3 * (first & second if together else first)
    report = report_on(page, visits(rng, cells, 30_000, 0.1 + 0.15 * first + 0.08 * second, errors=errors, days=1))
    assert (report.best["s0"] == "b", report.best["s1"] == "b") == (together, not together)
    assert report.passed_over.layout["s0"] == report.passed_over.layout["s1"] == "b"
