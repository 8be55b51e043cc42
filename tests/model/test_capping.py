"""What the rule for amounts changes, and what it must leave alone."""

import numpy as np
import pytest
from msgspec.structs import replace

from stream.model.capping import capped
from stream.records.trials import PERIOD_MS, Trials


def orders(values, variant=None):
    """One a minute, at random in two variants unless these are given."""
    count = len(values)
    variant = np.random.default_rng(9).integers(1, 3, count) if variant is None else variant
    rows = Trials.counted(60_000 * np.arange(count), np.uint16(variant)[:, None], np.ones(count, int), values > 0)
    return replace(rows, value=np.asarray(values, float))


def amounts(count, seed=0, sigma=1.0):
    return 40 * np.random.default_rng(seed).lognormal(0, sigma, count)


@pytest.mark.parametrize("sigma", [0, 1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_ordinary_amounts_keep_their_mean(sigma, seed):
    values = amounts(5_000, seed, sigma)
    trials, changed = capped(orders(values))
    assert changed.rescaled == 0
    assert changed.orders <= 5 * (sigma > 1)
    assert trials.value.mean() == pytest.approx(values.mean(), rel=0.1 * (sigma > 1))


@pytest.mark.parametrize("count", [2, 5, 300, 20_000])
@pytest.mark.parametrize("freak", [1e6, -1e6, 1e300])
def test_a_freak_order_is_capped_even_as_the_first(count, freak):
    values = np.r_[freak, amounts(count - 1)]
    trials, changed = capped(orders(values))
    assert (changed.orders, changed.rescaled) == (1, 0)
    assert trials.value.tolist() == [np.sign(freak) * changed.cap, *values[1:]]
    assert changed.cap < 10_000


def test_large_orders_that_keep_coming_count_in_full():
    values = amounts(3_000, sigma=0.3)
    values[::300] *= 200
    assert capped(orders(values))[0].value.tolist() == values.tolist()


@pytest.mark.parametrize("factor", [100, 0.01, 1000])
@pytest.mark.parametrize(
    "day", [slice(0, 700), slice(0, 30), slice(1_022, 1_030), slice(900, 1_700), slice(2_500, None)]
)
def test_a_stretch_in_another_unit_is_converted(factor, day):
    true = amounts(3_000, sigma=0.7)
    values = true.copy()
    values[day] *= factor
    trials, changed = capped(orders(values))
    assert trials.value == pytest.approx(true)
    assert changed.rescaled == len(values[day])


def test_a_dear_variant_that_wins_the_traffic_is_no_other_unit():
    variant = np.r_[np.resize([1] * 19 + [2], 600), [2] * 600]
    values = np.where(variant == 2, 900.0, 9.0)
    assert capped(orders(values, variant))[0].value.tolist() == values.tolist()


def test_rows_with_counts_lose_a_freak_order_and_a_day_in_cents():
    true = 100 * np.random.default_rng(0).normal(50, 6, 28)
    values = true.copy()
    values[3] += 1e6
    values[10:12] *= 100
    time_ms, codes = 24 * PERIOD_MS * (1 + np.arange(28) // 2), np.resize(np.uint16([1, 2]), (28, 1))
    table = replace(Trials.counted(time_ms, codes, np.full(28, 3_000), np.full(28, 100)), value=values)
    trials, changed = capped(table)
    assert (changed.orders, changed.rescaled) == (1, 200)
    assert np.delete(trials.value, 3) == pytest.approx(np.delete(true, 3))
    assert trials.value[3] < 2 * true[3]


def test_no_orders_give_no_cap():
    trials, changed = capped(orders(np.zeros(5)))
    assert (trials.value.tolist(), changed.cap) == ([0] * 5, None)
