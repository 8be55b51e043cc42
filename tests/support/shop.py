"""A shop whose visitors see what a `Learner` chooses, an hour at a time. A test decides when its orders are sent."""

import numpy as np

from stream import Learner, Policy
from stream.events.arrays import Conversions, Impressions
from tests.support.events import T0, experiment

HOUR = 3_600_000
START = T0 // (24 * HOUR) * 24 * HOUR
RATES = np.array([0.0, 0.030, 0.033, 0.045])  # by code


class Shop:
    def __init__(self, seed=0, visitors=1000, **fields):
        self.rng, self.visitors, self.now, self.rates = np.random.default_rng(seed), visitors, START, RATES
        self.learner = Learner(experiment(**{"window": "30m", "grace": "1m", "slots": {"v": list("abc")}} | fields))
        self.orders = Conversions(np.zeros(0, np.uint64), np.zeros(0, np.int64))
        self.shown = []  # each hour's count of each variant
        self.ordered = 0

    def run(self, hours, tracked=True, report=lambda time_ms, now: time_ms <= now):
        """`report` says which of the orders that have been placed are sent by the end of each hour."""
        for _ in range(hours):
            keys = self.rng.integers(2**64, size=self.visitors, dtype=np.uint64)
            codes = Policy(self.learner.snapshot()).choose(keys)
            time_ms = self.now + np.sort(self.rng.integers(HOUR, size=self.visitors))
            buys = (self.rng.random(self.visitors) < self.rates[codes[:, 0]]) & tracked
            order_ms = time_ms[buys] + self.rng.exponential(120_000, buys.sum()).astype(np.int64)
            self.now += HOUR
            self.ordered += int(buys.sum())
            keys_due, ms_due = np.r_[self.orders.key, keys[buys]], np.r_[self.orders.time_ms, order_ms]
            sent = (ms_due <= self.now) & report(ms_due, self.now)
            self.orders = Conversions(keys_due[~sent], ms_due[~sent])
            self.learner.add_decoded(Impressions(keys, time_ms, codes), Conversions(keys_due[sent], ms_due[sent]))
            self.learner.advance(self.now)
            self.shown.append(np.bincount(codes[:, 0], minlength=4)[1:])
        return self

    def rate(self, variant):
        return self.learner.snapshot().probability({"v": variant})

    def steps(self):
        return [event.what for event in self.learner.history() if event.by == "learner"]


def nightly(time_ms, now):
    return np.full(len(time_ms), now % (24 * HOUR) == 0)
