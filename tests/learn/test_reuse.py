"""With many open trials a snapshot keeps the last posterior, but never past a change that matters."""

import numpy as np
import pytest
from msgspec.structs import replace

from stream import Learner
from stream.events.arrays import Conversions, Impressions
from stream.join import open_trials
from tests.support.events import SLOTS, T0, experiment

PAGE, MANY = experiment(window="1d", grace="1m"), 150_000


class Visitors:
    def __init__(self):
        self.learner, self.rng, self.now_ms = Learner(PAGE), np.random.default_rng(0), T0
        self.come(MANY)

    def come(self, count, image=None, rate=0.03):
        keys, at = self.rng.integers(2**64, size=count, dtype=np.uint64), self.now_ms + 100 * np.arange(count)
        codes = self.rng.integers(1, [3, 4], (count, 2)).astype(np.uint16)
        codes[::2, 1] = image or codes[::2, 1]
        bought = self.rng.random(count) < np.where(codes[:, 1] == image, rate, 0.03)
        later = at + self.rng.integers(10_000, size=count)
        self.learner.add_decoded(Impressions(keys, at, codes), Conversions(keys[bought], later[bought]))
        self.wait(100 * count)
        return keys

    def wait(self, ms):
        self.now_ms += ms
        self.learner.advance(self.now_ms)

    def mean(self):
        return self.learner.snapshot().posterior.mean


def test_a_little_news_changes_the_counts_and_not_the_posterior():
    asked, unasked = Visitors(), Visitors()
    first = asked.mean()
    for visitors in (asked, unasked):
        visitors.come(1_000)
    kept, fresh = asked.learner.snapshot(), unasked.learner.snapshot().posterior
    assert kept.counts.open == MANY + 1_000
    assert np.array_equal(kept.posterior.mean, first)
    assert 0 < np.abs((first - fresh.mean) / fresh.sd).max() < 0.3

    asked.come(1_500)
    assert np.array_equal(asked.mean(), replayed(1_000, 1_500).mean())


def replayed(*counts):
    visitors = Visitors()
    for count in counts:
        visitors.come(count)
    return visitors


@pytest.mark.parametrize("news", ["conversions", "time", "ignore"])
def test_other_news_than_impressions_has_the_open_trials_read_again(news):
    visitors = Visitors()
    keys, first = visitors.come(200), visitors.mean()
    if news == "conversions":
        visitors.learner.add_decoded(None, Conversions(keys, visitors.now_ms - 100 * np.arange(200, 0, -1)))
    elif news == "time":
        visitors.wait(PAGE.window_ms // 60)
    else:
        visitors.learner.ignore(T0, T0 + 60_000)
    assert not np.array_equal(visitors.mean(), first)


def test_a_new_variant_is_learned_from_its_first_trials():
    visitors = Visitors()
    visitors.mean()
    visitors.learner.apply(replace(PAGE, slots=SLOTS | {"image": [*SLOTS["image"], "video"]}))
    before = visitors.learner.snapshot().posterior.sd
    visitors.come(1_000, image=4)
    assert (visitors.learner.snapshot().posterior.sd / before).min() < 0.9


def test_past_the_limit_a_sample_is_learned_and_claims_no_more_than_it_holds(monkeypatch):
    whole = Visitors().learner.snapshot()
    monkeypatch.setattr(open_trials, "MOST_SAMPLED", MANY // 3)
    sampled = Visitors().learner.snapshot()
    assert sampled.posterior.sd[0] > whole.posterior.sd[0]
    (trials, converted), (all_trials, all_converted) = (each.summary.open_counts.by_arm[0] for each in (sampled, whole))
    assert trials == all_trials == MANY
    assert converted == pytest.approx(all_converted, rel=0.1)


def test_after_a_backlog_a_fall_is_noticed_as_soon_as_ever():
    visitors = Visitors()
    for count in (500_000, 1_000, 1_000):
        visitors.come(count)
        assert not visitors.learner.snapshot().reactions.steps
    for _ in range(8):
        visitors.come(1_000, image=1, rate=0)
        snapshot = visitors.learner.snapshot()
    assert snapshot.reactions.steps
