"""From seeds and contexts to layouts, for each arm. Layouts are rows of picks; see `Search`."""

from collections.abc import Mapping

import numpy as np

from stream.arrays import Codes, Flags, Hashes, Ints, Singles
from stream.decide.bandit import Bandit
from stream.decide.contexts import Context, contexts_of
from stream.decide.search import ROUNDS, Allowed, Exclude, Search
from stream.decide.shipped import ShippedLayouts
from stream.errors import InputError
from stream.experiment.file import Layout, spell
from stream.hashing import GOLDEN_RATIO
from stream.records.snapshot import Snapshot

_BEST_RESTARTS = 512


class Chooser:
    """For one snapshot. It knows nothing of visitors, tokens or the share."""

    def __init__(self, snapshot: Snapshot, restarts: int | None, rounds: int) -> None:
        experiment, self._snapshot = snapshot.experiment, snapshot
        self.search = search = Search.of(experiment, snapshot.features)
        self.plan = search.plan(restarts, rounds)
        self.bandit = Bandit(snapshot, search, self.plan)
        self._control = search.picks_of(experiment.control_layout) if experiment.control_layout else None
        holdout = snapshot.served.holdout if snapshot.state == "running" else None
        self.holdout_below = int(holdout.share * 2**64) if holdout else 0
        self._holdout = search.picks_of(holdout.layout) if holdout and holdout.layout else None
        shipped = None if snapshot.paused else snapshot.shipped
        self._shipped = ShippedLayouts(shipped, snapshot, search) if shipped else None
        self.contexts = contexts_of(
            self._shipped.catalog if self._shipped else snapshot.catalog, tuple(experiment.context)
        )
        self._withdrawn = tuple(search.picks[each.slot][each.variant] for each in snapshot.withdrawn)
        self._avoid = self._withdrawn if self._shipped is None else ()  # see `_for_shipped`
        self.usual = search.allowed({}, self._avoid) if self._avoid else search.everything

    def allowed(self, exclude: Exclude | None) -> Allowed:
        return self.search.allowed(exclude, self._avoid) if exclude else self.usual

    def held_out(self, seeds: Hashes) -> Flags:
        return seeds * np.uint64(GOLDEN_RATIO) < np.uint64(self.holdout_below)

    @property
    def finds_local_best(self) -> bool:
        """Whether the bandit's search ends on a layout that no change in one slot would improve."""
        return self._shipped is None and self.plan.rounds >= ROUNDS

    def pick(self, seeds: Hashes, contexts: Codes, allowed: Allowed) -> Ints:
        """For the bandit or the holdout, as each seed has it."""
        picks = self.for_bandit(seeds, contexts, allowed, np.empty((len(seeds), len(self.search.slots)), np.int64))
        if self.holdout_below and (held := self.held_out(seeds)).any():
            picks[held] = self.for_holdout(seeds[held], contexts[held], allowed)
        return picks

    def for_bandit(self, seeds: Hashes, contexts: Codes, allowed: Allowed, picks: Ints) -> Ints:
        """It may fill and return `picks`."""
        if self._shipped is not None:
            return self._for_shipped(self._shipped, seeds, contexts, allowed)
        self.bandit.choose(seeds, contexts, allowed.state, allowed.known, picks)
        return picks

    def for_holdout(self, seeds: Hashes, contexts: Codes, allowed: Allowed) -> Ints:
        if self._holdout is None:
            return self.search.uniform(seeds, allowed)
        return self._nearest(self._holdout, seeds, contexts, allowed, informed=False)

    def for_control(self, seeds: Hashes, contexts: Codes, allowed: Allowed) -> Ints:
        assert self._control is not None  # there is no pause or share without one
        return self._nearest(self._control, seeds, contexts, allowed, informed=False)

    def completed(self, kept: list[int], seeds: Hashes, contexts: Codes, allowed: Allowed) -> Ints:
        """As many of these picks as are allowed together, and the bandit's choice in the other slots."""
        return self._favouring(kept, self.bandit.weights(seeds), seeds, contexts, allowed)

    def forced(self, force: Mapping[str, str], usual: Layout, contexts: Codes, exclude: Exclude | None) -> Ints:
        """These variants, even withdrawn ones. The other slots keep the `usual` ones, as far as the rules allow."""
        search = self.search
        if not isinstance(force, Mapping) or not all(isinstance(name, str) for name in (*force, *force.values())):
            raise InputError('force: give variants by slot, such as {"title": "urgent"}')
        self._snapshot.experiment.check_choices(force, "force")
        pinned = search.picks_of(usual | dict(force))
        others = {pick for slot in force for name, pick in search.picks[slot].items() if name != force[slot]}
        avoid = tuple(pick for pick in self._withdrawn if pick not in pinned)
        try:
            allowed = search.leaving_out(search.allowed(exclude or {}).excluded | others, avoid)
        except InputError:
            raise InputError(f"force: a forbid rule or `exclude` bans every layout with {spell(force)}") from None
        return self._favouring(pinned.tolist(), self._mean()[None], np.zeros(1, np.uint64), contexts, allowed)

    def best(self, context: Context | None) -> Ints:
        """See `Policy.best`."""
        search, weights, snapshot = self.search, self._mean(), self._snapshot
        contexts = self.contexts.many([context])[:, : len(snapshot.catalog.columns)].copy()
        if context is None:  # add each context's weights to the variants' own, in proportion to its traffic
            for place, key, column, _ in self.contexts.keys[: len(snapshot.experiment.context)]:
                contexts[0, place] = 0
                seen = snapshot.summary.context_seen.get(key, {})
                total = sum(seen.values()) or 1
                for value, code in column.codes.items():
                    in_context = weights[search.singles[search.context_rows[place] + code]]
                    weights[search.singles[0]] += seen.get(value, 0) / total * in_context
        return search.best_thoroughly(weights[None], contexts, _BEST_RESTARTS, search.allowed({}, self._withdrawn))

    def _mean(self) -> Singles:
        return self._snapshot.posterior.mean.astype(np.float32)

    def _for_shipped(self, shipped: ShippedLayouts, seeds: Hashes, contexts: Codes, allowed: Allowed) -> Ints:
        """Whoever ships a layout has chosen to serve all of it. An exclusion leads to no other withdrawn variant."""
        rules = shipped.rules_of(contexts)
        picks = shipped.picks.take(rules, axis=0)
        for rule in set(rules.tolist()) if allowed.excluded else ():
            pinned = shipped.picks[rule]
            if not allowed.excluded.isdisjoint(own := pinned.tolist()):
                rows = rules == rule if len(rules) > 1 else slice(None)
                others = self.search.leaving_out(
                    allowed.excluded, tuple(pick for pick in self._withdrawn if pick not in own)
                )
                picks[rows] = self._nearest(pinned, seeds[rows], contexts[rows], others, informed=True)
        return picks

    def _nearest(self, pinned: Ints, seeds: Hashes, contexts: Codes, allowed: Allowed, *, informed: bool) -> Ints:
        """A fixed layout that the rules allow, or as much of it as the exclusions do.

        The other slots get the best variants by posterior mean if `informed`. Otherwise they get random ones, since
        a holdout must not gain from what was learned.
        """
        if allowed.excluded.isdisjoint(own := pinned.tolist()):
            return pinned[None].repeat(len(seeds), axis=0)
        rows = (self._mean() * informed)[None].repeat(len(seeds), axis=0)
        if not informed:
            rows[np.arange(len(seeds))[:, None], self.search.singles[0][self.search.uniform(seeds, allowed)]] = 1
        return self._favouring(own, rows, seeds, contexts, allowed)

    def _favouring(self, picks: list[int], weights: Singles, seeds: Hashes, contexts: Codes, allowed: Allowed) -> Ints:
        # This bonus outweighs all the other weights together, so the search keeps every one of `picks` that it can.
        weights[:, self.search.singles[0][picks]] += 1 + 2 * np.abs(weights[0]).sum()
        return self.search.best(weights, seeds, contexts, allowed, self.plan)
