"""Days of traffic that the real learner and policy allocate, and the truth to hold a report against."""

from typing import NamedTuple

import msgspec
import numpy as np
from scipy.special import ndtr

from stream import Learner, Policy
from stream.analysis.analysis import analyse
from stream.events.arrays import Conversions, Impressions
from stream.experiment.arm import Arm
from stream.experiment.file import Holdout
from stream.learn.visitor_cap import DAILY_WEIGHT
from stream.records.trials import PERIOD_MS, Trials
from stream.simulate.reactions import react
from stream.simulate.worlds import World
from tests.support.tables import DAY_MS, START_MS

HOURS_PER_SNAPSHOT = 4


class Scene(NamedTuple):
    moving: bool = False  # a daily cycle, a slow rise, and a sale that doubles the rate on days 6 to 8
    loyal_share: float = 0.0  # of impressions; a loyal visitor comes every other day, as often as the cap counts
    loyal_sd: float = 0.5  # of their own lasting propensity, in probits


class BanditDays:
    def __init__(self, experiment, effects, scene, seed, per_day=3_000):
        plain = {slot: names[0] for slot, names in experiment.slots.items()}
        self.experiment = msgspec.structs.replace(experiment, holdout=Holdout(0.1, plain))
        self.world = World.drawn(self.experiment, effects, seed)
        self.learner = Learner(self.experiment)
        self.scene, self.per_day, self.rng = scene, per_day, np.random.default_rng([seed, 1])
        self.days, self.parts, self.expected = 0, [], []
        self.loyal = self._people(2 * round(scene.loyal_share * per_day / DAILY_WEIGHT), scene.loyal_sd)

    def live(self, days=1):
        for _ in range(days):
            (seeds, contexts, taste, spread), hour = self._visits()
            time_ms = START_MS + self.days * DAY_MS + hour * PERIOD_MS
            for step in range(24 // HOURS_PER_SNAPSHOT):
                rows = hour // HOURS_PER_SNAPSHOT == step
                self._serve(seeds[rows], contexts[rows], taste[rows], spread[rows], time_ms[rows])
            self.days += 1
        return self

    def tallies(self):
        return Trials.merged(self.parts)

    def report(self):
        return analyse(self.experiment, self.learner.catalog, self.tallies())

    def true_rates(self, layouts):
        """Had each of these rows been shown to the traffic so far."""
        periods, counts = np.unique(np.concatenate([part.period for part in self.parts]), return_counts=True)
        scores = np.array([self.world.scores(layouts + context) for context in self.world.contexts])
        return ndtr(scores[..., None] + self._shift(periods)).mean(axis=0) @ counts / counts.sum()

    def true_lift(self):
        """Of the layouts that the bandit showed over the holdout's, hour by hour."""
        hour = (np.concatenate([part.period for part in self.parts]) - START_MS) // PERIOD_MS
        held = np.concatenate([part.arm for part in self.parts]) == Arm.HOLDOUT
        rates = np.concatenate(self.expected)
        shown, kept = np.bincount(hour, ~held), np.bincount(hour, held)
        weight = np.where(held, shown[hour], kept[hour]) / (shown + kept)[hour]
        return (weight * rates)[~held].sum() / (weight * rates)[held].sum() - 1

    def _people(self, count, sd):
        seeds = self.rng.integers(2**64, size=count, dtype=np.uint64)
        return seeds, self.world.arrivals(self.rng, count), self.rng.normal(0, sd, count), np.full(count, sd)

    def _visits(self):
        back = self.rng.permutation(len(self.loyal[0]))[: len(self.loyal[0]) // 2]
        loyal = np.repeat(back, DAILY_WEIGHT)
        new = self._people(self.per_day - len(loyal), 0.0)
        sitting = np.repeat(self.rng.integers(24, size=len(back)), DAILY_WEIGHT) + self.rng.integers(3, size=len(loyal))
        hour = np.concatenate([sitting % 24, self.rng.integers(24, size=len(new[0]))])
        return [np.concatenate([old[loyal], fresh]) for old, fresh in zip(self.loyal, new, strict=True)], hour

    def _serve(self, seeds, contexts, taste, spread, time_ms):
        policy = Policy(self.learner.snapshot())
        codes = policy.choose(seeds, self.world.contexts[contexts])
        arm = np.where(policy.held_out(seeds), Arm.HOLDOUT, Arm.BANDIT)
        converted, rates, *_ = react(
            self.world, self.rng, contexts, codes, shift=self._shift(time_ms), taste=taste, taste_sd=spread
        )
        keys = self.rng.integers(2**64, size=len(seeds), dtype=np.uint64)
        self.learner.add_decoded(Impressions(keys, time_ms, codes), Conversions(keys[converted], time_ms[converted]))
        self.learner.advance(int(time_ms.max()) + PERIOD_MS - 1)
        self.parts.append(Trials(time_ms, arm, codes, np.ones(len(seeds), np.int64), converted.astype(np.int64)))
        self.expected.append(rates)

    def _shift(self, time_ms):
        day = (time_ms - START_MS) / DAY_MS
        return self.scene.moving * (0.1 * np.sin(2 * np.pi * day) + 0.015 * day + 0.33 * ((day >= 5) & (day < 8)))
