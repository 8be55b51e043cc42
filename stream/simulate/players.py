"""Ways of choosing layouts: the product's own learner and policy, and the baselines."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeAlias

import msgspec
import numpy as np

from stream.arrays import Array, Codes, Flags, Floats, Hashes, Ints, Readings
from stream.decide.policy import Policy
from stream.events.arrays import Conversions, Impressions, metric_hashes
from stream.experiment.file import Layout, ModelSettings
from stream.experiment.goal import Goal
from stream.learn.learner import Learner
from stream.simulate.contexts import drawn_readings
from stream.simulate.worlds import World

_CONVERSION = np.dtype([("key", np.uint64), ("time_ms", np.int64), ("metric", np.uint64), ("value", np.float64)])


class Events(NamedTuple):
    """Of one metric."""

    sent: Flags  # for each visitor
    delay_ms: Ints  # for each that was sent


class Visits(NamedTuple):
    """Visitor k saw `shown[k % len(shown)]`."""

    shown: Codes
    converted: Flags
    time_ms: Ints
    delay_ms: Ints  # for each conversion
    now_ms: int
    values: Floats  # each visitor's reward
    events: dict[str, Events]  # of signals and other metrics

    def by_row(self) -> tuple[Floats, Floats]:
        """Conversions and failures for each row of `shown`."""
        rows = np.arange(len(self.converted)) % len(self.shown)
        conversions = np.bincount(rows, self.converted).astype(np.float64)
        return conversions, np.bincount(rows) - conversions


class Player(Protocol):
    def choose(self, contexts: Codes) -> Codes:
        """A layout in each context."""

    def learn(self, visits: Visits) -> None: ...


Entrant: TypeAlias = Callable[[World, np.random.Generator], Player]  # makes the player for one run


class Product:
    """Events go through the real join, and decisions come from its snapshots.

    `model` and `goal` replace the experiment's own. The world's events are all sent, whatever the goal heeds.
    """

    def __init__(
        self,
        world: World,
        rng: np.random.Generator,
        model: ModelSettings | None = None,
        context: bool = True,
        goal: Goal | None = None,
    ) -> None:
        given = world.experiment
        model, goal = model or given.model, goal or given.goal
        if model.preset == "paper":  # it cannot learn from signals
            goal = msgspec.structs.replace(goal, signals=())
        experiment = msgspec.structs.replace(given, model=model, context=given.context if context else {}, goal=goal)
        self.learner = Learner(experiment)
        self._world, self._rng = world, rng
        self._columns = len(self.learner.catalog.columns)  # context keys come last
        self._policy = Policy(self.learner.snapshot())
        self._coming = np.zeros(0, _CONVERSION)
        self._readings: Readings | None = None  # of the visitors for whom it last chose

    def choose(self, contexts: Codes) -> Codes:
        seeds = self._rng.integers(2**64, size=len(contexts), dtype=np.uint64)
        catalog = self._policy.snapshot.catalog
        self._readings = drawn_readings(self._world.features.catalog, contexts, self._rng) if catalog.bins else None
        layouts = self._policy.choose(seeds, catalog.binned(contexts, self._readings))
        slots = len(self._world.experiment.slots)
        return np.hstack([layouts[:, :slots], contexts[:, slots:]])

    def learn(self, visits: Visits) -> None:
        keys = self._rng.integers(2**64, size=len(visits.time_ms), dtype=np.uint64)
        codes = np.resize(visits.shown[:, : self._columns], (len(keys), self._columns))
        coming = np.concatenate([self._coming, *self._conversions(keys, visits)])
        is_due = coming["time_ms"] <= visits.now_ms
        self._coming = coming[~is_due]
        key, time_ms, metric, value = (coming[field][is_due] for field in _CONVERSION.names or ())
        due = Conversions(key, time_ms, metric=metric, value=value)
        readings = None if self._readings is None else np.resize(self._readings, (len(keys), self._readings.shape[1]))
        codes[:, self.learner.catalog.binned_places] = 1
        self.learner.add_decoded(Impressions(keys, visits.time_ms, codes, readings=readings), due)
        self.learner.advance(visits.now_ms)
        self._policy = Policy(self.learner.snapshot())

    def best(self) -> Layout:
        return self._policy.best()

    def _conversions(self, keys: Hashes, visits: Visits) -> Iterator[Array]:
        goal = self._world.experiment.goal.metric
        for metric, (sent, delay_ms) in {**visits.events, goal: Events(visits.converted, visits.delay_ms)}.items():
            rows = np.empty(len(delay_ms), _CONVERSION)
            rows["key"], rows["time_ms"] = keys[sent], visits.time_ms[sent] + delay_ms
            rows["metric"] = metric_hashes([metric])
            rows["value"] = visits.values[sent] if metric == goal and self._world.orders is not None else np.nan
            yield rows


class PerSlot:
    """One Beta-Bernoulli Thompson bandit for each slot: the paper's D-MABs. It knows no rules and no context."""

    def __init__(self, world: World, rng: np.random.Generator) -> None:
        self._rng = rng
        self._counts = [np.ones((2, len(names))) for names in world.experiment.slots.values()]

    def choose(self, contexts: Codes) -> Codes:
        codes = contexts.copy()
        for slot, (wins, losses) in enumerate(self._counts):
            codes[:, slot] = 1 + self._rng.beta(wins, losses, (len(codes), len(wins))).argmax(axis=1)
        return codes

    def learn(self, visits: Visits) -> None:
        outcomes = visits.by_row()
        for slot, counts in enumerate(self._counts):
            counts += [np.bincount(visits.shown[:, slot] - 1, side, counts.shape[1]) for side in outcomes]


class PerLayout:
    """One Beta-Bernoulli Thompson bandit with an arm for each layout: the paper's Nᴰ-MAB. It knows no context."""

    def __init__(self, world: World, rng: np.random.Generator) -> None:
        self._rng, self._layouts = rng, world.layouts
        self._counts = np.ones((2, len(world.layouts)))
        self._arms: Ints = np.zeros(0, np.int64)

    def choose(self, contexts: Codes) -> Codes:
        wins, losses = self._counts
        self._arms = self._rng.beta(wins, losses, (len(contexts), len(wins))).argmax(axis=1)
        codes: Codes = self._layouts[self._arms] + contexts
        return codes

    def learn(self, visits: Visits) -> None:
        self._counts += [np.bincount(self._arms, side, len(self._layouts)) for side in visits.by_row()]


class Uniform:
    def __init__(self, world: World, rng: np.random.Generator) -> None:
        self._world, self._rng = world, rng

    def choose(self, contexts: Codes) -> Codes:
        return self._world.random_layouts(self._rng, contexts)

    def learn(self, visits: Visits) -> None:
        """It learns nothing."""
