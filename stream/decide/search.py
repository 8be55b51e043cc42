"""Finding the best allowed layout for given weights."""

from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np

from stream.arrays import Codes, Hashes, Ints, Singles
from stream.decide import climb
from stream.decide.climb import Plan
from stream.decide.rules import RuleTables
from stream.errors import InputError, suggest
from stream.experiment.features import Features
from stream.experiment.file import Experiment, Layout

RESTARTS = 16
ENOUGH = 4  # by default, climbing stops once this many climbs agree on the best
ROUNDS = 8
_FIND_ALLOWED_STEPS = 20_000  # of backtracking, before saying that the rules leave no layout

Exclude: TypeAlias = Mapping[str, Sequence[str]]
_Slots: TypeAlias = tuple[tuple[str, tuple[str, ...]], ...]
_Rules: TypeAlias = tuple[tuple[tuple[str, str], ...], ...]


class Allowed(NamedTuple):
    """What rules and one request's exclusions leave."""

    state: Ints  # see `climb`
    known: Ints  # one allowed layout, to fall back on
    excluded: frozenset[int]  # the request's picks


class Search:
    """The tables for one revision of an experiment. A "pick" is a variant's number among those served.

    Slots and variants are taken in the order of their names, so that the order in the file changes nothing.
    """

    @staticmethod
    def of(experiment: Experiment, features: Features) -> "Search":
        """Raises InputError if the rules leave no layout."""
        slots = tuple((slot, tuple(sorted(names))) for slot, names in sorted(experiment.slots.items()))
        return _search(features, slots, tuple(sorted({tuple(sorted(rule.items())) for rule in experiment.forbid})))

    def __init__(self, features: Features, slots: _Slots, rules: _Rules) -> None:
        columns = features.catalog.columns
        places = {column.name: index for index, column in enumerate(columns)}
        self.slots = [slot for slot, _ in slots]
        self.variants = [name for _, names in slots for name in names]
        self._bounds = np.array([0, *accumulate(len(names) for _, names in slots)])
        self.picks = {
            slot: {name: first + k for k, name in enumerate(names)}
            for (slot, names), first in zip(slots, self._bounds.tolist(), strict=False)
        }
        self._columns = np.array([places[slot] for slot in self.slots])
        self._codes = np.array([columns[places[s]].values.index(n) + 1 for s, names in slots for n in names], np.uint16)
        self._index_weights(features)
        self._forbidden = [{self.picks[slot][name] for slot, name in rule} for rule in rules]
        self._rules = RuleTables(list(map(sorted, self._forbidden)), self._bounds)
        self._without = lru_cache(maxsize=64)(self._leave_out_avoiding)
        self.everything = self._leave_out(frozenset())

    def allowed(self, exclude: Exclude, avoid: tuple[int, ...] = ()) -> Allowed:
        """Raises InputError if `exclude` names something unknown, or leaves no layout.

        The picks in `avoid` are left out too, except for any without which there would be no layout.
        """
        if not isinstance(exclude, dict | Mapping):
            raise InputError('exclude: list variants by slot, such as {"image": ["people"]}')
        picks = set()
        for slot, names in exclude.items():
            if isinstance(names, str):
                names = [names]
            known = self._ever_served.get(slot)
            if known is None:
                raise InputError(f"exclude: {slot!r:.60} is not a slot; {suggest(str(slot), self.slots)}")
            for name in names:
                if name in self.picks.get(slot, ()):
                    picks.add(self.picks[slot][name])
                elif name not in known:  # a retired name is no error: the site may be older than the experiment
                    hint = suggest(str(name), self.picks.get(slot, known))
                    raise InputError(f"exclude.{slot}: {name!r:.60} is not a variant; {hint}")
        return self._without(frozenset(picks), avoid)

    def leaving_out(self, picks: frozenset[int], avoid: tuple[int, ...]) -> Allowed:
        """As `allowed`, for variants that are picks already."""
        return self._without(picks, avoid)

    def is_forbidden(self, picks: Set[int]) -> bool:
        return any(rule <= picks for rule in self._forbidden)

    def best(self, weights: Singles, seeds: Hashes, contexts: Codes, allowed: Allowed, plan: Plan) -> Ints:
        """Picks for each row of weights. The arrays must be contiguous and fit the catalog."""
        out = np.empty((len(seeds), len(self.slots)), np.int64)
        climb.search(plan, weights, seeds, contexts, allowed.state, allowed.known, out)
        return out

    def plan(self, restarts: int | None, rounds: int) -> Plan:
        """A small page is searched exactly, unless it has no rules and a number of `restarts` is asked for."""
        rules = self._rules
        if rules.exact and (restarts is None or len(rules.groups)):
            groups, restarts, enough = np.ones((1, len(self.slots)), np.int64), 0, 0
        else:
            groups, restarts, enough = (
                rules.groups,
                (restarts or RESTARTS) * rules.effort,
                (restarts or ENOUGH) * rules.effort,
            )
        tables = self._bounds, rules.links, groups, self.singles, self.context_rows, self._pairs, self._scratch
        return Plan(*tables, int(restarts), int(enough), int(rounds))

    def cost_ns(self) -> float:
        """Roughly how long one search takes by default, fitted to measurements. It is the same on every machine."""
        variants, slots, pairs = len(self.variants), len(self.slots), len(self._pairs)
        if self._rules.exact:
            return 100 + 1.5 * pairs + 2.5 * variants * slots**2
        return 1.2 * pairs + self._rules.effort * (1_000 + 6 * variants * slots) + 2_000 * len(self._rules.groups)

    def best_thoroughly(self, weights: Singles, contexts: Codes, restarts: int, allowed: Allowed | None = None) -> Ints:
        """As `best`, but with no early stop and more rounds: for reports, where time matters less."""
        seeds, effort = np.arange(len(weights), dtype=np.uint64), None if self._rules.exact else restarts
        return self.best(weights, seeds, contexts, allowed or self.everything, self.plan(effort, 4 * ROUNDS))

    def uniform(self, seeds: Hashes, allowed: Allowed) -> Ints:
        out = np.empty((len(seeds), len(self.slots)), np.int64)
        climb.uniform(seeds, self._bounds, self._rules.links, allowed.state, allowed.known, out)
        return out

    def picks_of(self, layout: Layout) -> Ints:
        return np.array([self.picks[slot][layout[slot]] for slot in self.slots])

    def codes(self, picks: Ints, contexts: Codes) -> Codes:
        """Rows of the catalog: these layouts in these contexts."""
        rows = contexts * (self.context_rows >= 0)
        rows[:, self._columns] = self._codes[picks]
        return rows

    def checked(self, contexts: Codes | None, rows: int) -> Codes:
        """The context codes as the kernels need them. The kernels check no bounds."""
        if contexts is None:
            return np.zeros((rows, len(self.context_rows)), np.uint16)
        contexts = np.ascontiguousarray(contexts, np.uint16)
        if contexts.shape != (rows, len(self._sizes)) or (contexts > self._sizes).any():
            raise InputError("context codes: give one row of the catalog's codes for each layout wanted")
        return contexts

    def _index_weights(self, features: Features) -> None:
        """`singles[0]` has each pick's own weight; `singles[context_rows[column] + code]` its weight in a context."""
        columns = features.catalog.columns
        self._sizes = np.array([len(column.values) for column in columns], np.uint16)
        self._ever_served = {column.name: column.values for column in columns if column.is_slot}
        # The weight of codes i and j of columns a and b, counted from 0, is at
        # first[a, b] + i * stride[a, b] + j * stride[b, a]. Column -1 stands for none, as in `Features.terms`.
        first, stride = np.zeros((2, len(columns), len(columns) + 1), np.int64)
        for start, a, b, width in features.terms[1:].tolist():
            first[a, b], stride[a, b] = start, width
            if b >= 0:
                first[b, a], stride[b, a] = start, 1
        column, code = np.repeat(self._columns, np.diff(self._bounds)), self._codes.astype(np.int64) - 1

        singles = [first[column, -1] + code]
        self.context_rows = np.full(len(columns), -1)
        for key, entry in enumerate(columns):
            if not entry.is_slot:
                self.context_rows[key] = len(singles) - 1
                start = first[column, key] + code * stride[column, key]
                singles += [start + value * stride[key, column] for value in range(len(entry.values))]
        self.singles = np.array(singles, np.uint32)

        paired = len(column) if features.interactions else 0
        slot = np.repeat(np.arange(len(self.slots)), np.diff(self._bounds))[:paired]
        u, v = np.nonzero(slot[:, None] > slot)  # each pick with those of the slots before its own
        a, b = column[u], column[v]
        self._pairs = (first[a, b] + code[u] * stride[a, b] + code[v] * stride[b, a]).astype(np.uint32)
        self._scratch = np.zeros((paired, paired), np.float32)

    def _leave_out_avoiding(self, picks: frozenset[int], avoid: tuple[int, ...]) -> Allowed:
        if avoid:
            with suppress(InputError):
                return self._leave_out(picks.union(avoid))
        allowed = self._leave_out(picks)
        for pick in avoid:
            with suppress(InputError):
                allowed = self._leave_out(allowed.excluded | {pick})
        return allowed

    def _leave_out(self, picks: frozenset[int]) -> Allowed:
        state = self._rules.state.copy()
        state[list(picks)] = 1
        place = "exclude" if picks else "forbid"
        for slot, names in self.picks.items():
            if state[list(names.values())].all():
                raise InputError(f"{place}: no variant is left for slot {slot!r}; allow at least one")
        known = np.empty(len(self.slots), np.int64)
        if not climb.random_allowed(
            np.uint64(1), known, self._bounds, self._rules.links, state, 0, _FIND_ALLOWED_STEPS
        ):
            fix = "exclude fewer variants" if picks else "drop a rule"
            raise InputError(f"{place}: no layout was found that the forbid rules allow; {fix}")
        return Allowed(state, known, picks)


# Snapshots arrive every second, and their names and rules seldom change.
_search = lru_cache(maxsize=1024)(Search)


def best_layouts(
    experiment: Experiment,
    features: Features,
    weights: Singles,
    context_codes: Codes | None = None,
    *,
    restarts: int = 4 * RESTARTS,
) -> Codes:
    """For each row of `weights`, the best allowed layout that the search finds, as a row of the catalog."""
    weights = np.ascontiguousarray(np.atleast_2d(weights), np.float32)
    if weights.shape[1:] != (features.size,) or restarts < 1:
        raise InputError(f"weights: give rows of {features.size} weights, and at least one restart")
    search = Search.of(experiment, features)
    contexts = search.checked(context_codes, len(weights))
    return search.codes(search.best_thoroughly(weights, contexts, restarts), contexts)
