"""Which layout a visitor sees."""

import os
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Literal, TypeAlias
from uuid import UUID

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from stream.arrays import Codes, Flags, Hashes, Ints, Singles
from stream.decide.contexts import Context, Contexts
from stream.decide.control_traffic import ControlVisitors
from stream.decide.draw import Draws
from stream.decide.propensity import Propensities
from stream.decide.search import ROUNDS, Allowed, Exclude, Search
from stream.decide.shipped import ShippedLayouts
from stream.errors import InputError
from stream.events.ids import PLACEHOLDERS, canonical
from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.experiment.file import Experiment, Holdout, Layout
from stream.hashing import GOLDEN_RATIO
from stream.records.posterior import Posterior
from stream.records.snapshot import Origin, Snapshot
from stream.records.withdrawals import ControlTraffic

Arm: TypeAlias = Literal["bandit", "holdout"]
Key: TypeAlias = str | int | UUID  # a visitor or an id; `events.ids` says which spellings are the same

_CHUNK_WEIGHTS = 1 << 16  # drawn at a time, so that they stay in the processor's cache
_BEST_RESTARTS = 512
_KEYS = (str, int, UUID, np.integer)


class Decision(msgspec.Struct, omit_defaults=True, gc=False):
    id: str  # for the impression, and for conversions to name
    layout: Layout
    arm: Arm
    snapshot: int  # the sequence number of the snapshot that decided
    recorded: bool | None = None  # whether Kafka took the impression, if a client was asked to record one
    propensity: float | None = None  # the chance of this layout, if the experiment asks for it


class Policy:
    """Decides from one snapshot, and may be shared by threads. Raises InputError if the rules leave no layout.

    A decision climbs from `restarts` random layouts, each time passing over the slots at most `rounds` times.
    By default it climbs until 4 climbs agree or 16 are made; a small page is searched exactly, which is as quick.
    """

    def __init__(self, snapshot: Snapshot, *, restarts: int | None = None, rounds: int = ROUNDS) -> None:
        if (restarts is not None and restarts < 1) or rounds < 1:
            raise InputError("restarts and rounds: must be at least 1")
        if not isinstance(snapshot, Snapshot):
            raise InputError("snapshot: give a Snapshot, such as learner.snapshot()")
        experiment = snapshot.experiment
        self.snapshot = snapshot
        self._search = Search.of(experiment, snapshot.features)
        self._plan = self._search.plan(restarts, rounds)
        self._draws = Draws(snapshot.posterior, snapshot.features)
        self._sequence = snapshot.sequence
        self._salt = xxh3_64_intdigest(experiment.name.encode())
        self._layout = self._search.namer(tuple(experiment.slots))
        self._contexts = Contexts(snapshot.catalog)
        holdout = snapshot.served.holdout if snapshot.shipped is None else None
        self._holdout_below = int(holdout.share * 2**64) if holdout else 0
        self._holdout = self._search.picks_of(holdout.layout) if holdout and holdout.layout else None
        self._shipped = ShippedLayouts(snapshot.shipped, snapshot, self._search) if snapshot.shipped else None
        self._withdrawn = tuple(self._search.picks[each.slot][each.variant] for each in snapshot.withdrawn)
        self._avoid = self._withdrawn if self._shipped is None else ()  # see `_for_shipped`
        self._usual = self._search.allowed({}, self._avoid) if self._avoid else self._search.everything
        self._control_visitors = None
        if snapshot.control_traffic != ControlTraffic() and experiment.control_layout:
            self._control_visitors = ControlVisitors(snapshot.control_traffic, experiment, self._search)
        self._propensities = None
        if experiment.propensities:
            self._propensities = Propensities(snapshot, self._draws, self._search.cost_ns())

    def decide(
        self,
        visitor: Key | None = None,
        context: Context | None = None,
        exclude: Exclude | None = None,
        id: Key | None = None,
    ) -> Decision:
        """The same visitor, or without one the same `id`, gets the same layout from the same snapshot."""
        id = None if id is None else _text(id, "id")
        if id is None or id in PLACEHOLDERS:
            id = os.urandom(16).hex()
        seeds = np.empty(1, np.uint64)
        seeds[0] = seed = self._seed(visitor, id)
        contexts = self._contexts.one(context) if context else self._contexts.none
        allowed = self._search.allowed(exclude, self._avoid) if exclude else self._usual
        held = self._holdout_below and seed * GOLDEN_RATIO % 2**64 < self._holdout_below
        picks = (self._for_holdout if held else self._for_bandit)(seeds, contexts, allowed)
        decision = Decision(id, self._layout(picks.tobytes()).copy(), "holdout" if held else "bandit", self._sequence)
        if self._propensities is not None:
            decision.propensity = self._propensities.of(picks, contexts, allowed, self._pick)
        return decision

    def decide_many(
        self,
        visitors: Sequence[Key | None],
        contexts: Sequence[Context | None] | None = None,
        exclude: Exclude | None = None,
    ) -> list[Decision]:
        """What `decide` gives each visitor, in less time. `exclude` holds for all of them."""
        if isinstance(visitors, str):
            raise InputError("visitors: give a list; for one visitor, call decide")
        if contexts is not None and (isinstance(contexts, Mapping) or len(contexts) != len(visitors)):
            raise InputError("contexts: give a list with one context, or None, for each visitor")
        ids = os.urandom(16 * len(visitors)).hex(" ", 16).split()
        seeds = self.seeds(visitors, ids)
        codes = self._search.checked(None, len(ids)) if contexts is None else self._contexts.many(contexts)
        allowed = self._search.allowed(exclude or {}, self._avoid)
        picks = self._pick(seeds, codes, allowed)
        as_bytes = picks.view(f"V{picks.itemsize * picks.shape[1]}").ravel().tolist()  # one for each row
        layouts = map(dict.copy, map(self._layout, as_bytes))
        arms: list[Arm] = ["holdout" if held else "bandit" for held in self.held_out(seeds).tolist()]
        decisions = list(map(Decision, ids, layouts, arms, repeat(self._sequence)))
        if self._propensities is not None:
            for decision, own, context in zip(decisions, picks, codes, strict=True):
                decision.propensity = self._propensities.of(own, context, allowed, self._pick)
        return decisions

    def choose(self, seeds: Hashes, context_codes: Codes | None = None) -> Codes:
        """Decisions as arrays: a seed stands for a visitor, and each row has the catalog's codes, context included."""
        seeds = np.ascontiguousarray(seeds, np.uint64)
        contexts = self._search.checked(context_codes, len(seeds))
        return self._search.codes(self._pick(seeds, contexts, self._usual), contexts)

    def seeds(self, visitors: Sequence[Key | None], ids: Sequence[str]) -> Hashes:
        """The seeds for which `choose` gives what `decide` gives these visitors and ids."""
        return np.array(list(map(self._seed, visitors, ids)), np.uint64)

    def held_out(self, seeds: Hashes) -> Flags:
        """Which of these seeds `choose` puts in the holdout."""
        return seeds * np.uint64(GOLDEN_RATIO) < np.uint64(self._holdout_below)

    def best(self, context: Context | None = None) -> Layout:
        """The best layout by posterior mean, of those still served; with no context, on average over those seen."""
        search, weights = self._search, self._mean()
        if context is None:  # add each context's weights to the variants' own, in proportion to its traffic
            for place, key, column in self._contexts.keys:
                seen = self.snapshot.summary.context_seen.get(key, {})
                total = sum(seen.values()) or 1
                for value, code in column.codes.items():
                    in_context = weights[search.singles[search.context_rows[place] + code]]
                    weights[search.singles[0]] += seen.get(value, 0) / total * in_context
        contexts = search.checked(None, 1) if context is None else self._contexts.many([context])
        allowed = search.allowed({}, self._withdrawn)
        return self._layout(search.best_thoroughly(weights[None], contexts, _BEST_RESTARTS, allowed).tobytes()).copy()

    def _seed(self, visitor: Key | None, id: str) -> int:
        """Visitors who are unknown, and so have a placeholder, must not all share one layout."""
        text = "" if visitor is None else canonical(visitor if type(visitor) is str else _text(visitor, "visitor"))
        return xxh3_64_intdigest((text or canonical(id)).encode("utf-8", "backslashreplace"), self._salt)

    def _mean(self) -> Singles:
        return self.snapshot.posterior.mean.astype(np.float32)

    def _pick(self, seeds: Hashes, contexts: Codes, allowed: Allowed, weights: Singles | None = None) -> Ints:
        """`weights` are the draws for these seeds, if they have been made already."""
        picks = np.empty((len(seeds), len(self._search.slots)), np.int64)
        size = max(1, _CHUNK_WEIGHTS // self.snapshot.features.size)
        for start in range(0, len(seeds), size):
            rows = slice(start, start + size)
            picks[rows] = self._for_bandit(
                seeds[rows], contexts[rows], allowed, None if weights is None else weights[rows]
            )
            if self._holdout_below and (held := self.held_out(seeds[rows])).any():
                picks[rows][held] = self._for_holdout(seeds[rows][held], contexts[rows][held], allowed)
        return picks

    def _for_bandit(self, seeds: Hashes, contexts: Codes, allowed: Allowed, weights: Singles | None = None) -> Ints:
        if self._shipped is not None:
            return self._for_shipped(self._shipped, seeds, contexts, allowed)
        weights = self._draws.weights(seeds) if weights is None else weights
        picks = self._search.best(weights, seeds, contexts, allowed, self._plan)
        if self._control_visitors is not None:
            self._control_visitors.swap(picks, seeds, allowed)
        return picks

    def _for_shipped(self, shipped: ShippedLayouts, seeds: Hashes, contexts: Codes, allowed: Allowed) -> Ints:
        """Whoever ships a layout has chosen to serve all of it. An exclusion leads to no other withdrawn variant."""
        rules = shipped.rules_of(contexts)
        picks = shipped.picks.take(rules, axis=0)
        for rule in set(rules.tolist()) if allowed.excluded else ():
            pinned = shipped.picks[rule]
            if not allowed.excluded.isdisjoint(own := pinned.tolist()):
                rows = rules == rule if len(rules) > 1 else slice(None)
                others = self._search.avoiding(allowed, tuple(pick for pick in self._withdrawn if pick not in own))
                picks[rows] = self._nearest(pinned, seeds[rows], contexts[rows], others, informed=True)
        return picks

    def _for_holdout(self, seeds: Hashes, contexts: Codes, allowed: Allowed) -> Ints:
        if self._holdout is None:
            return self._search.uniform(seeds, allowed)
        return self._nearest(self._holdout, seeds, contexts, allowed, informed=False)

    def _nearest(self, pinned: Ints, seeds: Hashes, contexts: Codes, allowed: Allowed, *, informed: bool) -> Ints:
        """A fixed layout, or as much of it as the exclusions allow.

        The other slots get the best variants by posterior mean if `informed`. Otherwise they get random ones, since
        a holdout must not gain from what was learned.
        """
        if allowed.excluded.isdisjoint(pinned.tolist()):
            return pinned[None].repeat(len(seeds), axis=0)
        own = self._search.singles[0]
        rows = (self._mean() * informed)[None].repeat(len(seeds), axis=0)
        if not informed:
            rows[np.arange(len(seeds))[:, None], own[self._search.uniform(seeds, allowed)]] = 1
        # This bonus outweighs all the other weights together, so the search keeps every pinned variant that it can.
        rows[:, own[pinned]] += 1 + 2 * np.abs(rows[0]).sum()
        return self._search.best(rows, seeds, contexts, allowed, self._plan)


def warm_up() -> None:
    """Compiles or loads every kernel that a decision can need, so that no visitor waits for that."""
    experiment = Experiment(
        name="warm", window="1s", control={"slot": "a"}, slots={"slot": ["a", "b"]}, holdout=Holdout(0.5)
    )
    catalog = Catalog.of(experiment)
    ones = np.ones(Features(catalog, experiment.model.interactions).size, np.float32)
    origin = Origin(name=experiment.name, sequence=0)
    snapshot = Snapshot(origin=origin, experiment=experiment, catalog=catalog, posterior=Posterior(ones, ones))
    for changes in ({"control_traffic": ControlTraffic(0.5)}, {"shipped": experiment.control}):
        Policy(msgspec.structs.replace(snapshot, **changes)).choose(np.arange(4, dtype=np.uint64))


def _text(value: object, place: str) -> str:
    if isinstance(value, bool) or not isinstance(value, _KEYS):
        raise InputError(f"{place}: must be text or an integer, not {type(value).__name__}")
    return str(value)
