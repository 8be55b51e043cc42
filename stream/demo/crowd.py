"""Simulated visitors. They use the worker's HTTP routes, as a site would, and some send events a little later."""

import time
from bisect import bisect_right
from collections import Counter
from operator import itemgetter
from typing import Any

import numpy as np

from stream.arrays import Codes, Floats
from stream.demo.caller import Caller
from stream.experiment.arm import Arm
from stream.kafka.probe import now_ms
from stream.records.trials import PERIOD_MS, Trials
from stream.simulate.contexts import drawn_contexts
from stream.simulate.responses import Responses, react
from stream.simulate.worlds import World

BATCH = 250  # the most that should arrive at once
_MEAN_DELAY, _LONGEST_DELAY = 0.15, 0.9  # as shares of the window
_SOONER = 0.2  # the delay of any other event, as a share of the conversion's


class Pace:
    """Turns a rate into batches of visitors, by the clock."""

    def __init__(self) -> None:
        self.owed, self._then = 0.0, time.monotonic()

    def due(self, per_second: float) -> int:
        """At most a second's worth is ever owed, so there is no stampede after an outage."""
        now = time.monotonic()
        self.owed, self._then = min(self.owed + (now - self._then) * per_second, max(per_second, 1)), now
        count = min(int(self.owed), BATCH)
        self.owed -= count
        return count


class Crowd:
    def __init__(self, worker: Caller, world: World, seed: int) -> None:
        self.visitors = self.conversions = 0
        self.value = 0.0  # of all orders, if they have one
        self.by_metric: Counter[str] = Counter()  # visitors who sent each signal and other metric
        self.visits: list[Trials] = []  # by batch. Each second is tallied as an hour, so that reports show change
        self.rates: list[float] = []  # the true rate of what each batch saw
        self.rewards: list[float] = []  # likewise, the true value for each visitor
        self.world = world  # may be replaced between batches
        self._worker, self._seed = worker, seed
        self._rng = np.random.default_rng([seed, 1])
        self._lost = self._random_loses = 0.0
        self._pending: list[dict[str, Any]] = []
        self._started_ms = now_ms()

    @property
    def regret(self) -> float:
        return self._lost / self._random_loses if self._random_loses > 1e-9 else 0.0

    def arrive(self, count: int) -> None:
        world, experiment, catalog = self.world, self.world.experiment, self.world.features.catalog
        arrivals = world.arrivals(self._rng, count)
        asked = []
        for number, context in enumerate(drawn_contexts(catalog, world.contexts[arrivals], self._rng), self.visitors):
            asked.append({"experiment": experiment.name, "visitor": f"{self._seed}-{number}", "context": context})
        shown = [visit | answer for visit, answer in zip(asked, self._worker.post_each("decide", asked), strict=True)]
        time_ms = now_ms()
        self._worker.post("impressions", [visit | {"time": time_ms} for visit in shown])

        codes = np.array([catalog.encode(visit["layout"], visit["context"]) for visit in shown])
        responses = react(world, self._rng, arrivals, codes)
        values = responses.values.round(2) if experiment.goal.value else None
        self._schedule(shown, responses, values, time_ms)

        self.visitors += count
        self.conversions += int(responses.converted.sum())
        self.value += 0.0 if values is None else float(values.sum())
        self.by_metric.update({name: int(sent.sum()) for name, sent in responses.events.items()})
        self._lost += responses.lost
        self._random_loses += responses.lost_at_random
        self.rates.append(float(responses.rates.mean()))
        self.rewards.append(float(world.rewards(codes).mean()))
        self.visits.append(self._trials(shown, codes, responses, values, time_ms))

    def convert(self) -> None:
        """Sends the conversions whose time has come."""
        time_ms = now_ms()
        self._pending.sort(key=itemgetter("time"))
        while due := bisect_right(self._pending, time_ms, hi=min(BATCH, len(self._pending)), key=itemgetter("time")):
            self._worker.post("conversions", self._pending[:due])
            del self._pending[:due]  # only now, so that a failure loses none

    def forget(self, keep: int = 0) -> None:
        """Drops the record of all but the last `keep` batches, since it would grow without end."""
        for record in (self.visits, self.rates, self.rewards):
            del record[: max(len(record) - keep, 0)]

    def _schedule(self, shown: list[dict[str, Any]], responses: Responses, values: Floats | None, time_ms: int) -> None:
        """Signals and other metrics come sooner than the same visitor's conversion."""
        experiment = self.world.experiment
        goal = experiment.goal.metric
        shares = np.minimum(self._rng.exponential(_MEAN_DELAY, len(shown)), _LONGEST_DELAY)
        for number, (metric, sent) in enumerate({goal: responses.converted, **responses.events}.items()):
            for index in np.flatnonzero(sent):
                visit = shown[index]
                delay_ms = int(experiment.window_ms * shares[index] * (1 if metric == goal else _SOONER))
                event = {"impression": visit["id"], "visitor": visit["visitor"], "time": time_ms + delay_ms}
                event["id"] = f"{visit['id']}-{number}"
                if metric:
                    event["metric"] = metric
                if metric == goal and values is not None:
                    event["value"] = float(values[index])
                self._pending.append(event)

    def _trials(
        self, shown: list[dict[str, Any]], codes: Codes, responses: Responses, values: Floats | None, time_ms: int
    ) -> Trials:
        count, catalog = len(shown), self.world.features.catalog
        metrics = catalog.metrics
        readings = [key.readings_of([visit["context"][key.name] for visit in shown]) for key in catalog.bins]
        period = np.full(count, (self._started_ms // PERIOD_MS + (time_ms - self._started_ms) // 1000) * PERIOD_MS)
        arms = np.array([Arm.__members__.get(visit["arm"].upper(), Arm.NONE) for visit in shown], np.int64)
        happened = np.zeros(count, np.uint32)
        for bit, name in enumerate(metrics):  # the goal's metric is among them if it has a guardrail
            happened[responses.events.get(name, responses.converted)] |= 1 << bit
        return Trials(
            *(period, arms, codes, np.ones(count, np.int64), responses.converted.astype(np.int64)),
            value=values,
            metrics=happened,
            observed=np.full(count, 2 ** len(metrics) - 1, np.uint32),
            readings=np.column_stack(readings) if readings else None,
        )
