"""Days of traffic that the real learner and policy allocate, and the truth to hold a report against."""

from typing import NamedTuple

import msgspec
import numpy as np
from scipy.special import ndtr, ndtri

from stream import Learner, Policy
from stream.analysis.analysis import analyse
from stream.events.arrays import Conversions, Impressions
from stream.experiment.arm import Arm
from stream.experiment.features import Group
from stream.experiment.file import Holdout
from stream.learn.visitor_cap import DAILY_WEIGHT
from stream.records.trials import PERIOD_MS, Trials
from stream.simulate.responses import react
from stream.simulate.truth import OrderValues, log_normal
from stream.simulate.worlds import World, true_features
from tests.support.tables import DAY_MS, START_MS


class Scene(NamedTuple):
    moving: bool = False  # a daily cycle, a slow rise, and a sale that doubles the rate on days 6 to 8
    loyal_share: float = 0.0  # of impressions; a loyal visitor comes every other day, as often as the cap counts
    loyal_sd: float = 0.5  # of their own lasting propensity, in probits
    loyal_lift: float = 0.0  # how much more readily they convert than others, in probits; 0.3 about doubles the rate
    tokens: bool = False  # whether they keep the layout and arm of their first visit
    variation: float = 1.3  # an amount's standard deviation over its mean
    large_effects: int = 0  # variants that move the rate by 40 to 110%, three in four of them upwards
    keys_that_matter: int = 2  # only this many context keys change which layout is best
    change_day: int | None = None  # from then on, all effects are drawn anew
    snapshot_hours: int = 4


class BanditDays:
    """Rewards are conversions or, if the experiment's goal has a value, amounts."""

    def __init__(self, experiment, effects, scene, seed, per_day=3_000):
        plain = {slot: names[0] for slot, names in experiment.slots.items()}
        self.experiment = msgspec.structs.replace(experiment, holdout=Holdout(0.1, plain))
        self.scene, self.per_day, self.rng = scene, per_day, np.random.default_rng([seed, 1])
        self.world, self._other = (self._drawn(effects, np.random.default_rng([seed, k])) for k in (0, 2))
        self.learner = Learner(self.experiment)
        self.days, self.parts, self.expected, self.kept = 0, [], [], {}
        self.loyal = self._people(2 * round(scene.loyal_share * per_day / DAILY_WEIGHT), scene.loyal_sd)

    def live(self, days=1):
        for _ in range(days):
            if self.days == self.scene.change_day:
                self.world, self._other = self._other, self.world
            (seeds, contexts, taste, spread), hour = self._visits()
            time_ms = START_MS + self.days * DAY_MS + hour * PERIOD_MS
            for step in range(24 // self.scene.snapshot_hours):
                rows = hour // self.scene.snapshot_hours == step
                self._serve(seeds[rows], contexts[rows], taste[rows], spread[rows], time_ms[rows])
            self.days += 1
        return self

    def trials(self):
        return Trials.concatenated(self.parts)

    def tallies(self):
        return Trials.merged(self.parts)

    def report(self, live=None):
        return analyse(self.experiment, self.learner.catalog, self.trials(), live)

    def true_rewards(self, layouts, since_ms=0):
        """In today's world, at the base rates of the traffic since then. Returns contexts, and a row for each."""
        trials = self.trials()
        return self._rewards(self.world, layouts, trials[trials.time_ms >= since_ms])

    def true_past_reward(self, layout, since_ms=0):
        """Had all the traffic since then seen this layout, each trial in the world of its day."""
        trials, total = self.trials(), 0.0
        trials = trials[trials.time_ms >= since_ms]
        earlier = trials.time_ms < START_MS + (self.scene.change_day or 0) * DAY_MS
        for world, rows in ((self._other, earlier), (self.world, ~earlier)):
            total += rows.mean() * self._rewards(world, layout[None], trials[rows])[1].mean() if rows.any() else 0
        return total

    def _rewards(self, world, layouts, trials):
        contexts = trials.codes if self.experiment.context else trials.codes[:1]
        contexts = contexts * [not column.is_slot for column in self.learner.catalog.columns]
        rows = (contexts[:, None] + layouts).reshape(-1, layouts.shape[1]).astype(np.uint16)
        shifts, counts = np.unique(self._shift(trials.period), return_counts=True)
        if lift := self.scene.loyal_lift:
            loyal = self.scene.loyal_share
            shifts, counts = np.r_[shifts, shifts + lift], np.r_[counts * (1 - loyal), counts * loyal]
        rates = ndtr(world.scores(rows)[:, None] + shifts) @ counts / counts.sum()
        return contexts, (rates * world.order_values(rows)).reshape(len(contexts), -1)

    def true_lift(self):
        """Of the layouts that the bandit showed over the holdout's, hour by hour."""
        trials = self.trials()
        hour, held = (trials.period - START_MS) // PERIOD_MS, trials.arm == Arm.HOLDOUT
        rewards = np.concatenate(self.expected)
        shown, kept = np.bincount(hour, ~held), np.bincount(hour, held)
        weight = np.where(held, shown[hour], kept[hour]) / (shown + kept)[hour]
        return (weight * rewards)[~held].sum() / (weight * rewards)[held].sum() - 1

    def _drawn(self, effects, rng):
        features, scene = true_features(self.experiment), self.scene
        weights = effects.weights(features, rng, ndtri(effects.base))
        keys = [index for index, column in enumerate(features.catalog.columns) if not column.is_slot]
        idle = np.isin(features.terms[features.term_of, 1:3], keys[scene.keys_that_matter :]).any(axis=1)
        weights[idle & (features.group_of == Group.VARIANT_CONTEXT)] = 0
        large = rng.choice(np.flatnonzero(features.group_of == Group.VARIANT), scene.large_effects, replace=False)
        weights[large] += rng.uniform(0.15, 0.35, len(large)) * np.where(rng.random(len(large)) < 0.75, 1, -1)
        orders = None
        if self.experiment.goal.value:
            orders = OrderValues(effects.weights(features, rng, np.log(50)), log_normal(scene.variation))
        return World(self.experiment, features, weights, orders=orders)

    def _people(self, count, sd):
        seeds = self.rng.integers(2**64, size=count, dtype=np.uint64)
        columns = self.learner.catalog.columns
        contexts = self.rng.integers(1, [len(c.values) + 1 for c in columns], (count, len(columns)), np.uint16)
        contexts[:, [column.is_slot for column in columns]] = 0
        return seeds, contexts, self.rng.normal(0, sd, count), np.full(count, sd)

    def _visits(self):
        back = self.rng.permutation(len(self.loyal[0]))[: len(self.loyal[0]) // 2]
        loyal = np.repeat(back, DAILY_WEIGHT)
        new = self._people(self.per_day - len(loyal), 0.0)
        sitting = np.repeat(self.rng.integers(24, size=len(back)), DAILY_WEIGHT) + self.rng.integers(3, size=len(loyal))
        hour = np.concatenate([sitting % 24, self.rng.integers(24, size=len(new[0]))])
        return [np.concatenate([old[loyal], fresh]) for old, fresh in zip(self.loyal, new, strict=True)], hour

    def _serve(self, seeds, contexts, taste, spread, time_ms):
        policy = Policy(self.learner.snapshot())
        codes = policy.choose(seeds, contexts)
        arm = np.where(policy.held_out(seeds), Arm.HOLDOUT, Arm.BANDIT)
        loyal = np.isin(seeds, self.loyal[0])
        decided = np.full(len(seeds), policy.snapshot.sequence, np.uint32)
        for row in np.flatnonzero(loyal & self.scene.tokens).tolist():
            codes[row], decided[row] = self.kept.setdefault(int(seeds[row]), (codes[row].copy(), decided[row]))
        shift, anyone = self._shift(time_ms) + loyal * self.scene.loyal_lift, np.zeros(len(seeds), np.int64)
        converted, rates, _, _, values, _ = react(
            self.world, self.rng, anyone, codes, shift=shift, taste=taste, taste_sd=spread
        )
        values = values if self.experiment.goal.value else None
        keys = self.rng.integers(2**64, size=len(seeds), dtype=np.uint64)
        bought = Conversions(keys[converted], time_ms[converted], value=None if values is None else values[converted])
        self.learner.add_decoded(Impressions(keys, time_ms, codes), bought)
        self.learner.advance(int(time_ms.max()) + PERIOD_MS - 1)
        ones, visitor = np.ones(len(seeds), np.int64), (seeds >> 32).astype(np.uint32)
        self.parts.append(
            Trials(time_ms, arm, codes, ones, converted.astype(np.int64), visitor, snapshot=decided, value=values)
        )
        self.expected.append(rates * self.world.order_values(codes))

    def _shift(self, time_ms):
        day = (time_ms - START_MS) / DAY_MS
        return self.scene.moving * (0.1 * np.sin(2 * np.pi * day) + 0.015 * day + 0.33 * ((day >= 5) & (day < 8)))
