"""Readings, and the bins that are fitted to them."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream import Experiment, InputError
from stream.experiment.bins import LEAST_VISITORS, ReadingsSample, fitted
from stream.experiment.catalog import Catalog
from stream.experiment.columns import MISSING, OTHER, Column
from stream.experiment.readings import hash_text, number_readings, number_text, numbers_of, text_reading
from stream.learn.binning import Reservoir
from stream.records.trials import Trials

NUMBERS = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(2**40), 2**40)
QUICK = settings(max_examples=150, derandomize=True, deadline=None)


def page(**context):
    return Experiment.from_dict({"name": "page", "window": "1m", "slots": {"s": ["a", "b"]}, "context": context})


def fit(kind, values, visitors=None, old=None, room=1000):
    catalog = old or Catalog.of(page(key=kind))
    readings = catalog.bins[0].readings_of(list(values))[:, None]
    visitors = np.zeros(len(readings), np.uint32) if visitors is None else np.array(visitors, np.uint32)
    return fitted(catalog, ReadingsSample(readings, visitors, len(readings)), room)


@QUICK
@given(st.lists(NUMBERS, min_size=2, max_size=20))
def test_readings_sort_as_their_numbers_do_and_can_be_spelled(numbers):
    readings = number_readings(sorted(numbers)).tolist()
    assert readings == sorted(readings) and all(readings)
    assert number_readings([number_text(each) for each in readings]).tolist() == readings


def test_a_number_may_come_as_text_and_anything_else_is_missing():
    assert numbers_of(number_readings([59.9, "59.9", " 3 ", True, -0.0])).tolist() == pytest.approx(
        [59.9, 59.9, 3, 1, 0]
    )
    assert not number_readings([None, "", "many", "NaN", math.inf, math.nan, 10**400, [1]]).any()


def test_a_text_is_the_same_in_any_case_and_by_its_hash():
    assert len({text_reading(each) for each in ("DE", " de ", hash_text(text_reading("De")))}) == 1
    assert text_reading(3) == text_reading(3.0) == text_reading("3") != text_reading("03")
    assert text_reading(True) == text_reading("true") != text_reading(1)
    assert [text_reading(each) for each in (None, "", "  ", math.nan, ["DE"])] == [0] * 5
    assert (text_reading("de"), number_readings([1.5])[0]) == (0x55E99014, 0xBFC0_0000), "trials store these"


@QUICK
@given(st.lists(NUMBERS, max_size=6), st.lists(NUMBERS | st.none(), max_size=6), st.booleans())
def test_a_worker_puts_each_number_in_the_bin_that_the_learner_does(cuts, others, missing):
    edges = sorted(set(number_readings(cuts).tolist()))
    column = Column.with_bins("key", "number", edges, missing=missing)
    at = numbers_of(edges)
    halfway = (np.nextafter(at, np.float32(0)).astype(float) + at) / 2
    values = [*cuts, *others, *halfway, *np.nextafter(halfway, math.inf), *np.nextafter(halfway, -math.inf)]
    assert [column.code_of(value) for value in values] == column.bins_of(column.readings_of(values)).tolist()


def test_a_worker_puts_each_text_in_the_bin_that_the_learner_does():
    common = ["DE", "#00000001", "#00000002", "#ffffffff"]
    column = Column.with_bins("key", "text", [text_reading(each) for each in common], missing=True)
    values = [*common, "#00000003", "FR", None]
    assert [column.code_of(value) for value in values] == [1, 2, 3, 4, 5, 5, 6]
    assert column.bins_of(column.readings_of(values)).tolist() == [1, 2, 3, 4, 5, 5, 6]


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-12, 0), (-1e15, 0), (1e5, 1.8e9), (0.01, 51.5)])
def test_ranges_hold_about_as_many_each_on_any_scale(scale, shift):
    values = shift + scale * np.random.default_rng(0).lognormal(0, 2, 4096)
    values[:3] = 1e300, -1e300, 0
    column = fit("number", values).bins[0]
    counts = np.bincount(column.bins_of(number_readings(values)))[1:]
    assert len(counts) >= 12 and counts.max() < 3.2 * counts.min()


def test_ranges_have_round_ends_and_gaps_get_a_bin():
    column = fit("number", [*np.random.default_rng(0).uniform(0, 100, 110), *[None] * 15]).bins[0]
    assert all(number_text(edge).isdigit() for edge in column.edges) and len(column.edges) >= 8
    assert column.values[0].startswith("under ") and column.values[-2].endswith(" or more")
    assert column.values[column.code_of(None) - 1] == MISSING


def test_a_value_that_most_trials_have_leaves_ranges_for_the_rest():
    column = fit("number", [0] * 3800 + list(range(1, 297))).bins[0]
    assert len(column.edges) >= 10 and column.code_of(0) == 1 < column.code_of(20)


def test_each_of_a_few_numbers_gets_its_own_bin():
    column = fit("number", [0] * 3000 + [1] * 50 + [2] * 900 + [7] * 20).bins[0]
    assert [column.code_of(value) for value in (0, 1, 2, 7)] == [1, 2, 3, 4]


def test_a_text_is_common_only_if_enough_visitors_have_it():
    values = ["DE"] * LEAST_VISITORS + ["one@example.org"] * 500
    column = fit("text", values, [*range(1, LEAST_VISITORS + 1), *[99] * 500]).bins[0]
    assert column.values == (hash_text(text_reading("DE")), OTHER)


def test_a_text_that_is_spelled_like_a_bin_stays_apart_from_it():
    column = fit("text", [OTHER] * 20).bins[0].spelled({text_reading(OTHER): OTHER})
    assert len(set(column.values)) == 2 and column.code_of(column.values[0]) == column.code_of(OTHER) == 1


def test_bins_are_kept_until_the_values_move():
    rng = np.random.default_rng(1)
    first = fit("number", rng.normal(0, 1, 4096))
    assert fit("number", rng.normal(0, 1, 4096), old=first) == first != fit("number", rng.normal(2, 1, 4096), old=first)
    first = fit("text", rng.zipf(1.3, 8192))
    assert fit("text", rng.zipf(1.3, 8192), old=first) == first
    assert text_reading("new") in fit("text", [*rng.zipf(1.3, 8000), *["new"] * 192], old=first).bins[0].edges


def test_bins_keep_to_their_room():
    assert len(fit("number", [*range(4000), *[None] * 96], room=4).bins[0].values) == 4
    assert len(fit("text", [*range(100), None] * 40, room=4).bins[0].values) == 4


def test_the_sample_is_fair_and_does_not_depend_on_the_batches():
    count = 100_000
    ones = np.ones(count, np.int64)
    trials = Trials(
        ones, ones, np.zeros((count, 1), np.uint16), ones, ones, readings=np.arange(count, dtype="u4")[:, None]
    )
    whole, parts = Reservoir(), Reservoir()
    whole.add(trials, count)
    for start in range(0, count, 777):
        parts.add(trials[start : start + 777], count)
    drawn = whole.sample().readings[:, 0]
    assert np.array_equal(drawn, parts.sample().readings[:, 0]) and len(set(drawn.tolist())) == len(drawn) == 8192
    assert np.bincount(drawn // 10_000) == pytest.approx([819] * 10, rel=0.12)
    counted = Reservoir()
    counted.add(
        Trials(ones[:2], ones[:2], trials.codes[:2], np.array([9, 1]) * 10**9, ones[:2], readings=trials.readings[:2]),
        2**62,
    )
    assert counted.sample().readings.mean() == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize("kind", ["numeric", "Number", 3, {"kind": "text"}])
def test_another_kind_is_refused_with_the_choices(kind):
    with pytest.raises(InputError, match=r"context: 'basket' must be a list .* or \"number\" or \"text\""):
        page(basket=kind)


def test_a_key_cannot_change_its_kind():
    with pytest.raises(InputError, match=r"context\.country: cannot change from listed to text values; use a new name"):
        Catalog.of(page(country=["DE"])).extended(page(country="text"))
