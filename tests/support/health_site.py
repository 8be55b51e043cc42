"""A site that the real policy serves and the real learner hears as JSON, with harmless habits and with faults."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stream import Experiment, Learner, Policy
from stream.analysis.analysis import analyse
from stream.experiment.file import Holdout
from tests.support.tables import DAY_MS, START_MS

ARMS = ("bandit", "holdout", "off")
STEPS_A_DAY = 4
STEP_MS = DAY_MS // STEPS_A_DAY
PAGE = Experiment(name="page", window="6h", slots={"v": ["a", "b"], "w": ["x", "y", "z"]}, control={"v": "a", "w": "x"})
HELD = replace(PAGE, holdout=Holdout(0.1, PAGE.control))


class Habits(NamedTuple):
    """None of these biases the result."""

    loyal: float = 0.0  # the share of visits by a few people who keep coming back
    monitor: bool = False  # one visitor makes a tenth of the visits
    sticky: bool = False  # a visitor keeps their first layout and arm for ever
    stale_steps: int = 0  # how far the workers are behind the learner
    excluded: float = 0.0  # the share of visitors for whom the site replaces v=b by v=a
    outsiders: float = 0.0  # buyers who never saw the page, for each one who did; they have hours and days of their own
    slow: bool = False  # a fifth of the buyers buy after the window, and some came before the experiment began
    anonymous: bool = False  # decisions and impressions have no visitor


class Faults(NamedTuple):
    """Shares of those who saw v=b, or who are in the bandit's arm."""

    lost_b: float = 0.0  # of those who did not buy, whose impression is lost
    lost_bandit: float = 0.0
    doubled_b: float = 0.0  # whose impression is sent again with another id
    login_b: float = 0.0  # of the buyers, whose purchase has another id


class Site:
    def __init__(self, experiment=PAGE, habits=None, seed=0, per_day=2_000, rate=0.05, lift_b=0.2):
        self.experiment, self.habits, self.faults = experiment, habits or Habits(), Faults()
        self.learner, self.rng, self.now_ms = Learner(experiment), np.random.default_rng(seed), START_MS
        self.per_step, self.rate, self.lift_b, self.seed = per_day // STEPS_A_DAY, rate, lift_b, seed
        self.policies, self.kept, self.purchases, self.count = [Policy(self.learner.snapshot())], {}, [], 0
        self.mood = 0.0
        if self.habits.slow:
            before = self.now_ms - self.rng.integers(3 * DAY_MS, size=round(3 * per_day * rate))
            self._buy([f"before {n}" for n in range(len(before))], before)
            self.purchases = [each for each in self.purchases if each[0] >= self.now_ms]

    def run(self, days):
        for _ in range(round(days * STEPS_A_DAY)):
            self._step()
        return self

    def apply(self, experiment):
        self.experiment = experiment
        self.learner.apply(experiment)

    def findings(self):
        return {each.check: each for each in self.learner.snapshot().summary.health}

    def report(self):
        snapshot = self.learner.snapshot()
        return analyse(self.experiment, snapshot.catalog, self.learner.trials(), snapshot.summary)

    def _step(self):
        rng, habits, faults, size = self.rng, self.habits, self.faults, self.per_step
        people = self.count + np.arange(size)
        ids, self.count = [f"{self.seed} i{n}" for n in people.tolist()], self.count + size
        people = np.where(rng.random(size) < habits.loyal, -rng.integers(1, 2 + size // 2, size=size), people)
        people = np.where(rng.random(size) < 0.1 * habits.monitor, -(10**9), people)
        visitors = [None if habits.anonymous else f"{self.seed} v{n}" for n in people.tolist()]
        policy = self.policies[max(0, len(self.policies) - 1 - habits.stale_steps)]
        seeds = policy.seeds(visitors, ids)
        shown = np.column_stack([policy.choose(seeds)[:, :2], policy.held_out(seeds)])
        for row in np.flatnonzero(people < 0).tolist() if habits.sticky else ():
            shown[row] = self.kept.setdefault(people[row], shown[row].copy())
        shown[rng.random(size) < habits.excluded, 0] = 1
        if policy.snapshot.paused or policy.snapshot.experiment.share < 1:
            shown[[each.arm == "off" for each in policy.decide_many(visitors)]] = 1, 1, ARMS.index("off")
        time_ms, saw_b, held = self.now_ms + rng.integers(STEP_MS, size=size), shown[:, 0] == 2, shown[:, 2] == 1

        bought = rng.random(size) < self.rate * (1 + self.lift_b * saw_b)
        lost = ~bought & (rng.random(size) < faults.lost_b * saw_b + faults.lost_bandit * ~held)
        copies = 1 + (rng.random(size) < faults.doubled_b * saw_b) - lost
        impressions = [
            f'{{"id":"{id}{"+" * copy}","experiment":"page","time":{at},"visitor":"{visitor or ""}",'
            f'"layout":{{"v":"{" ab"[v]}","w":"{" xyz"[w]}"}},"arm":"{ARMS[arm]}"}}'.encode()
            for id, visitor, at, (v, w, arm), count in zip(
                ids, visitors, time_ms.tolist(), shown.tolist(), copies.tolist(), strict=True
            )
            for copy in range(count)
        ]
        keys = visitors if self.experiment.attribution == "visitor" else ids
        logged_in = rng.random(size) < faults.login_b * saw_b
        self._buy([keys[row] + " user" * int(logged_in[row]) for row in np.flatnonzero(bought)], time_ms[bought])
        self._outsiders_buy()

        self.now_ms += STEP_MS
        due = [record for at, record in self.purchases if at < self.now_ms]
        self.purchases = [each for each in self.purchases if each[0] >= self.now_ms]
        self.learner.add(impressions, due)
        self.learner.advance(self.now_ms)
        self.policies.append(Policy(self.learner.snapshot()))

    def _outsiders_buy(self):
        self.mood = 0.9 * self.mood + self.rng.normal(0, 0.05)
        busy = np.exp(self.mood) * (1 + 0.3 * np.sin(2 * np.pi * self.now_ms / DAY_MS))
        count = self.rng.poisson(self.habits.outsiders * self.rate * self.per_step * busy)
        keys = [f"outsider {self.count} {n}" for n in range(count)]
        self._buy(keys, self.now_ms + self.rng.integers(STEP_MS, size=count))

    def _buy(self, keys, seen_ms):
        slow = self.habits.slow & (self.rng.random(len(keys)) < 0.25)
        time_ms = seen_ms + self.rng.exponential(np.where(slow, DAY_MS, 600_000)).astype(np.int64)
        field = self.experiment.attribution
        self.purchases += [
            (at, f'{{"{field}":"{key}","time":{at}}}'.encode()) for key, at in zip(keys, time_ms.tolist(), strict=True)
        ]
