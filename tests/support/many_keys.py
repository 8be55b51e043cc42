"""Visitors with thirty context keys of all kinds, and the truth to hold a report against."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.special import ndtr, ndtri

from stream import Learner, Policy
from stream.analysis.analysis import analyse
from stream.events.arrays import Conversions, Impressions
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.goal import Goal
from stream.experiment.readings import number_readings, text_reading
from stream.experiment.shipping import Range
from stream.records.trials import Trials
from stream.simulate.worlds import page
from tests.support.tables import DAY_MS, START_MS

KINDS = {"listed": list("abcd"), "number": "number", "text": "text"}
KEYS = {f"{kind}{k}": declared for k in range(10) for kind, declared in KINDS.items()}
TEXTS = np.array([text_reading(f"t{rank}") for rank in range(50_000)], np.uint32)
SPLIT_KEY = "number1"
BASE, DAYS = ndtri(0.05), 14


class Case(NamedTuple):
    """`taste` is what a visitor's keys add to the second variant of the first slot, in probits."""

    taste: Callable[[dict], np.ndarray] = lambda keys: 0.0
    matter: tuple[str, ...] = ()
    lead: float = -0.2  # of that variant, for everyone. Later slots' variants differ by as much.
    value: bool = False
    bandit: bool = False  # whether the real learner and policy choose the layouts
    loyal: bool = False  # whether half of the trials are from people who come 70 times, each with a lasting propensity
    steered: bool = False  # whether nine in ten see the first slot's variant that suits them, as under a good bandit


def _a_little_of_each(keys):
    return 0.05 * sum(_standard(key, own) for key, own in keys.items())


def _standard(key, values):
    """From about -1 to 1."""
    if key.startswith("number"):
        return np.nan_to_num(np.log(values / 50)).clip(-2, 2)
    return np.array([1, -1, 0.5, -0.5])[values % 4]


def _listed(keys):
    return 0.44 * (keys["listed0"] == 1)  # a gain of 60% where the others lose 35%


def _large(keys):
    return 0.44 * (keys["number0"] >= 100)


CASES = {
    "Equal layouts": Case(lead=0),
    "Equal layouts, by the bandit": Case(lead=0, bandit=True),
    "Equal layouts, repeat visitors": Case(lead=0, loyal=True),
    "No key matters": Case(),
    "A listed value": Case(_listed, ("listed0",)),
    "A threshold": Case(_large, ("number0",)),
    "One text in thousands": Case(lambda keys: 0.7 * (keys["text0"] == 2), ("text0",)),
    "A gradual number": Case(lambda keys: 0.25 * _standard("number", keys["number0"]), ("number0",)),
    "Two keys": Case(lambda keys: _listed(keys) + _large(keys), ("listed0", "number0")),
    "No key matters, steered": Case(steered=True),
    "A threshold, steered": Case(_large, ("number0",), steered=True),
    "A threshold, by the bandit": Case(_large, ("number0",), bandit=True),
    "A threshold, for value": Case(lambda keys: 1.5 * _large(keys), ("number0",), value=True),
    "All keys a little": Case(_a_little_of_each, tuple(KEYS)),
}


class Site:
    """Two weeks of visitors. Numbers are log-normal around 50 with a tenth missing, and texts follow Zipf's law.

    Nine keys move the base rate. As under a bandit that has learned noise, the first slot's split depends on one.
    """

    def __init__(self, case, seed, count, slots=(2, 3, 2)):
        self.case, self.page, rng = case, page(*slots), np.random.default_rng(seed)
        self.page = replace(self.page, goal=Goal(value=case.value))
        self.keys = keys = {key: _drawn(key, rng, count) for key in KEYS}
        person = np.arange(count)  # their first trial
        if case.loyal:
            back = rng.random(count) < 0.5
            person[back] = rng.integers(count // 140, size=back.sum())
            keys.update({key: own[person] for key, own in keys.items()})
        self._base = BASE + 0.08 * sum(_standard(key, keys[key]) for key in list(KEYS)[:9])
        self.taste = case.taste(keys)
        self.layouts = rng.integers(1, np.add(slots, 1), (count, len(slots)), np.uint16)
        self.layouts[:, 0] = 1 + (rng.random(count) < 0.5 + 0.15 * _standard("number", keys[SPLIT_KEY]))
        if case.steered:
            self.layouts[:, 0] = 1 + (rng.random(count) < np.where(case.lead + self.taste > 0, 0.9, 0.1))
        self.layouts, self._visitors = self.layouts[person], None
        if case.loyal:
            self._base += (person < count // 140) * rng.normal(-0.7, 1, count)[person]
            self._visitors = rng.integers(1, 2**32, count, np.uint32)[person]
        self.converted = (rng.random(count) < self.rates(self.layouts)).astype(np.int64)
        self.values = self.converted * rng.lognormal(3, 1, count) if case.value else None
        if case.bandit:
            self._serve(rng)

    def _serve(self, rng):
        """With a new snapshot each day."""
        learner, trials, slots = Learner(self.experiment()), self.trials(), len(self.page.slots)
        ids, luck = rng.integers(2**64, size=len(trials), dtype=np.uint64), rng.random(len(trials))
        for rows in np.array_split(np.arange(len(trials)), DAYS):
            policy, day = Policy(learner.snapshot()), trials[rows]
            chosen = policy.choose(ids[rows], day.binned(policy.snapshot.catalog).codes)
            self.layouts[rows] = day.codes[:, :slots] = chosen[:, :slots]
            self.converted[rows] = won = (luck < self.rates(self.layouts))[rows]
            shown = Impressions(ids[rows], day.time_ms, day.codes, readings=day.readings)
            learner.add_decoded(shown, Conversions(ids[rows][won], day.time_ms[won]))
            learner.advance(int(day.time_ms[-1]))

    def rates(self, layouts):
        """For each visitor, of one layout or of a row of codes each."""
        layouts = np.atleast_2d(layouts)
        others = (layouts[:, 1:] > 1).sum(axis=1)
        return ndtr(self._base + self.case.lead * others + (layouts[:, 0] == 2) * (self.case.lead + self.taste))

    def experiment(self, keys=KEYS):
        return replace(self.page, context={key: KEYS[key] for key in keys})

    def trials(self, keys=KEYS):
        count, readings, codes = len(self.layouts), [], []
        for key in keys:
            if key.startswith("listed"):
                codes.append(self.keys[key] + 1)
            else:
                readings.append(TEXTS[self.keys[key]] if key.startswith("text") else number_readings(self.keys[key]))
                codes.append(readings[-1] != 0)
        codes = np.column_stack([self.layouts, *(each.astype(np.uint16) for each in codes)])
        time_ms = START_MS + np.arange(count) * (DAYS * DAY_MS) // count
        trials = Trials.counted(time_ms, codes, np.ones(count, np.int64), self.converted)
        trials = replace(trials, value=self.values, visitor=self._visitors)
        return replace(trials, readings=np.column_stack(readings) if readings else None)

    def catalog(self, keys=KEYS):
        """With the spellings that a learner would have."""
        catalog, names = Catalog.of(self.experiment(keys)), {int(TEXTS[rank]): f"t{rank}" for rank in range(50)}
        return catalog.with_bins(Column.with_bins(key, "text", list(names)).spelled(names) for key in keys)

    def report(self, keys=KEYS):
        return analyse(self.experiment(keys), self.catalog(keys), self.trials(keys))

    def rate_of(self, rules, visitors=slice(None)):
        """Of serving by rules, or one layout."""
        catalog = Catalog.of(self.page)
        if isinstance(rules, dict):
            return self.rates(catalog.encode(rules))[visitors].mean()
        served = np.zeros_like(self.layouts)
        for rule in reversed(rules):
            rows = np.all([np.ones(len(served), bool), *map(self._matches, rule.context.items())], axis=0)
            served[rows] = catalog.encode(rule.layout)
        return self.rates(served)[visitors].mean()

    def best_rate(self):
        """Of serving each visitor their own best."""
        return np.max([self.rates([first, *[1] * (len(self.page.slots) - 1)]) for first in (1, 2)], axis=0).mean()

    def _matches(self, condition):
        key, wanted = condition
        values = self.keys[key]
        if wanted is None:
            return np.isnan(values)
        if isinstance(wanted, Range):
            return (values >= (wanted.at_least or 0)) & (values < (wanted.below or np.inf))
        return TEXTS[values] == text_reading(wanted) if key.startswith("text") else values == "abcd".index(wanted)


def _drawn(key, rng, count):
    if key.startswith("listed"):
        return rng.integers(4, size=count, dtype=np.uint8)
    if key.startswith("text"):
        return ((rng.zipf(1.3, count) - 1) % len(TEXTS)).astype(np.uint16)
    return np.where(rng.random(count) < 0.1, np.nan, (50 * rng.lognormal(0, 1, count)).round(2) + 0.01)
