"""Trials whose conversions stopped or came late are unknown, and no others are."""

import msgspec
import numpy as np
import pytest

from stream.events.arrays import Conversions, Impressions
from stream.learn import outages
from stream.learn.delays import reported_until_ms
from stream.records.checkpoint import OutagesState
from stream.records.trials import Trials
from tests.support.events import T0, experiment
from tests.support.group import Group
from tests.support.shop import HOUR, Shop, nightly


def trials(time_ms, converted, visitor=None):
    ones = np.ones(len(time_ms), np.int64)
    return Trials(time_ms, ones, ones[:, None].astype(np.uint16), ones, converted * ones, visitor, ones * 0)


def test_trials_while_conversions_stop_are_unknown_and_the_rate_holds():
    shop = Shop().run(24).run(12, tracked=False)
    started, ended, unknown = shop.steps()
    assert started.startswith("probe started")
    assert ended.startswith("probe ended: no variant is broken")
    assert "unknown: conversions stopped" in unknown
    assert shop.rate("c") == pytest.approx(0.045, rel=0.15)
    counts = shop.run(3).learner.counts
    assert counts.unknown == pytest.approx(12_000, abs=150)
    assert (counts.converted + counts.open_converted, counts.duplicate) == (shop.ordered - len(shop.orders.key), 0)
    assert len(shop.learner.trials()) == counts.converted + counts.unconverted
    assert any(step.startswith("conversions are back") for step in shop.steps())


@pytest.mark.parametrize("visitors", [100, 1000])
def test_nightly_orders_under_a_short_grace_are_not_failures(visitors):
    shop = Shop(visitors=visitors).run(72, report=nightly)
    counts = shop.learner.counts
    assert counts.unknown > 0.85 * 72 * visitors
    assert counts.converted > 0.02 * counts.unconverted
    assert "raise `grace`" in shop.steps()[0]


def test_a_span_in_which_many_conversions_came_late_is_unknown_with_those_that_did_not():
    shop = Shop(visitors=5000).run(10)
    shop.run(6, report=lambda time_ms, now: (time_ms % 2 == 0) | (time_ms < now - HOUR)).run(6)
    kept = shop.learner.trials()
    assert shop.learner.counts.unknown == pytest.approx(3 * 5000, rel=0.12)  # each hour's second half was still open
    assert kept.conversions[kept.codes[:, 0] == 3].mean() == pytest.approx(0.045, rel=0.07)


def test_a_few_late_conversions_change_nothing():
    counts = Shop().run(48, report=lambda time_ms, now: (time_ms % 30 > 0) | (time_ms < now - HOUR)).learner.counts
    assert (counts.late_conversions > 30, counts.unknown) == (True, 0)


def test_resent_conversions_and_other_systems_late_ones_change_nothing():
    shop, sent = Shop(visitors=300), []
    add = shop.learner.add_decoded
    shop.learner.add_decoded = lambda shown, orders: (sent.append(orders), add(shown, orders))
    shop.run(48)
    before, rng = shop.learner.counts, np.random.default_rng(99)
    for orders in sent * 3:
        add(None, orders)
    add(
        None,
        Conversions(rng.integers(2**64, size=50_000, dtype=np.uint64), shop.now - rng.integers(40 * HOUR, size=50_000)),
    )
    after = shop.learner.counts
    assert after.late_conversions > 45_000
    assert (before.unknown, after.unknown, after.unconverted) == (0, 0, before.unconverted)


def test_a_day_whose_phone_orders_came_at_night_is_unknown():
    shop = Shop(visitors=2000).run(24)
    shop.run(24, report=lambda time_ms, now: (time_ms % 2 == 0) | nightly(time_ms, now))
    assert shop.learner.counts.unknown > 20 * 2000


@pytest.mark.parametrize("habit", ["prompt", "lagging", "resent each night"])
def test_a_brief_incident_makes_no_more_than_its_own_trials_unknown(habit):
    shop, sent = Shop(visitors=2000), []
    add = shop.learner.add_decoded
    shop.learner.add_decoded = lambda shown, orders: (sent.append(orders), add(shown, orders))
    lag_ms = 8 * 60_000 * (habit == "lagging")
    for hour in range(50):
        shop.run(1, report=lambda time_ms, now, held=hour == 30: time_ms < now - (HOUR if held else lag_ms))
        for orders in sent[-24:] if habit == "resent each night" and hour % 24 == 23 else ():
            add(None, orders)
    assert 500 < shop.learner.counts.unknown < 2500


def settled_in_one_go(time_ms, order_ms, window_ms):
    """NaN is no order."""
    converted = order_ms - time_ms <= window_ms
    given = msgspec.structs.replace(
        trials(time_ms, converted), delay_ms=np.where(converted, order_ms - time_ms, 0).astype(int)
    )
    found = outages.Outages(OutagesState())
    found.settled(given, window_ms, 60_000)
    return found.found


def slow_shop(mean_ms, quick_share):
    rng, time_ms = np.random.default_rng(0), T0 + np.arange(300_000) * 3_600
    delay_ms = rng.exponential(np.where(rng.random(len(time_ms)) < quick_share, 120_000, mean_ms))
    return time_ms, np.where(rng.random(len(time_ms)) < 0.03, time_ms + delay_ms, np.nan)


@pytest.mark.parametrize(("mean_hours", "quick_share"), [(12, 0.8), (30, 0.55), (2, 0)])
def test_a_stop_is_found_though_its_trials_convert_after_it(mean_hours, quick_share):
    time_ms, order_ms = slow_shop(mean_hours * HOUR, quick_share)
    assert settled_in_one_go(time_ms, order_ms, 168 * HOUR) == []
    order_ms[(order_ms > T0 + 100 * HOUR) & (order_ms < T0 + 112 * HOUR)] = np.nan
    ((start_ms, end_ms, _),) = settled_in_one_go(time_ms, order_ms, 168 * HOUR)
    assert [(start_ms - T0) / HOUR, (end_ms - T0) / HOUR] == pytest.approx([100, 111], abs=2)


@pytest.mark.parametrize("open_hours", [0, 14])
def test_orders_that_are_dated_when_the_shop_next_opens_are_no_outage(open_hours):
    time_ms, order_ms = slow_shop(0, 1)
    day_ms, in_day_ms = np.divmod(order_ms - T0, 24 * HOUR)
    order_ms = np.where(in_day_ms < open_hours * HOUR, order_ms, T0 + (day_ms + 1) * 24 * HOUR)
    assert settled_in_one_go(time_ms, order_ms, 48 * HOUR) == []


def test_a_loss_is_not_cut_short_by_the_stop_that_it_causes():
    found, time_ms = outages.Outages(OutagesState()), T0 + np.arange(30_000) * 3_600
    found.lost(T0 + 10 * HOUR, T0 + 25 * HOUR)
    for part in np.split(np.arange(30_000), 30):
        found.settled(trials(time_ms[part], (part % 20 == 0) & (part // 10_000 != 1)), HOUR, 60_000)
    assert [outage[1:] for outage in found.found] == [(T0 + 25 * HOUR, "lost")]


def test_a_person_can_say_that_an_outage_was_real():
    shop = Shop().run(12).run(4, tracked=False).run(2).run(4, tracked=False)
    assert shop.learner.counts.unknown > 7000
    shop.learner.relearn(trusting=(shop.now - 30 * HOUR, shop.now))
    assert shop.run(3, tracked=False).learner.counts.unknown == 0


@pytest.mark.parametrize("rate", [0.002, 0.03, 0.5])
def test_nights_sales_and_a_monitor_are_no_outage(rate):
    rng = np.random.default_rng(1)
    time_ms = np.arange(2_000_000) * 3_600
    hour = time_ms // HOUR
    chance = rate * (1 + 0.5 * np.sin(hour * np.pi / 12)) * np.where(hour // 24 % 7 == 0, 1.3, 0.8)
    monitor = hour % 24 < 6
    visitors = np.where(monitor, 77, rng.integers(1, 2**32, len(hour))).astype(np.uint32)
    given = trials(T0 + time_ms, ~monitor & (rng.random(len(hour)) < chance), visitors)
    assert outages.Outages(OutagesState()).settled(given, HOUR // 2, 60_000) == []


def test_batches_and_restarts_leave_no_trace_in_an_outage():
    rng, count, results = np.random.default_rng(2), 40_000, []
    keys, time_ms = rng.integers(2**64, size=count, dtype=np.uint64), T0 + np.arange(count) * 100
    buys = (rng.random(count) < 0.05) & (np.arange(count) // 5000 % 3 != 1)
    codes = rng.integers(1, 3, (count, 2)).astype(np.uint16)
    for parts in (1, 7, 150):
        group = Group(experiment())
        for number, part in enumerate(np.array_split(np.arange(count), parts)):
            group.join_impressions(Impressions(keys[part], time_ms[part], codes[part]))
            group.join_conversions(Conversions(keys[part][buys[part]], time_ms[part][buys[part]]))
            group.advance(int(time_ms[part[-1]]))
            if number % 5 == 3:
                group.restart()
        group.advance(T0 + 10**9)
        results.append((group.model(), group.counts("page"), group.snapshot().trials.outages))
    assert results[0] == results[1] == results[2]
    assert results[0][1].unknown == pytest.approx(15_000, abs=300)


def test_counters_for_metrics_never_fall():
    shop, seen = Shop(), []
    for tracked in [True] * 10 + [False] * 3 + [True] * 2:
        shop.run(1, tracked).learner.snapshot()
        seen.append(list(shop.learner._live.counters().values()))
    shop.learner.ignore(shop.now - 14 * HOUR, shop.now)
    shop.learner.snapshot()
    assert np.diff([*seen, list(shop.learner._live.counters().values())], axis=0).min() == 0


def test_a_leader_that_breaks_is_left_though_it_looks_like_an_outage():
    shop = Shop().run(120)
    shop.rates = np.array([0, 0.03, 0.033, 0])
    assert shop.run(20).shown[-1][2] < 100


def test_outages_beyond_the_limit_are_joined(monkeypatch):
    monkeypatch.setattr(outages, "MAX_OUTAGES", 2)
    found = outages.Outages(OutagesState())
    assert [found.lost(*span) for span in ((0, 10), (50, 60), (15, 20))] == [
        [(0, 10)],
        [(50, 60)],
        [(15, 20), (10, 15)],
    ]
    assert found.found == [(0, 20, "lost"), (50, 60, "lost")]


@pytest.mark.parametrize("prompt", [0, 0.1])
def test_nightly_orders_under_a_long_grace_favour_nothing_that_was_shown_earlier(prompt):
    """Two equal variants: one is shown more before the night's batch, and the other more after it."""
    rng, group = np.random.default_rng(0), Group(experiment(window="30m", grace="26h", slots={"v": ["a", "b"]}))
    keys, time_ms = rng.integers(2**64, size=400_000, dtype=np.uint64), T0 + np.arange(400_000) * 225
    after = time_ms > T0 + 13 * HOUR
    codes = (1 + (rng.random(len(keys)) < np.where(after, 0.99, 0.1))).astype(np.uint16)[:, None]
    sent = (rng.random(len(keys)) < 0.05) & (~after | (rng.random(len(keys)) < prompt))
    group.join_impressions(Impressions(keys, time_ms, codes))
    group.join_conversions(Conversions(keys[sent], time_ms[sent] + 1000))
    group.advance(int(time_ms[-1]))
    assert [group.snapshot().probability({"v": v}) for v in "ab"] == pytest.approx([0.05, 0.05], rel=0.06)


def test_prompt_orders_under_a_long_grace_are_used_at_once():
    rng, time_ms = np.random.default_rng(0), T0 + np.arange(100_000) * 500
    given = trials(time_ms, rng.random(len(time_ms)) < 0.03)
    assert reported_until_ms([given], int(time_ms[-1]), 24 * HOUR) == time_ms[-1]


def test_a_shop_with_nightly_orders_learns_the_right_layout():
    shop = Shop(grace="26h").run(96, report=nightly)
    assert (shop.learner.counts.unknown, shop.learner.counts.late_conversions) == (0, 0)
    assert np.sum(shop.shown[-24:], axis=0)[2] > 0.9 * 24_000
