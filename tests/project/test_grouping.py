"""Grouping and summing rows, against a dictionary."""

import numpy as np
import pytest

from stream.grouping import group_rows
from stream.records.trials import PERIOD_MS, Trials


@pytest.mark.parametrize("rows", [0, 1, 2_000])
@pytest.mark.parametrize("width", [0, 3, 70])
def test_groups_are_numbered_in_order_of_first_appearance(rows, width):
    rng = np.random.default_rng(rows + width)
    codes = rng.integers(65_536, size=(9, width)).astype(np.uint16)[rng.integers(9, size=rows)]
    key = rng.choice([-(2**62), -1, 0, 2**40, 2**62], rows)
    keys, numbers = list(zip(key.tolist(), map(tuple, codes.tolist()), strict=True)), {}
    expected = [numbers.setdefault(each, len(numbers)) for each in keys]
    groups = group_rows(key, codes=codes)
    assert groups.of_row.tolist() == expected
    assert groups.first.tolist() == [keys.index(each) for each in numbers]


def test_sums_of_narrow_or_huge_counts_are_exact():
    groups = group_rows(np.zeros(300, np.int64))
    assert groups.sums(np.ones(300, np.uint8)).tolist() == groups.sums(np.ones(300, np.bool_)).tolist() == [300]
    assert groups.sums(np.full(300, 2**53 + 1)).tolist() == [300 * (2**53 + 1)]


def test_summing_keeps_exact_times_and_merging_cuts_them_to_the_hour():
    trials = Trials.counted(PERIOD_MS + np.array([7, 5, 7]), np.ones((3, 1), np.uint16), np.full(3, 0.25), np.zeros(3))
    assert trials.summed().impressions.tolist() == [0.5, 0.25]
    merged = Trials.merged([trials])
    assert (merged.time_ms.tolist(), merged.impressions.tolist()) == ([PERIOD_MS], [0.75])
