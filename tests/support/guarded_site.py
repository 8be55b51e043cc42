"""A simulated site whose page has guardrails, served by `Learner` and `Policy`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from stream import Experiment, Learner, Policy
from stream.events.arrays import Conversions, Impressions, metric_hashes

START_MS, GAP_MS, MINUTE_MS, HOUR_MS = 1_800_000_000_000, 3_600, 60_000, 3_600_000  # a thousand visitors an hour


def as_control(codes, hours):
    return 1.0


def tripled(codes, hours):
    """By the first slot's second variant, which `Page` calls s0=v1."""
    return np.where(codes[:, 0] == 2, 3.0, 1.0)


@dataclass(frozen=True)
class Page:
    """Slots are s0, s1, ... and their variants v0, v1, ..., of which v0 is the control's. Guardrails are m0, m1, ..."""

    sizes: tuple = (2, 3, 2, 2, 2)
    keys: tuple = ()  # how many values each context key has
    window: str = "30m"
    guardrails: int = 1
    bound: dict = field(default_factory=lambda: {"at_most": "+20%"})
    rate: float = 0.01  # of each guardrail's metric
    ratio: Callable = as_control  # multiplies m0's rate, given rows of codes and their hours since the start
    others_ratio: Callable = as_control  # the same for the other guardrails
    delay_ms: Callable = lambda codes: 5_000  # the mean
    appeal: Callable = lambda codes: 0.0  # added to the logit of the goal, besides random effects
    regulars: int = 0  # if not 0, so many people make all the visits, and differ widely in their rates
    more: dict = field(default_factory=dict)  # keys of the file

    def experiment(self):
        slots = {f"s{slot}": [f"v{k}" for k in range(size)] for slot, size in enumerate(self.sizes)}
        return Experiment.from_dict(
            {
                "name": "page",
                "window": self.window,
                "control": dict.fromkeys(slots, "v0"),
                "slots": slots,
                "context": {f"k{key}": [f"c{k}" for k in range(size)] for key, size in enumerate(self.keys)},
                "guardrails": {f"m{k}": self.bound for k in range(self.guardrails)},
            }
            | self.more
        )


class Visits:
    """`page` may be replaced between batches, to break or mend a variant."""

    def __init__(self, page, seed, learner=None):
        self.page, self.learner, self.visitors = page, learner or Learner(page.experiment()), 0
        self.shown = []  # the codes of each batch
        self._rng = rng = np.random.default_rng([seed, 12])
        self._effects = [np.r_[0, rng.normal(0, 0.18, size)] for size in page.sizes]
        self._people = rng.integers(2**64, size=page.regulars, dtype=np.uint64), rng.gamma(0.2, 5, page.regulars)
        self._coming = np.zeros(0, np.uint64), np.zeros(0, np.int64), np.zeros(0, np.uint64)
        self.snapshot = self.learner.snapshot()

    @property
    def now_ms(self):
        return START_MS + GAP_MS * self.visitors

    @property
    def withdrawn(self):
        return [each.choice for each in self.snapshot.withdrawn]

    def goal_rate(self, codes):
        logit = -3.5 + self.page.appeal(codes) + sum(own[codes[:, slot]] for slot, own in enumerate(self._effects))
        return 1 / (1 + np.exp(-logit))

    def run(self, visitors, batch=200, growth=0.0, until=lambda visits: False):
        """Takes a snapshot after each batch. A batch is at least `growth` times the visitors of this run so far."""
        start = self.visitors
        while (done := self.visitors - start) < visitors and not until(self):
            self._serve(min(max(batch, int(growth * done)), visitors - done))
        return self

    def _serve(self, count):
        page, rng = self.page, self._rng
        keys = seeds = rng.integers(2**64, size=count, dtype=np.uint64)
        proneness = 1.0
        if page.regulars:
            who = rng.integers(page.regulars, size=count)
            seeds, proneness = (part[who] for part in self._people)
        contexts = np.zeros((count, len(page.sizes) + len(page.keys)), np.uint16)
        for key, size in enumerate(page.keys):
            contexts[:, len(page.sizes) + key] = 1 + (seeds >> np.uint64(8 * key)) % np.uint64(size)
        codes = Policy(self.snapshot).choose(seeds, contexts)
        time_ms = self.now_ms + GAP_MS * np.arange(count)
        hours = (time_ms - START_MS) / HOUR_MS

        events = [self._coming, self._events("", self.goal_rate(codes), 3 * MINUTE_MS, keys, time_ms)]
        for k in range(page.guardrails):
            rate = page.rate * proneness * (page.others_ratio if k else page.ratio)(codes, hours)
            events.append(self._events(f"m{k}", rate, page.delay_ms(codes), keys, time_ms))
        self.visitors += count
        parts = [np.concatenate(part) for part in zip(*events, strict=True)]
        due = parts[1] <= self.now_ms
        self._coming = [part[~due] for part in parts]
        self.learner.add_decoded(
            Impressions(keys, time_ms, codes, visitor=(seeds >> np.uint64(32)).astype(np.uint32)),
            Conversions(parts[0][due], parts[1][due], metric=parts[2][due]),
        )
        self.learner.advance(self.now_ms)
        self.shown.append(codes)
        self.snapshot = self.learner.snapshot()

    def _events(self, metric, rate, delay_ms, keys, time_ms):
        rows = self._rng.random(len(keys)) < rate
        at_ms = time_ms + (self._rng.exponential(size=len(keys)) * delay_ms).astype(np.int64)
        return keys[rows], at_ms[rows], metric_hashes([metric]).repeat(rows.sum())
