"""Sending simulated visitors to a player, and counting what it loses."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from stream.arrays import Codes, Flags, Floats, Ints
from stream.simulate.players import Entrant, Events, Player, Visits
from stream.simulate.responses import react
from stream.simulate.worlds import World

_START_MS = 1_800_000_000_000
_GAP_MS = 3_600  # between visitors: a thousand an hour

Delay: TypeAlias = Callable[[np.random.Generator, Codes], Ints]
Track: TypeAlias = Callable[[Iterable[Any]], Iterable[Any]]  # wraps the steps of a long job, to show progress


class Traffic(NamedTuple):
    """Players learn after each batch. To save time batches grow, and their visitors share `draws` decisions."""

    visitors: int
    batch: int = 1_000
    growth: float = 0.04  # a batch is this share of the visitors so far, in whole first batches
    draws: int = 250
    stops: tuple[int, ...] = ()  # visitor counts at which a batch must end
    delay: Delay | None = None  # for each converting row; by default none
    shift: Callable[[int], float] | None = None  # added to every score, by visitors so far
    change: tuple[int, World] | None = None  # from this visitor on, another world; batches start small again
    signal_delay: Delay | None = None  # of signals and other metrics; a buyer's never come after the purchase


class Losses(NamedTuple):
    """Running totals of the expected reward lost to the best layout, at the end of each batch and at the start."""

    visitors: Ints
    lost: Floats
    random: Floats  # what uniformly random layouts would have lost

    def regret(self, start: int = 0, end: int | None = None) -> float:
        """Between two counts of visitors, as a share of random's loss."""
        span = [start, self.visitors[-1] if end is None else end]
        lost, random = (np.diff(np.interp(span, self.visitors, totals))[0] for totals in (self.lost, self.random))
        return float(lost / random) if random > 0 else 0.0


def play(entrant: Entrant, world: World, traffic: Traffic, seed: int) -> Losses:
    """For one seed, every entrant meets the same visitors with the same luck."""
    player = entrant(world, np.random.default_rng([seed, 1]))
    visitors, lost, random = np.array([(0, 0.0, 0.0), *batches(player, world, traffic, seed)]).T
    return Losses(visitors.astype(np.int64), lost.cumsum(), random.cumsum())


def batches(player: Player, world: World, traffic: Traffic, seed: int) -> Iterator[tuple[int, float, float]]:
    """After each batch: the visitors so far, what the player lost in it, and what random layouts would have."""
    rng, delay_rng = np.random.default_rng([seed, 2]), np.random.default_rng([seed, 3])
    stops = {traffic.visitors, *traffic.stops, *(traffic.change[:1] if traffic.change else ())}
    done = since = 0
    while done < traffic.visitors:
        if traffic.change and done == traffic.change[0]:
            since, world = traffic.change
        size = traffic.batch * max(1, int((done - since) * traffic.growth / traffic.batch))
        size = min(size, *(stop - done for stop in stops if stop > done))
        arrivals = world.arrivals(rng, min(size, traffic.draws))
        shown = player.choose(world.contexts[arrivals])
        shift = traffic.shift(done) if traffic.shift else 0.0
        responses = react(world, rng, arrivals, shown, visitors=size, shift=shift)
        converted = responses.converted
        delay_ms = _delays(traffic.delay, delay_rng, shown, converted)
        latest_ms = np.full(size, np.iinfo(np.int64).max)
        latest_ms[converted] = delay_ms
        events = {
            name: Events(sent, np.minimum(_delays(traffic.signal_delay, delay_rng, shown, sent), latest_ms[sent]))
            for name, sent in responses.events.items()
        }
        time_ms = _START_MS + _GAP_MS * np.arange(done, done + size)
        done += size
        player.learn(Visits(shown, converted, time_ms, delay_ms, _START_MS + _GAP_MS * done, responses.values, events))
        yield done, responses.lost, responses.lost_at_random


def _delays(delay: Delay | None, rng: np.random.Generator, shown: Codes, sent: Flags) -> Ints:
    rows = shown[np.flatnonzero(sent) % len(shown)]
    return delay(rng, rows) if delay else np.zeros(len(rows), np.int64)


class Average(msgspec.Struct, frozen=True):
    """Over several runs."""

    mean: float
    error: float | None  # the standard error; one run has none

    @classmethod
    def of(cls, values: list[float] | Floats) -> "Average":
        error = float(np.std(values, ddof=1) / len(values) ** 0.5) if len(values) > 1 else None
        return cls(float(np.mean(values)), error)

    def __str__(self) -> str:
        return f"{self.mean:.3f}" if self.error is None else f"{self.mean:.3f} ± {self.error:.3f}"
