"""Reports on a goal with a value."""

import json

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from stream.analysis.lift import holdout_lift, holdout_value_lift
from stream.experiment.arm import Arm
from stream.records.trials import Trials
from stream.report.page import render_page
from stream.report.terminal import print_report
from tests.support.orders import report_on, shop, visits
from tests.support.tables import DAY_MS, START_MS, every_cell

SHOP, PAIR = shop(), shop({"plan": ["a", "b"]})
CELLS, BOTH = every_cell(SHOP), every_cell(PAIR)
# 20% off doubles the rate, and earns less than today's page.
RATES = np.outer([0.03, 0.05, 0.066], [1, 1.25]).ravel()
MARGINS = np.repeat([30.0, 25.0, 10.0], 2)
BEST = {"discount": "10%", "title": "urgent"}


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture(scope="module")
def trials():
    return visits(np.random.default_rng(0), CELLS, 150_000, RATES, MARGINS)


def covers(estimate, truth):
    return estimate.low <= truth <= estimate.high


def test_the_discount_that_converts_best_and_earns_least_is_not_shipped(trials):
    by_rate, report, truth = report_on(shop(goal={}), trials), report_on(SHOP, trials), RATES * MARGINS
    assert (by_rate.decision, by_rate.best["discount"], by_rate.best_value) == ("ship", "20%", None)
    assert covers(by_rate.lift_over_control, RATES[5] / RATES[0] - 1)
    assert (report.decision, report.best) == ("ship", BEST) and "of value" in report.verdict
    assert covers(report.best_value, truth[3]) and covers(report.best_rate, RATES[3])
    assert covers(report.lift_over_control, truth[3] / truth[0] - 1)
    assert covers(report.gain_over_control, truth[3] - truth[0])
    assert covers(report.lift_over_median, truth[3] / np.median(truth) - 1)
    assert covers(report.variants[2].effect, truth[4:].mean() / truth.mean() - 1)
    assert (report.value.capped, report.value.total) == (0, pytest.approx(trials.value.sum()))


@pytest.mark.parametrize("scale", [1e-9, 1e12])
def test_the_scale_changes_nothing(trials, scale):
    usual, scaled = (report_on(SHOP, replace(trials, value=trials.value * each)) for each in (1, scale))
    assert scaled.best_value.low / scale == pytest.approx(usual.best_value.low, rel=1e-4)
    assert scaled.log10_bayes_factor == pytest.approx(usual.log10_bayes_factor, rel=1e-4)


@pytest.mark.parametrize("sums", [False, True])
@pytest.mark.parametrize("fault", ["million", "refund", "cents"])
def test_a_freak_order_or_a_day_in_cents_decides_nothing(trials, fault, sums, capsys):
    value = trials.value.copy()
    if fault == "cents":
        value[(trials.time_ms - START_MS) // DAY_MS == 4] *= 100
    else:
        discount, amount = (3, 1e6) if fault == "million" else (2, -1e6)
        value[np.flatnonzero((value > 0) & (trials.codes[:, 0] == discount))[0]] = amount
    faulty = replace(trials, value=value)
    report = report_on(SHOP, replace(faulty, time_ms=faulty.time_ms // DAY_MS * DAY_MS).summed() if sums else faulty)
    assert (report.decision, report.best) == ("ship", BEST) and covers(report.best_value, RATES[3] * MARGINS[3])
    print_report(report)
    assert ("another unit" if fault == "cents" else "1 order capped at") in capsys.readouterr().out


def test_rare_large_orders_can_win(rng):
    trials = visits(rng, BOTH, 200_000, 0.05, 20.0, sigma=0.5)
    large = (trials.codes[:, 0] == 2) & (rng.random(len(trials)) < 0.02)
    report = report_on(
        PAIR, replace(trials, value=trials.value * np.where(large, 60, np.where(trials.codes[:, 0] == 2, 0.8, 1)))
    )
    assert (report.decision, report.best) == ("ship", {"plan": "b"})
    assert covers(report.best_value, 0.02 * 60 + 0.98 * 0.8)


def test_refunds_count_against_their_layout(rng):
    trials = visits(rng, BOTH, 100_000, [0.05, 0.06])
    refunds = 50.0 * (trials.conversions == 0) * (trials.codes[:, 0] == 2) * (rng.random(len(trials)) < 0.03)
    report = report_on(PAIR, replace(trials, value=trials.value - refunds))
    assert (report.decision, report.best) == ("keep_control", {"plan": "a"}) and covers(report.best_value, 2.5)


@pytest.mark.parametrize("means", [[-30.0, -10.0], [-30.0, 10.0]])
def test_a_smaller_loss_is_a_gain(rng, means):
    report = report_on(PAIR, visits(rng, BOTH, 60_000, 0.05, means))
    assert (report.decision, report.best) == ("ship", {"plan": "b"}) and report.expected_loss >= 0
    assert covers(report.best_value, 0.05 * means[1]) and covers(report.lift_over_control, (means[1] + 30) / 30)


def test_each_context_gets_its_own_best_by_value(rng):
    experiment = shop(PAIR.slots, context={"device": ["phone", "desk"]})
    report = report_on(experiment, visits(rng, every_cell(experiment), 80_000, 0.05, [20, 60, 40, 30]))
    phone, desk = report.by_context
    assert (phone.best, desk.best) == ({"plan": "b"}, {"plan": "a"})
    assert covers(phone.best_value, 2) and covers(phone.rate, 0.05) and covers(phone.gain, 1)


@pytest.mark.parametrize("sums", [False, True])
def test_a_better_rate_that_smaller_orders_cancel_is_no_winner(sums):
    winners = 0
    for seed in range(40):
        trials = visits(np.random.default_rng(seed), BOTH, 20_000, [0.02, 0.1], [100, 20], sigma=1.3, days=1)
        trials = replace(trials, time_ms=0 * trials.time_ms)
        report = report_on(PAIR, trials.summed() if sums else trials)
        assert report.value.spread_assumed == sums
        winners += report.winner
    assert winners <= 2


def test_totals_alone_show_a_clear_difference_but_cannot_clear_a_suspect_sum():
    def totals(value):
        counts = Trials.counted(np.zeros(2, int), BOTH, np.array([100_000] * 2), np.array([5_000] * 2))
        return report_on(PAIR, replace(counts, value=np.array([250_000.0, value])))

    assert totals(350_000).decision == "ship"
    assert not totals(260_000).winner and not totals(250_000 + 2e6).winner


@pytest.mark.parametrize("sign", [1, -1])
def test_the_holdouts_interval_in_value_holds_at_every_look(rng, sign):
    missed = found_gain = 0
    for _ in range(40):
        trials = visits(rng, BOTH[[0] + [1] * 4], 20_000, 0.1, sign * np.array([10.0, 15, 15, 15, 15]), days=1)
        trials = replace(trials, arm=np.where(trials.codes[:, 0] == 1, Arm.HOLDOUT, Arm.BANDIT))
        seen = [trials[:count] for count in range(4_000, 20_001, 4_000)]
        looks = [holdout_value_lift(holdout_lift(part, 1.0), part, part.value**2, 1.0) for part in seen]
        missed += not all(covers(found, sign * 0.5) for look in looks for found in (look.lift, look.gain) if found)
        found_gain += not covers(looks[-1].lift, 0)
    assert missed <= 2 and found_gain >= 30


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("count", "rate", "mean", "sigma"),
    [(0, 0, 0, 0), (50, 0, 5, 1), (50, 1, 0, 1), (1, 1, 5, 1), (500, 1, 5, 0), (9, 0.5, -5, 1)],
)
def test_thin_or_flat_data_gives_no_winner(rng, count, rate, mean, sigma, capsys):
    experiment = shop(context={"device": ["phone"]}, guardrails={"error": {"at_most": "+0%"}})
    trials = visits(rng, every_cell(experiment), count, rate, mean, sigma=sigma, errors=0, days=1)
    report = report_on(experiment, replace(trials, arm=rng.integers(1, 3, count), time_ms=0 * trials.time_ms))
    print_report(report)
    json.dumps(msgspec.to_builtins(report), allow_nan=False)
    assert not report.winner and all(
        "No " in text and "nan" not in text for text in (capsys.readouterr().out, render_page(report))
    )
