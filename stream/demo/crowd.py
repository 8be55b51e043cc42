"""Simulated visitors. They use the worker's HTTP routes, as a site would, and some convert a little later."""

from bisect import bisect_right
from operator import itemgetter
from typing import Any

import numpy as np

from stream.demo.caller import Caller
from stream.experiment.arm import Arm
from stream.kafka.probe import now_ms
from stream.records.trials import PERIOD_MS, Trials
from stream.simulate.reactions import react
from stream.simulate.worlds import Effects, World

EFFECTS = Effects(base=0.05, variant=0.1, pair=0.05, context=0.1, variant_context=0.05)
BATCH = 250  # the most that should arrive at once
_MEAN_DELAY, _LONGEST_DELAY = 0.15, 0.9  # as shares of the window


class Crowd:
    def __init__(self, worker: Caller, world: World, seed: int) -> None:
        self.visitors = self.conversions = 0
        self.visits: list[Trials] = []  # by batch. Each second is tallied as an hour, so that reports show change
        self.rates: list[float] = []  # the true rate of what each batch saw
        self._worker, self._world, self._seed = worker, world, seed
        self._rng = np.random.default_rng([seed, 1])
        self._lost = self._random_loses = 0.0
        self._pending: list[dict[str, Any]] = []
        self._started_ms = now_ms()

    @property
    def regret(self) -> float:
        return self._lost / self._random_loses if self._random_loses > 1e-9 else 0.0

    def arrive(self, count: int) -> None:
        world, experiment, catalog = self._world, self._world.experiment, self._world.features.catalog
        arrivals = world.arrivals(self._rng, count)
        shown = []
        for number, row in enumerate(world.contexts[arrivals].tolist(), self.visitors):
            context = {c.name: c.values[code - 1] for c, code in zip(catalog.columns, row, strict=True) if code}
            visit = {"experiment": experiment.name, "visitor": f"{self._seed}-{number}", "context": context}
            shown.append(visit | self._worker.post("decide", visit))
        time_ms = now_ms()
        self._worker.post("impressions", [visit | {"time": time_ms} for visit in shown])

        codes = np.array([catalog.encode(visit["layout"], visit["context"]) for visit in shown])
        converted, rates, lost, lost_at_random, *_ = react(world, self._rng, arrivals, codes)
        for index in np.flatnonzero(converted):
            delay_ms = int(experiment.window_ms * min(self._rng.exponential(_MEAN_DELAY), _LONGEST_DELAY))
            visit = shown[index]
            self._pending.append({"impression": visit["id"], "visitor": visit["visitor"], "time": time_ms + delay_ms})

        self.visitors += count
        self.conversions += int(converted.sum())
        self._lost += lost
        self._random_loses += lost_at_random
        self.rates.append(float(rates.mean()))
        period = np.full(count, (self._started_ms // PERIOD_MS + (time_ms - self._started_ms) // 1000) * PERIOD_MS)
        arms = np.array([Arm[visit["arm"].upper()] for visit in shown], np.int64)
        self.visits.append(Trials(period, arms, codes, np.ones(count, np.int64), converted.astype(np.int64)))

    def convert(self) -> None:
        """Sends the conversions whose time has come."""
        time_ms = now_ms()
        self._pending.sort(key=itemgetter("time"))
        while due := bisect_right(self._pending, time_ms, hi=min(BATCH, len(self._pending)), key=itemgetter("time")):
            self._worker.post("conversions", self._pending[:due])
            del self._pending[:due]  # only now, so that a failure loses none

    def forget(self) -> None:
        """Drops the record of past batches, which would grow without end."""
        self.visits, self.rates = [], []
