"""Ways of choosing layouts: the product's own learner and policy, and the baselines."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import msgspec
import numpy as np

from stream.arrays import Codes, Flags, Floats, Ints
from stream.decide.policy import Policy
from stream.events.arrays import Conversions, Impressions
from stream.experiment.file import Layout, ModelSettings
from stream.learn.learner import Learner
from stream.simulate.worlds import World


class Visits(NamedTuple):
    """Visitor k saw `shown[k % len(shown)]`."""

    shown: Codes
    converted: Flags
    time_ms: Ints
    delay_ms: Ints  # for each conversion
    now_ms: int

    def by_row(self) -> tuple[Floats, Floats]:
        """Conversions and failures for each row of `shown`."""
        rows = np.arange(len(self.converted)) % len(self.shown)
        conversions = np.bincount(rows, self.converted).astype(np.float64)
        return conversions, np.bincount(rows) - conversions


class Player(Protocol):
    def choose(self, contexts: Codes) -> Codes:
        """A layout in each context."""

    def learn(self, visits: Visits) -> None: ...


Entrant: TypeAlias = Callable[[World, np.random.Generator], Player]


class Product:
    """Events go through the real join, and decisions come from its snapshots."""

    def __init__(
        self, world: World, rng: np.random.Generator, model: ModelSettings | None = None, context: bool = True
    ) -> None:
        given = world.experiment
        experiment = msgspec.structs.replace(
            given, model=model or given.model, context=given.context if context else {}
        )
        self._rng = rng
        self._learner = Learner(experiment)
        self._columns = len(self._learner.catalog.columns)  # context keys come last
        self._policy = Policy(self._learner.snapshot())
        self._coming = Conversions(np.zeros(0, np.uint64), np.zeros(0, np.int64))

    def choose(self, contexts: Codes) -> Codes:
        seeds = self._rng.integers(2**64, size=len(contexts), dtype=np.uint64)
        return np.hstack([self._policy.choose(seeds, contexts[:, : self._columns]), contexts[:, self._columns :]])

    def learn(self, visits: Visits) -> None:
        keys = self._rng.integers(2**64, size=len(visits.time_ms), dtype=np.uint64)
        codes = np.resize(visits.shown[:, : self._columns], (len(keys), self._columns))
        key = np.r_[self._coming.key, keys[visits.converted]]
        time_ms = np.r_[self._coming.time_ms, visits.time_ms[visits.converted] + visits.delay_ms]
        due = time_ms <= visits.now_ms
        self._coming = Conversions(key[~due], time_ms[~due])
        self._learner.add_decoded(Impressions(keys, visits.time_ms, codes), Conversions(key[due], time_ms[due]))
        self._learner.advance(visits.now_ms)
        self._policy = Policy(self._learner.snapshot())

    def best(self) -> Layout:
        return self._policy.best()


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
