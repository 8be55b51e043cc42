"""Each way to read open trials, against a plain list of them."""

import numpy as np
import pytest

from stream.events.arrays import Conversions, Impressions
from stream.join import open_trials
from stream.join.join import Join
from stream.join.open_trials import OpenTrials
from stream.join.timing import Rules
from stream.records.checkpoint import JoinState
from tests.support.events import T0

WINDOW_MS, ROWS = 30_000, 50_000


def times(chunks):
    return [time for trials in chunks for time in trials.time_ms.tolist()]


@pytest.mark.parametrize("seed", range(3))
def test_each_reading_gives_its_own_experiments_trials(seed, monkeypatch):
    """Three experiments of very unlike sizes, with events out of order and the earliest trials settled."""
    monkeypatch.setattr(open_trials, "MOST_SAMPLED", 10_000)
    rng, join = np.random.default_rng(seed), Join(JoinState())
    numbers = rng.choice([join.start(Rules(WINDOW_MS, 0, 0, [""], False)) for _ in range(3)], ROWS, p=[0.9, 0.09, 0.01])
    keys, at = rng.integers(2**64, size=ROWS, dtype=np.uint64), T0 + np.arange(ROWS) + rng.integers(3_000, size=ROWS)
    for rows in np.array_split(np.arange(ROWS), 7):
        batch = Impressions(keys[rows], at[rows], np.ones((len(rows), 1), np.uint16), numbers[rows])
        join.add_impressions(batch, np.ones((4, 1), np.bool_))
        join.add_conversions(Conversions(keys[rows[::20]], at[rows[::20]] + 5_000))
    list(join.advance(T0 + WINDOW_MS + 10_000))

    index = join.open_index()
    for number in rng.permutation([1, 2, 3] * 4).tolist():
        own, expected = OpenTrials(index, number), at[(numbers == number) & (at >= T0 + 10_000)].tolist()
        from_ms, count = T0 + int(rng.integers(60_000)), int(2 ** rng.uniform(0, 16))
        recent = [time for time in expected if time >= from_ms]
        assert times(own.since(from_ms)[1]) == recent
        total, thinned = own.since(from_ms, 100)
        assert total == len(recent)
        assert times(thinned) == next(recent[:: 2**n] for n in range(16) if len(recent) >> n <= 100)
        assert sorted(times(own.both_ends(count))) == sorted(expected)[:count] + sorted(expected)[count:][-count:]
        assert own.stride == (4 if number == 1 else 1)
        assert times(own.sample()) == expected[:: own.stride]
