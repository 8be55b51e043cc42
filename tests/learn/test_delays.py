import itertools

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from stream.learn.delays import DelayModel
from stream.records.trials import Trials

HOUR = 3_600_000
WINDOW = 24 * HOUR
CURVES = {
    "exponential": lambda rng, n: rng.exponential(3 * HOUR, n),
    "heavy tail": lambda rng, n: rng.lognormal(12, 3, n),
    "next morning": lambda rng, n: np.where(rng.random(n) < 0.5, 0, rng.normal(12 * HOUR, HOUR, n)),
}


def trials(start_ms, end_ms, first, second=None, count=200_000):
    """Two variants that both convert at 10%, each after its own delays."""
    rng = np.random.default_rng(0)
    codes = rng.integers(1, 3, (count, 1)).astype(np.uint16)
    delay_ms = np.minimum(np.where(codes[:, 0] == 1, first(rng, count), (second or first)(rng, count)), WINDOW)
    converted, ones = (rng.random(count) < 0.1).astype(np.int64), np.ones(count, np.int64)
    time_ms = np.sort(rng.integers(start_ms, end_ms, count))
    return Trials(time_ms, ones, codes, ones, converted, delay_ms=delay_ms.astype(np.int64) * converted)


def rates(cells):
    return np.bincount(cells.codes[:, 0], cells.conversions)[1:] / np.bincount(cells.codes[:, 0], cells.impressions)[1:]


@pytest.mark.parametrize("curve", CURVES)
def test_open_trials_give_the_rate_that_will_settle(curve):
    delays, open_trials = DelayModel(WINDOW), trials(0, WINDOW, CURVES[curve])
    delays.learn(trials(-WINDOW, 0, CURVES[curve]))
    assert rates(delays.early(lambda: [open_trials], WINDOW)) == pytest.approx([0.1, 0.1], rel=0.05)


def test_it_works_before_anything_has_settled():
    open_trials = trials(0, 12 * HOUR, CURVES["exponential"])
    assert rates(DelayModel(WINDOW).early(lambda: [open_trials], 12 * HOUR)) == pytest.approx([0.1, 0.1], rel=0.06)


def test_a_variant_that_converts_quickly_is_not_favoured():
    quick, slow = (lambda rng, n: rng.exponential(HOUR, n)), (lambda rng, n: rng.exponential(8 * HOUR, n))
    delays, open_trials = DelayModel(WINDOW), trials(0, WINDOW, quick, slow)
    delays.learn(trials(-WINDOW, 0, quick, slow))
    cells = delays.early(lambda: [open_trials], WINDOW)
    counted, (first, second) = np.bincount(cells.codes[:, 0], cells.conversions), rates(cells)
    assert counted[1] / counted[2] > 1.35
    assert first / second == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("quick_share", [0.1, 0.5, 0.9])
def test_a_variant_whose_conversions_all_come_late_in_the_window_is_not_taken_to_fail(quick_share):
    quick, slow = (lambda rng, n: np.full(n, WINDOW / 60)), (lambda rng, n: np.full(n, WINDOW * 50 / 60))
    settled, open_trials = trials(-WINDOW, 0, quick, slow), trials(0, WINDOW, quick, slow)
    kept = np.random.default_rng(1).random(len(settled)) < np.where(
        settled.codes[:, 0] == 1, quick_share, 1 - quick_share
    )
    delays = DelayModel(WINDOW)
    delays.learn(settled[kept])
    assert rates(delays.early(lambda: [open_trials[kept]], WINDOW)) == pytest.approx([0.1, 0.1], rel=0.2)


@pytest.mark.parametrize("late_share", [5 / 6, 59 / 60])
@pytest.mark.parametrize(
    ("sizes", "is_slow"),
    [((50, 3), lambda a, b: a == 1), ((3, 3), lambda a, b: a + b == 2), ((2, 2), lambda a, b: a == b)],
    ids=["a rare variant", "one pair", "pairs alone"],
)
def test_whatever_makes_conversions_late_they_are_not_taken_for_failures(sizes, is_slow, late_share):
    def with_delays(given):
        codes = np.random.default_rng(1).integers(1, np.add(sizes, 1), (len(given), 2)).astype(np.uint16)
        delay_ms = np.where(is_slow(*codes.T), int(late_share * WINDOW), given.delay_ms) * given.conversions
        return replace(given, codes=codes, delay_ms=delay_ms)

    def quick(rng, count):
        return rng.exponential(WINDOW / 60, count)

    delays, open_trials = DelayModel(WINDOW), with_delays(trials(0, WINDOW, quick, count=60_000))
    delays.learn(with_delays(trials(-WINDOW, 0, quick, count=60_000)))
    cells = delays.early(lambda: [open_trials], WINDOW)
    for own in (is_slow(*cells.codes.T), ~is_slow(*cells.codes.T)):
        due = 0.1 * cells.impressions[own].sum()
        assert cells.conversions[own].sum() == pytest.approx(due, abs=0.05 * due + 3 * due**0.5)


def test_nothing_beyond_the_watermark_is_used():
    given = trials(0, WINDOW, CURVES["exponential"], count=20_000)
    known = given[given.time_ms <= 6 * HOUR]
    known = replace(known, conversions=known.conversions * (known.time_ms + known.delay_ms <= 6 * HOUR))
    found, expected = (DelayModel(WINDOW).early(lambda part=part: [part], 6 * HOUR) for part in (given, known))
    assert all(map(np.array_equal, *map(msgspec.structs.astuple, (found, expected))))


def test_no_trials_give_no_cells():
    future = trials(HOUR, WINDOW, CURVES["exponential"], count=100)
    for chunks in ([], [future], [future[:0]]):
        assert len(DelayModel(WINDOW).early(chunks.copy, 0).codes) == 0


def test_the_state_does_not_depend_on_calls_or_restarts():
    settled, whole, delays = (
        trials(0, WINDOW, CURVES["heavy tail"], count=50_000),
        DelayModel(WINDOW),
        DelayModel(WINDOW),
    )
    whole.learn(settled)
    for start, end in itertools.pairwise([0, 0, 1, 700, 45_000, 49_999, 50_000]):
        delays.learn(settled[start:end])
        state, delays = delays.state(), DelayModel(WINDOW)
        delays.restore(state)
    assert delays.state() == whole.state()


def test_a_slot_or_variant_added_since_is_taken():
    delays, open_trials = DelayModel(WINDOW), trials(0, WINDOW, CURVES["exponential"])
    delays.learn(trials(-WINDOW, 0, CURVES["exponential"]))
    wider = replace(open_trials, codes=np.hstack([open_trials.codes, open_trials.codes]))
    wider.codes[wider.conversions == 0, 1] = 9
    assert delays.early(lambda: [wider], WINDOW).codes.max() == 9


@pytest.mark.parametrize("window_ms", [1, 2_000, WINDOW])
def test_the_histogram_counts_each_conversion_up_to_its_bins_end(window_ms):
    settled = trials(0, 1, CURVES["heavy tail"], count=5_000)
    settled = replace(settled, delay_ms=np.minimum(settled.delay_ms, window_ms))
    delays = DelayModel(window_ms)
    delays.learn(settled)
    ends, counts = np.array(delays.histogram()).T
    arrived = settled.delay_ms[settled.conversions > 0]
    assert ends[-1] == window_ms
    assert counts.cumsum().tolist() == [np.count_nonzero(arrived <= end) for end in ends]
