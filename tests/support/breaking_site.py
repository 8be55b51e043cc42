"""A site whose visitors see what a `Learner` chooses, and on which a variant or the tracking can be broken."""

import copy

import numpy as np

from stream import Learner, Policy
from stream.events.arrays import Conversions, Impressions, metric_hashes
from stream.simulate.responses import react

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000
START = 1_800_000_000_000 // DAY * DAY
_EVENT = np.dtype([("key", np.uint64), ("time_ms", np.int64), ("metric", np.uint64), ("value", np.float64)])


def half_at_once(rng, shown, window_ms):
    """Half of the conversions come within minutes, and the rest take a fifth of the window on average."""
    return rng.exponential(np.where(rng.random(len(shown)) < 0.5, MINUTE, window_ms / 5))


class Site:
    """Sites with one seed meet the same visitors with the same luck, if they take the same steps in time.

    With `nights`, the traffic swings by ±60% each day and the rate by about ±30%.
    """

    def __init__(self, world, seed=0, *, per_hour=1000, delay=half_at_once, nights=False, learner=None):
        self.world, self.seed, self.per_hour, self.delay, self.nights = world, seed, per_hour, delay, nights
        self.learner, self.now = learner or Learner(world.experiment), START
        self.factors = {}  # by one or more (column, code): what the rate of the trials that have them is multiplied by
        self.tracked = True  # whether conversions are sent
        self.batch_ms = 1  # they are sent at the next multiple of this
        self.lost = 0.0  # in the world as it is with nothing broken, in visitors shown a random layout
        self.snapshot = self.learner.snapshot()
        self._coming = np.zeros(0, _EVENT)

    def branch(self):
        return copy.deepcopy(self, {id(self.world): self.world})

    @property
    def probing(self):
        return self.snapshot.reactions.probe is not None

    @property
    def demoted(self):
        return [fall.subject for fall in self.snapshot.reactions.demoted]

    def run(self, hours, every_ms=HOUR):
        """Returns the codes that were shown. Snapshots come at least half-hourly while a fall is being probed."""
        end_ms, shown = self.now + round(hours * HOUR), []
        while self.now < end_ms:
            is_urgent = self.probing and "fallen" in self.snapshot.reactions.probe.reason
            step_ms = min(every_ms, 30 * MINUTE) if is_urgent else every_ms
            shown.append(self._serve(min(step_ms - self.now % step_ms, end_ms - self.now)))
        return np.concatenate(shown)

    def run_until(self, condition, hours, every_ms=30 * MINUTE):
        """Returns the codes that were shown, or fails after so many hours."""
        shown, end_ms = [], self.now + hours * HOUR
        while not (shown and condition()):
            assert self.now < end_ms, self.steps()
            shown.append(self._serve(every_ms))
        return np.concatenate(shown)

    def leading(self, slot):
        """The column and code of this slot's variant in the leading layout."""
        column = self.snapshot.catalog.columns[slot]
        return slot, column.codes[Policy(self.snapshot).best()[column.name]]

    def steps(self):
        return [event.what for event in self.learner.history() if event.by == "learner"]

    def _serve(self, step_ms):
        world, swing = self.world, self.nights * np.sin(2 * np.pi * (self.now + step_ms / 2) / DAY)
        count = round(self.per_hour * step_ms / HOUR * (1 + 0.6 * swing))
        rng, delay_rng = (np.random.default_rng([self.seed, self.now, stream]) for stream in range(2))
        keys, arrivals = rng.integers(2**64, size=count, dtype=np.uint64), world.arrivals(rng, count)
        time_ms = self.now + np.arange(count) * step_ms // count
        shown = Policy(self.snapshot).choose(keys, world.contexts[arrivals])
        works = rng.random(count)
        responses = react(world, rng, arrivals, shown, shift=0.12 * self.nights * np.sin(2 * np.pi * time_ms / DAY))
        self.lost += responses.lost / (world.best_reward - world.random_reward or 1)
        factor = np.ones(count)
        for names, own in self.factors.items():
            columns, codes = np.reshape(names, (-1, 2)).T
            factor[(shown[:, columns] == codes).all(axis=1)] *= own
        delay_ms = self.delay(delay_rng, shown, world.experiment.window_ms)
        events = np.zeros(count, _EVENT)
        events["key"], events["value"] = keys, responses.values if world.orders else np.nan
        coming, goal = [self._coming], world.experiment.goal.metric
        for metric, happened in {**responses.events, goal: responses.converted & (works < factor)}.items():
            events["metric"] = metric_hashes([metric])
            events["time_ms"] = time_ms + (delay_ms if metric == goal else np.minimum(delay_ms, MINUTE))
            coming.append(events[happened])
        self.now += step_ms
        coming = np.concatenate(coming)
        is_due = coming["time_ms"] <= self.now - self.now % self.batch_ms
        self._coming = coming[~is_due]
        key, due_ms, metric, value = (coming[field][is_due & self.tracked] for field in _EVENT.names)
        conversions = Conversions(key, due_ms, metric=metric, value=value)
        self.learner.add_decoded(Impressions(keys, time_ms, shown), conversions)
        self.learner.advance(self.now)
        self.snapshot = self.learner.snapshot()
        return shown
