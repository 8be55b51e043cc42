import json

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtr, ndtri

from stream.analysis.analysis import analyse
from stream.analysis.timeline import delay_curve
from stream.errors import InputError
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment
from stream.records.trials import PERIOD_MS, Trials
from stream.simulate.worlds import Effects, World, page
from tests.support.tables import DAY_MS, START_MS, every_cell, tally

SQUARE = page(2, 2)
CELLS = every_cell(SQUARE)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def report_on(experiment, *parts, catalog=None):
    return analyse(experiment, catalog or Catalog.of(experiment), Trials.merged(parts))


def edited(experiment, **fields):
    return Experiment.from_dict(msgspec.to_builtins(experiment) | fields)


def covers(estimate, truth):
    return estimate.low <= truth <= estimate.high


def test_a_clear_difference_is_found_and_measured(rng):
    score = 0.15 * (CELLS[:, 0] == 2) + 0.1 * (CELLS[:, 1] == 1)
    report = report_on(SQUARE, tally(rng, CELLS, 10_000, score))
    rates = ndtr(ndtri(0.05) + score)
    assert (report.decision, report.best) == ("ship", {"slot0": "v1", "slot1": "v0"})
    assert report.layouts_differ and report.chance_best > 0.99
    assert covers(report.best_rate, rates.max())
    assert report.best_rate.high - report.best_rate.low < 4.2 * np.sqrt(rates.max() / 10_000)
    assert covers(report.lift_over_median, rates.max() / np.median(rates) - 1)
    assert covers(report.variants[1].effect, rates[2:].mean() / rates.mean() - 1)
    assert [variant.impressions for variant in report.variants] == [20_000] * 4


def test_equal_layouts_give_no_winner_and_no_flattering_rate(rng):
    experiment = page(8, 8, 8)
    tallies = tally(rng, every_cell(experiment), 400)
    report = report_on(experiment, tallies)
    assert (tallies.conversions / 400).max() > 0.08
    assert not report.layouts_differ and not report.winner and report.verdict.startswith("No winner")
    assert covers(report.best_rate, 0.05) and not report.pairs


def test_a_close_race_keeps_going(rng):
    report = report_on(SQUARE, tally(rng, CELLS, 1_000, 0.4 * (CELLS[:, 0] == 2)))
    assert report.winner and report.expected_loss > 0.01 and report.decision == "keep_going"


def test_a_layout_takes_no_credit_for_a_sale(rng):
    favoured = CELLS[:, 0] == 2
    usual = tally(rng, CELLS, np.where(favoured, 2_000, 40_000), -0.1 * favoured, base=0.03, period=-1)
    sale = tally(rng, CELLS, np.where(favoured, 40_000, 2_000), -0.1 * favoured, base=0.12, period=-2)
    pooled = report_on(SQUARE, *(msgspec.structs.replace(part, time_ms=part.period * 0) for part in (usual, sale)))
    report = report_on(SQUARE, usual, sale)
    assert pooled.best["slot0"] == "v1"
    assert report.winner and report.best["slot0"] == "v0"


def test_one_layout_can_win_though_its_pairs_do_not_explain_it(rng):
    experiment = page(2, 2, 2)
    cells = every_cell(experiment)
    score = np.array([0, 0.25, 0.25, 0, 0.32, 0, 0, 0.25])
    report = report_on(experiment, tally(rng, cells, 50_000, score))
    assert list(report.best.values()) == ["v1", "v0", "v0"]
    assert covers(report.best_rate, ndtr(ndtri(0.05) + 0.32))
    assert report.tests["triples"].p_value < 1e-9


def test_a_pair_that_matters_gets_a_heat_map(rng):
    experiment = page(2, 3, 2)
    cells = every_cell(experiment)
    report = report_on(experiment, tally(rng, cells, 20_000, 0.25 * ((cells[:, 0] == 1) & (cells[:, 1] == 3))))
    (pair,) = report.pairs
    assert pair.slots == ("slot0", "slot1")
    assert np.sign(pair.effects).tolist() == [[-1, -1, 1], [1, 1, -1]]


def test_opposite_tastes_by_context_make_no_overall_winner(rng):
    experiment = page(2, devices=2)
    cells = every_cell(experiment)
    report = report_on(experiment, tally(rng, cells, 20_000, 0.2 * (cells[:, 0] == cells[:, 1])))
    assert report.layouts_differ and not report.winner
    assert [(entry.value, entry.best["slot0"]) for entry in report.by_context] == [("d0", "v0"), ("d1", "v1")]
    assert max(entry.gain.low for entry in report.by_context) > 0.2


def test_a_context_that_converts_well_flatters_no_layout(rng):
    experiment = page(2, devices=2)
    cells = every_cell(experiment)
    shown = np.where(cells[:, 0] == cells[:, 1], 50_000, 2_000)
    report = report_on(experiment, tally(rng, cells, shown, 0.5 * (cells[:, 1] == 2)))
    assert not report.layouts_differ
    assert covers(report.best_rate, (0.05 + ndtr(ndtri(0.05) + 0.5)) / 2)


@pytest.mark.parametrize("sizes", [(3, 3), (4,) * 6], ids=["listed", "climbed"])
def test_the_best_layout_may_be_served_today(rng, sizes):
    before = page(*sizes)
    slots = before.slots | {"slot0": before.slots["slot0"][1:]}
    today = edited(before, slots=slots, forbid=[{"slot0": "v1", "slot1": "v0"}])
    cells = every_cell(before)
    score = np.array([0, 0.6, 0.4, 0, 0])[cells[:, 0]] + np.array([0, 0.3, 0.2, 0, 0])[cells[:, 1]]
    tallies = tally(rng, cells, 200_000 // len(cells), score)
    report = report_on(today, tallies, catalog=Catalog.of(before).extended(today))
    assert (report.best["slot0"], report.best["slot1"]) == ("v1", "v1")


def test_a_retired_loser_does_not_make_todays_layouts_differ(rng):
    before = page(3)
    today = edited(before, slots={"slot0": ["v1", "v2"]})
    tallies = tally(rng, every_cell(before), 20_000, np.array([-0.4, 0, 0]))
    assert report_on(before, tallies).layouts_differ
    assert not report_on(today, tallies, catalog=Catalog.of(before).extended(today)).layouts_differ


def test_a_slot_added_later_is_judged_on_its_own_traffic(rng):
    before = page(2)
    early = tally(rng, every_cell(before), 30_000, np.array([0, 0.1]), base=0.1, period=START_MS)
    late = tally(rng, CELLS, 15_000, 0.1 * (CELLS == 2).sum(axis=1), period=START_MS + DAY_MS)
    report = report_on(SQUARE, early, late, catalog=Catalog.of(before).extended(SQUARE))
    assert (report.decision, report.best) == ("ship", {"slot0": "v1", "slot1": "v1"})


def test_a_page_too_large_to_list_is_climbed_in_the_average_context(rng):
    experiment = page(*[3] * 7, devices=2)
    world = World.drawn(experiment, Effects(0.2, variant=0.1, pair=0.05, variant_context=0.1), 3)
    cells = every_cell(experiment)
    report = report_on(experiment, tally(rng, cells, 2_000, ndtri(world.rates(cells)), base=0.5))
    assert report.best == world.best


def test_copied_outcomes_widen_the_intervals(rng):
    hours = START_MS + PERIOD_MS * np.repeat(np.arange(100), 4)
    once = tally(rng, np.tile(CELLS, (100, 1)), 200, period=hours)
    plain, copied = report_on(SQUARE, once), report_on(SQUARE, *[once] * 5)
    assert plain.dispersion < 1.3 and 4 < copied.dispersion < 6.5
    widths = [report.best_rate.high - report.best_rate.low for report in (plain, copied)]
    assert widths[1] == pytest.approx(widths[0], rel=0.2)
    assert "when visitors return" in copied.notes[0]


def test_lift_is_taken_within_periods_and_leaves_out_imports(rng):
    def day(number, base, held):
        arms, rates = np.array([Arm.BANDIT, Arm.HOLDOUT]), np.array([1.2 * base, base])
        return tally(rng, CELLS[:2], np.array([200_000 - held, held]), ndtri(rates), base=0.5, period=number, arm=arms)

    days = day(-1, 0.02, 10_000), day(-2, 0.1, 100_000)
    holdout = report_on(SQUARE, *days).holdout
    assert covers(holdout.lift, 0.2) and holdout.lift.low > 0.1
    with_import = report_on(SQUARE, *days, tally(rng, CELLS, 90_000, base=0.3, period=-3)).holdout
    assert (with_import.lift.value, with_import.bandit_impressions) == (holdout.lift.value, 290_000)


def test_the_timeline_has_shares_and_rates_by_day():
    period = START_MS + PERIOD_MS * np.arange(24 * 20)
    codes = np.where(np.arange(480)[:, None] < 240, CELLS[0], CELLS[3])
    timeline = report_on(SQUARE, Trials(period, period * 0, codes, np.full(480, 50), np.full(480, 5))).timeline
    assert timeline.periods[:2] == ["2027-01-01T00:00:00Z", "2027-01-02T00:00:00Z"]
    assert timeline.rates == {"all": [0.1] * 20}
    assert timeline.shares["slot0"]["v1"] == [0] * 10 + [1] * 10


@pytest.mark.parametrize("mean_ms", [100, 400, 1_000])
def test_the_cut_off_is_right_for_exponential_delays(mean_ms):
    ends = np.ceil(1_000 * 2 ** (np.arange(-24, 1) / 4)).astype(int)
    counts = np.diff(-1e6 * np.exp(-np.append(0, ends) / mean_ms)).astype(int)
    delays = delay_curve(list(zip(ends.tolist(), counts.tolist(), strict=True)), 1_000)
    assert delays.cut_off == pytest.approx(np.exp(-1_000 / mean_ms), abs=0.01)


def test_delays_that_do_not_tail_off_give_no_estimate():
    assert delay_curve([(500, 100), (1_000, 100)], 1_000).cut_off is None


def test_pairs_are_left_out_of_a_fit_that_they_would_make_too_large(rng):
    experiment = page(80, 80)
    cells = every_cell(experiment)
    report = report_on(experiment, tally(rng, cells, 100, 0.4 * (cells == 7).sum(axis=1)))
    assert report.best == {"slot0": "v6", "slot1": "v6"} and "leaves out pairs" in report.notes[0]
    huge = Experiment(name="t", window="1s", slots=page(1_000).slots, context={"k": ["a"]})
    huge = edited(huge, slots=dict.fromkeys("abcde", huge.slots["slot0"]), model={"interactions": False})
    with pytest.raises(InputError, match="up to 4,500 variants"):
        report_on(huge, Trials.empty(6))


@settings(max_examples=60)
@given(
    sizes=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    devices=st.integers(0, 2),
    rows=st.integers(0, 12),
    most=st.sampled_from([1, 30, 10**9]),
    spread=st.sampled_from([0, 1, 8]),
    seed=st.integers(0, 999),
)
def test_any_tallies_give_a_whole_report(sizes, devices, rows, most, spread, seed):
    experiment, rng = page(*sizes, devices=devices), np.random.default_rng(seed)
    periods = rng.choice([0, -1, START_MS, START_MS + DAY_MS], rows)
    codes, shown = rng.choice(every_cell(experiment), rows), rng.integers(1, most + 1, rows)
    tallies = tally(rng, codes, shown, rng.normal(0, spread, rows), period=periods, arm=rng.integers(3, size=rows))
    report = report_on(experiment, tallies)
    json.dumps(msgspec.to_builtins(report), allow_nan=False)
    experiment.check_layout(report.best, "best")
    assert (report.impressions, report.conversions) == (shown.sum(), tallies.conversions.sum())
    assert report.winner or report.decision != "ship"
    assert (report.wait is not None) == (report.decision == "keep_going")
    assert report.best_rate is None or 0 <= report.best_rate.low <= report.best_rate.high <= 1 + 1e-6
