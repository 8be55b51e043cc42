"""Ordinary situations in which "Ship it" would cost money, and what the report says instead."""

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from scipy.special import ndtri

from stream.analysis.analysis import analyse
from stream.analysis.tallies import Tallies
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment
from stream.records.snapshot import Summary
from stream.records.trials import PERIOD_MS, Trials
from stream.records.withdrawals import Withdrawal
from stream.simulate.worlds import page
from tests.support.tables import DAY_MS, START_MS, every_cell, tally

PAIR = page(2)
BOTH = every_cell(PAIR)
FIRST, SECOND = {"slot0": "v0"}, {"slot0": "v1"}


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def edited(experiment, **fields):
    return Experiment.from_dict(msgspec.to_builtins(experiment) | fields)


def report_on(experiment, *parts, live=False):
    return analyse(experiment, Catalog.of(experiment), Trials.concatenated(parts), Summary() if live else None)


def exactly(cells, impressions, rates, time_ms=0):
    """With no luck in it."""
    impressions = np.zeros(len(cells), np.int64) + impressions
    conversions = np.rint(impressions * np.array(rates)).astype(np.int64)
    return Trials.counted(np.zeros(len(cells), np.int64) + time_ms, cells, impressions, conversions)


def days(rng, rates, impressions=10_000, cells=BOTH):
    """A row of `rates` for each day."""
    return [
        tally(rng, cells, impressions, ndtri(own), base=0.5, period=START_MS + day * DAY_MS)
        for day, own in enumerate(rates)
    ]


def random_visitors(rng, experiment, count):
    sizes = [len(column.values) for column in Catalog.of(experiment).columns]
    return rng.integers(1, np.add(sizes, 1), (count, len(sizes)), np.uint16)


def covers(estimate, truth):
    return estimate.low <= truth <= estimate.high


def test_contexts_that_prefer_different_layouts_are_shipped_their_own():
    experiment = page(2, devices=2)
    report = report_on(experiment, exactly(every_cell(experiment), [35_000, 15_000] * 2, [0.06, 0.04, 0.04, 0.06]))
    assert (report.decision, report.best) == ("ship_by_context", FIRST)
    assert report.expected_loss == pytest.approx(0.06 / 0.054 - 1, abs=0.005)
    rules = [(rule.context, rule.layout, round(rule.share, 3)) for rule in report.context_plan.rules]
    assert rules == [({"device": "d1"}, SECOND, 0.3), ({}, FIRST, 0.7)]


def test_a_context_that_seems_to_matter_is_named_before_its_plan_is_proven():
    experiment = page(3, devices=2)
    report = report_on(experiment, exactly(every_cell(experiment), 3_000, [0.06, 0.04, 0.04, 0.055, 0.01, 0.01]))
    assert (report.decision, report.context_plan) == ("keep_going", None)
    assert "The best layout seems to depend on device" in report.verdict


def test_visitors_who_lack_the_key_get_their_own_best_too():
    experiment, cells = page(2, devices=1), np.array([[1, 1], [2, 1], [1, 0], [2, 0]], np.uint16)
    report = report_on(experiment, exactly(cells, [35_000, 35_000, 15_000, 15_000], [0.06, 0.04, 0.04, 0.06]))
    assert (report.decision, report.best) == ("ship_by_context", FIRST)
    assert [(rule.context, rule.layout) for rule in report.context_plan.rules] == [
        ({"device": "d0"}, FIRST),
        ({}, SECOND),
    ]


def test_a_plan_names_only_the_keys_that_matter(rng):
    experiment = edited(page(3), context={f"key{k}": ["a", "b", "c"] for k in range(10)})
    codes = random_visitors(rng, experiment, 60_000)
    liked = np.where(codes[:, 4] == 1, 3, np.where(codes[:, 8] == 2, 2, 1))
    score = 0.6 * (codes[:, 0] == 3) * (liked == 3) + 0.3 * (codes[:, 0] == 1) * (codes[:, 4] > 1)
    score = score + 0.6 * (codes[:, 0] == 2) * (codes[:, 8] == 2) - 0.4 * (codes[:, 0] == 2) * (codes[:, 4] == 1)
    report = report_on(experiment, tally(rng, codes, 1, score, base=0.1))
    assert report.decision == "ship_by_context"
    rules = report.context_plan.rules
    assert {key for rule in rules for key in rule.context} == {"key3", "key7"}
    for row, wanted in zip(codes[:200], liked, strict=False):
        context = {f"key{k}": "abc"[code - 1] for k, code in enumerate(row[1:])}
        served = next(rule.layout for rule in rules if rule.context.items() <= context.items())
        assert served == {"slot0": f"v{wanted - 1}"}


def test_keys_that_do_not_matter_neither_make_a_plan_nor_hold_up_the_verdict(rng):
    experiment = edited(PAIR, context={f"key{k}": ["a", "b", "c"] for k in range(10)})
    codes = random_visitors(rng, experiment, 40_000)
    report = report_on(experiment, tally(rng, codes, 1, 0.15 * (codes[:, 0] == 2) + 0.2 * (codes[:, 1:4] == 1).sum(1)))
    assert (report.decision, report.best, report.context_plan) == ("ship", SECOND, None)


def test_a_new_winner_is_judged_from_when_it_took_over(rng):
    rows = days(rng, [[0.05, 0.033]] * 24 + [[0.033, 0.05]] * 6)
    report = report_on(PAIR, *rows)
    assert (report.decision, report.best, report.change.best_before) == ("ship", SECOND, FIRST)
    assert report.change.since == "2027-01-25T00:00:00Z" and "since 25 Jan 2027, 00:00 UTC" in report.verdict
    assert covers(report.best_rate, 0.05)
    assert report.impressions == 600_000 == sum(variant.impressions for variant in report.variants)
    live = report_on(PAIR, *rows, live=True)
    assert (live.decision, live.best, live.wait.days) == ("keep_going", SECOND, 1)


def test_a_change_among_labelled_periods_is_found_only_if_their_order_is_known(rng):
    weeks = [
        replace(part, time_ms=np.full(2, -1 - k))
        for k, part in enumerate(days(rng, [[0.05, 0.03]] * 6 + [[0.03, 0.05]] * 3))
    ]
    tallies, labels = Tallies.of(weeks, 1), tuple(f"week {k}" for k in range(1, 10))
    ordered, unordered = (analyse(PAIR, Catalog.of(PAIR), tallies._replace(labels=each)) for each in (labels, ()))
    assert (ordered.decision, ordered.best, ordered.change.since) == ("ship", SECOND, "week 7")
    assert (unordered.decision, unordered.change) == ("keep_going", None)


def test_a_lead_that_grows_does_not_start_the_week_again(rng):
    report = report_on(PAIR, *days(rng, [[0.04, 0.05]] * 8 + [[0.02, 0.05]] * 3), live=True)
    assert (report.decision, report.best, report.change.best_before) == ("ship", SECOND, SECOND)


@pytest.mark.parametrize("weeks", [1, 2, 4, 8])
@pytest.mark.parametrize("weekend", [2, 3])
def test_the_weekends_favourite_is_not_shipped_on_monday(rng, weeks, weekend):
    report = report_on(PAIR, *days(rng, ([[0.065, 0.05]] * (7 - weekend) + [[0.04, 0.05]] * weekend) * weeks, 20_000))
    assert report.decision == "keep_going" or report.best == FIRST
    assert weeks == 1 or report.change is None


def test_contexts_that_swap_their_favourites_get_the_new_ones(rng):
    experiment = page(2, devices=2)
    rates = [[0.06, 0.04, 0.04, 0.06]] * 25 + [[0.04, 0.06, 0.06, 0.04]] * 5
    report = report_on(experiment, *days(rng, rates, cells=every_cell(experiment)))
    assert report.decision == "ship_by_context" and report.change.since == "2027-01-26T00:00:00Z"
    assert {entry.value: entry.best for entry in report.by_context} == {"d0": SECOND, "d1": FIRST}


def test_a_context_whose_own_rate_moves_is_no_change(rng):
    experiment = page(2, devices=2)
    rates = [[0.06, 0.04, 0.04, 0.06]] * 9 + [[0.034, 0.04, 0.0215, 0.06]] * 5
    shown = np.array([19_000, 1_000, 1_000, 19_000])
    report = report_on(experiment, *days(rng, rates, shown, every_cell(experiment)))
    assert report.change is None and [entry.best for entry in report.by_context] == [FIRST, SECOND]


@pytest.mark.parametrize("silent", [slice(11, 14), slice(5, 6), slice(0, 14)])
def test_conversions_lost_for_one_variant_are_no_new_winner(rng, silent):
    rows = days(rng, [[0.06, 0.05]] * 14)
    assert report_on(PAIR, *rows).decision == "ship"
    for day in rows[silent]:
        day.conversions[0] = 0
    report = report_on(PAIR, *rows)
    assert report.decision == "fix_data" and "slot0=v0 has no conversions from" in report.verdict


def test_a_taste_that_follows_the_hour_is_no_change(rng):
    hour = np.repeat(np.arange(24 * 8), 2)
    score = np.tile([0, 1], 24 * 8) * np.where(hour % 24 >= 18, -0.2, 0.2)
    report = report_on(PAIR, tally(rng, np.tile(BOTH, (24 * 8, 1)), 2_000, score, period=START_MS + hour * PERIOD_MS))
    assert (report.decision, report.best, report.change) == ("ship", SECOND, None)


@pytest.mark.parametrize("seed", range(3))
def test_one_variant_in_two_hundred_that_doubles_the_rate_is_found(seed):
    experiment = page(200)
    trials = tally(np.random.default_rng(seed), every_cell(experiment), 3_000, base=0.03)
    trials.conversions[117] = 180
    report = report_on(experiment, trials)
    assert (report.decision, report.best) == ("ship", {"slot0": "v117"}) and covers(report.best_rate, 0.06)


@pytest.mark.parametrize("seed", range(3))
def test_one_context_value_in_thirty_two_that_gains_is_found(seed):
    experiment, rng = edited(PAIR, context={f"key{k}": list("abcd") for k in range(8)}), np.random.default_rng(seed)
    codes = random_visitors(rng, experiment, 60_000)
    rates = np.where(codes[:, 0] == 2, np.where(codes[:, 3] == 2, 0.08, 0.035), 0.05)
    report = report_on(experiment, tally(rng, codes, 1, ndtri(rates), base=0.5))
    (entry,) = (entry for entry in report.by_context if (entry.key, entry.value) == ("key2", "b"))
    assert entry.best == SECOND and covers(entry.gain, 0.6) and entry.gain.low > 0.25


def test_a_large_lead_on_little_data_is_called_large_and_unproven():
    report = report_on(PAIR, exactly(BOTH, 2_000, [0.03, 0.046]))
    assert (report.decision, report.best) == ("keep_going", SECOND) and report.chance_best > 0.97
    assert (
        0.35 < report.lift_over_runner_up.value < 0.55 and f"{report.lift_over_runner_up.value:+.0%}" in report.verdict
    )
    assert report_on(PAIR, exactly(BOTH, 2_000 + report.wait.impressions // 2, [0.03, 0.046])).decision == "ship"


@pytest.mark.parametrize(("rates", "each"), [([0.05, 0.03, 0.02, 0.05], 1_000), ([0.03, 0.03, 0.07, 0.02], 2_500)])
def test_the_wait_is_for_a_plan_that_is_not_yet_proven(rates, each):
    experiment = page(2, devices=2)
    early = report_on(experiment, exactly(every_cell(experiment), each, rates))
    assert (early.decision, early.context_plan) == ("keep_going", None)
    sooner, later = (each + round(share * early.wait.impressions / 4) for share in (0.4, 1.5))
    assert report_on(experiment, exactly(every_cell(experiment), sooner, rates)).decision == "keep_going"
    assert report_on(experiment, exactly(every_cell(experiment), later, rates)).decision == "ship_by_context"


def by_hand(*choices):
    return [Withdrawal(slot, variant, "", "", 1.0, 0) for slot, variant in choices]


def test_with_no_control_and_every_seen_variant_withdrawn_the_best_guess_is_a_new_one():
    experiment, trials = page(4), exactly(BOTH, 20_000, [0.03, 0.05])
    report = analyse(experiment, Catalog.of(experiment), trials, None, by_hand(("slot0", "v0"), ("slot0", "v1")))
    assert report.decision == "keep_going" and report.best["slot0"] in ("v2", "v3") and len(report.unseen) == 2


def test_a_large_page_with_no_control_is_judged_among_the_few_layouts_that_are_not_withdrawn(rng):
    experiment = page(*[6] * 6)
    codes = random_visitors(rng, experiment, 500)
    trials = tally(rng, codes, 1_000, 0.2 * (codes == 6).sum(axis=1))
    gone = by_hand(*((slot, f"v{k}") for slot in experiment.slots for k in (0, 1, 2, 3, 5)[: 4 + (slot > "slot1")]))
    report = analyse(experiment, Catalog.of(experiment), trials, None, gone)
    assert list(report.best.values()) == ["v5", "v5", "v4", "v4", "v4", "v4"]


def test_todays_page_is_kept_if_it_is_the_best(rng):
    experiment = edited(page(2, 2), control={"slot0": "v0", "slot1": "v0"})
    cells = every_cell(experiment)
    report = report_on(experiment, tally(rng, cells, 10_000, -0.15 * (cells == 2).sum(axis=1)))
    assert (report.decision, report.best) == ("keep_control", experiment.control)
    assert all(variant.in_best or variant.swap.high < 0 for variant in report.variants)


def test_a_winner_must_be_shown_to_beat_todays_page():
    experiment = edited(page(3), control=FIRST)
    report = report_on(experiment, exactly(every_cell(experiment), 100_000, [0.05, 0.051, 0.03]))
    assert report.winner and report.expected_loss < 0.01 and report.decision == "keep_going"


@pytest.mark.parametrize("sizes", [(2,), (3, 3), (2, 3, 2, 2, 2)])
def test_equal_layouts_end_in_no_difference(rng, sizes):
    experiment = page(*sizes)
    cells = every_cell(experiment)
    early, late = (report_on(experiment, tally(rng, cells, n // len(cells), base=0.03)) for n in (10_000, 270_000))
    assert (early.decision, late.decision) == ("keep_going", "no_difference")
    assert late.largest_lift < early.largest_lift / 2 and f"{late.largest_lift:.1%}" in late.verdict


@pytest.mark.parametrize("test_event", [False, True])
def test_live_data_covers_a_week_first(test_event):
    launch = START_MS + 9 * DAY_MS + 1
    rows = [exactly(BOTH, 5_000, [0.03, 0.06], launch + offset) for offset in (0, 30_000)]
    rows += [exactly(BOTH[:1], 1, [0], START_MS + 1)] * test_event
    report = report_on(PAIR, *rows, live=True)
    assert report.decision == "keep_going" and 6 <= report.wait.days <= 7 and "needs 7d" in report.verdict
    assert report_on(edited(PAIR, min_duration="20s"), *rows, live=True).decision == "ship"
    assert report_on(PAIR, *rows).decision == "ship"
    assert report_on(edited(PAIR, min_duration="2d"), *rows).decision == "keep_going"


def test_seven_days_are_a_week(rng):
    rows = days(rng, [[0.03, 0.06]] * 7)
    assert [report_on(PAIR, *rows[:count], live=True).decision for count in (6, 7)] == ["keep_going", "ship"]


def test_weekly_rows_and_a_launch_day_cover_the_time_that_they_do(rng):
    weekly = [exactly(BOTH, 20_000, [0.05, 0.06], START_MS + week * 7 * DAY_MS) for week in range(3)]
    assert [report_on(edited(PAIR, min_duration=each), *weekly).decision for each in ("21d", "22d")] == [
        "ship",
        "keep_going",
    ]
    launch = [exactly(BOTH, 500_000 if day == 0 else 1_000, [0.05, 0.06], START_MS + day * DAY_MS) for day in range(7)]
    assert report_on(PAIR, *launch, live=True).decision == "ship"


@pytest.mark.parametrize("sizes", [(3,), (3,) * 7], ids=["listed", "climbed"])
def test_a_variant_that_nobody_saw_is_never_the_best(sizes):
    experiment = page(*sizes)
    for seed in range(4):
        rng = np.random.default_rng(seed)
        cells = every_cell(experiment)
        cells = cells[cells[:, 0] != 1 + seed % 3]
        report = report_on(experiment, tally(rng, cells, 3_000 // len(cells), base=0.1))
        assert report.unseen == [("slot0", f"v{seed % 3}")] and report.best["slot0"] != f"v{seed % 3}"
        assert f"Nobody has seen slot0=v{seed % 3}" in report.verdict


def test_a_variant_that_nobody_saw_holds_up_no_verdict():
    assert report_on(page(3), exactly(BOTH, 50_000, [0.05, 0.075])).decision == "ship"


def test_a_variant_that_was_seen_only_before_a_change_may_be_the_new_best(rng):
    experiment = page(3)
    before = days(rng, [[0.05, 0.04, 0.03]] * 9, cells=every_cell(experiment))
    after = days(rng, [[0.04, 0.05]] * 14)[9:]
    report = report_on(experiment, *before, *after)
    assert (report.decision, report.best) == ("keep_going", SECOND) and "slot0=v2 since then" in report.verdict


def test_a_plan_that_breaks_a_guardrail_is_not_offered():
    experiment = edited(page(2, devices=2), control=FIRST, guardrails={"error": {"at_most": "+20%"}})
    cells, shown = every_cell(experiment), np.full(4, 150_000)
    errors = np.rint(shown * np.array([0.01, 0.01, 0.02, 0.002])).astype(np.int64)
    rates = [0.05, 0.05, 0.06, 0.035]
    rows = [
        replace(exactly(cells, count, rates), metrics=np.full(4, bit, np.uint32), observed=np.ones(4, np.uint32))
        for bit, count in ((1, errors), (0, shown - errors))
    ]
    report = report_on(experiment, *rows)
    assert (report.decision, report.context_plan) == ("keep_control", None)
    assert any("break the guardrail on error" in note for note in report.notes)


def test_slots_that_do_not_matter_hold_up_no_verdict(rng):
    experiment = page(5, 5, 5, 5)
    cells = every_cell(experiment)
    report = report_on(experiment, tally(rng, cells, 3_000, 0.15 * (cells[:, 0] == 2)))
    assert (report.decision, report.best["slot0"]) == ("ship", "v1")


def test_an_unlucky_start_is_not_called_no_difference():
    report = report_on(edited(PAIR, control=FIRST), exactly(BOTH, 10_000, [0.05, 0.0475]))
    assert report.largest_lift < 0.1 and report.decision == "keep_going"


def test_visitors_who_return_count_once_for_what_they_repeat(rng):
    once = tally(rng, BOTH[rng.integers(2, size=8_000)], 1, base=0.1)
    once = replace(once, visitor=np.arange(1, 8_001, dtype=np.uint32))
    plain, repeated = report_on(PAIR, once), report_on(PAIR, *[once] * 4)
    assert (plain.dispersion, repeated.dispersion) == (1, pytest.approx(4, rel=0.06))
    widths = [report.best_rate.high - report.best_rate.low for report in (plain, repeated)]
    assert widths[1] == pytest.approx(widths[0], rel=0.15)


def test_raw_counts_and_what_the_bandit_earned():
    trials = replace(exactly(BOTH, [10_000, 90_000], [0.04, 0.05]), arm=np.array([Arm.HOLDOUT, Arm.BANDIT]))
    report = report_on(PAIR, trials)
    assert [msgspec.structs.astuple(arm) for arm in report.arms] == [
        ("bandit", 90_000, 4_500, None),
        ("holdout", 10_000, 400, None),
    ]
    assert [(each.impressions, each.conversions) for each in report.variants] == [(10_000, 400), (90_000, 4_500)]
    assert report.holdout.earned.value == pytest.approx(900) and report.holdout.earned.low > 0
