"""Which layout a visitor sees."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import TypeAlias
from uuid import UUID

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from stream.arrays import Codes, Flags, Hashes, Ints, Singles
from stream.decide.contexts import Context, Contexts
from stream.decide.control_traffic import ControlVisitors
from stream.decide.decision import Arm, Decision, TokenStatus
from stream.decide.draw import Draws
from stream.decide.propensity import Propensities
from stream.decide.search import ROUNDS, Allowed, Exclude, Search
from stream.decide.shipped import ShippedLayouts
from stream.decide.tokens import Pin, Tokens
from stream.errors import InputError
from stream.events.ids import PLACEHOLDERS, canonical
from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.experiment.file import Experiment, Holdout, Layout, spell
from stream.experiment.revisions import share_in_force
from stream.hashing import GOLDEN_RATIO
from stream.records.posterior import Posterior
from stream.records.snapshot import Origin, Snapshot
from stream.records.withdrawals import ControlTraffic

__all__ = ["Decision", "Key", "Policy", "warm_up"]

Key: TypeAlias = str | int | UUID  # a visitor or an id; `events.ids` says which spellings are the same

_CHUNK_WEIGHTS = 1 << 16  # drawn at a time, so that they stay in the processor's cache
_BEST_RESTARTS = 512
_SHARE_MIXER = 0xD6E8FEB86659FD93  # not the holdout's, so that each share has a fair sample of both arms
_ARMS: tuple[Arm, ...] = ("bandit", "holdout", "off")
_KEYS = (str, int, UUID, np.integer)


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
        secret = snapshot.secret
        self._tokens = Tokens(secret, experiment.name, snapshot.sequence, self._search) if secret else None
        self._running = snapshot.state == "running"
        share = share_in_force(snapshot.state, experiment)
        self._share_below = int(share * 2**64) if share < 1 else None
        self._control = self._search.picks_of(experiment.control_layout) if experiment.control_layout else None
        holdout = snapshot.served.holdout if self._running else None
        self._holdout_below = int(holdout.share * 2**64) if holdout else 0
        self._holdout = self._search.picks_of(holdout.layout) if holdout and holdout.layout else None
        shipped = None if snapshot.paused else snapshot.shipped
        self._shipped = ShippedLayouts(shipped, snapshot, self._search) if shipped else None
        self._contexts = Contexts(self._shipped.catalog if self._shipped else snapshot.catalog)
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
        *,
        force: Mapping[str, str] | None = None,
        token: str | None = None,
    ) -> Decision:
        """The same visitor, or without one the same `id`, gets the same layout from the same snapshot.

        With the `token` of an earlier decision they get the same layout and arm from any snapshot that allows it.
        `force` names variants to show whatever would be chosen; nothing is learned from such a decision.
        """
        if force is not None and force != {}:
            return self._forced(force, self.decide(visitor, context, exclude, id, token=token), context, exclude)
        id = None if id is None else _text(id, "id")
        if id is None or id in PLACEHOLDERS:
            id = os.urandom(16).hex()
        who, tokens = _spelling(visitor), self._tokens
        seed = xxh3_64_intdigest(who or _spelling(id), self._salt)
        allowed = self._search.allowed(exclude, self._avoid) if exclude else self._usual
        status: TokenStatus | None = None
        ticket = None
        if token:
            ticket = tokens.read(token, who) if tokens else None
            status = "replaced" if ticket else "invalid"
            seed = ticket.seed if ticket and ticket.seed is not None else seed
        is_off = self._share_below is not None and seed * _SHARE_MIXER % 2**64 >= self._share_below
        may_pin = self._running and not is_off
        if may_pin and ticket and ticket.pin and self._allows(ticket.pin, allowed):
            arm, snapshot, picks, propensity = ticket.pin
            return Decision(id, self._layout(picks).copy(), arm, snapshot, None, propensity, token, "kept")

        seeds = np.empty(1, np.uint64)
        seeds[0] = seed
        contexts = self._contexts.one(context) if context else self._contexts.none
        if is_off:
            arm, chosen = "off", self._for_control(seeds, contexts, allowed)
        elif self._holdout_below and seed * GOLDEN_RATIO % 2**64 < self._holdout_below:
            arm, chosen = "holdout", self._for_holdout(seeds, contexts, allowed)
        else:
            arm, chosen = "bandit", self._for_bandit(seeds, contexts, allowed)
        picks, propensity = chosen.tobytes(), None
        if self._propensities is not None:
            propensity = 1.0 if is_off else self._propensities.of(chosen, contexts, allowed, self._pick)
        if tokens is None:
            token = None
        elif may_pin:
            token = tokens.pinning(arm, picks, propensity, who, seed)
        elif ticket:
            status = "overruled"
        else:
            token = tokens.blank(who, seed)
        return Decision(id, self._layout(picks).copy(), arm, self._sequence, None, propensity, token, status)

    def decide_many(
        self,
        visitors: Sequence[Key | None],
        contexts: Sequence[Context | None] | None = None,
        exclude: Exclude | None = None,
        *,
        force: Mapping[str, str] | None = None,
        tokens: Sequence[str | None] | None = None,
    ) -> list[Decision]:
        """What `decide` gives each visitor, in less time. `exclude` and `force` hold for all of them."""
        if isinstance(visitors, str):
            raise InputError("visitors: give a list; for one visitor, call decide")
        for name, given in (("context", contexts), ("token", tokens)):
            if given is not None and (isinstance(given, Mapping | str) or len(given) != len(visitors)):
                raise InputError(f"{name}s: give a list with one {name}, or None, for each visitor")
        if force is None and tokens is None:
            return self._decide_batch(visitors, contexts, exclude)
        # Those who keep their layout need no draw, so only the others gain from a batch.
        none = [None] * len(visitors)
        asked = list(
            zip(visitors, none if contexts is None else contexts, none if tokens is None else tokens, strict=True)
        )
        new = [] if force is not None else [(visitor, context) for visitor, context, token in asked if not token]
        batch = iter(self._decide_batch([visitor for visitor, _ in new], [context for _, context in new], exclude))
        return [
            self.decide(visitor, context, exclude, force=force, token=token) if token or not new else next(batch)
            for visitor, context, token in asked
        ]

    def choose(self, seeds: Hashes, context_codes: Codes | None = None) -> Codes:
        """Decisions as arrays, for visitors who take part: it heeds neither the share nor a pause.

        A seed stands for a visitor, and each row has the catalog's codes, context included.
        """
        seeds = np.ascontiguousarray(seeds, np.uint64)
        contexts = self._search.checked(context_codes, len(seeds))
        return self._search.codes(self._pick(seeds, contexts, self._usual), contexts)

    def seeds(self, visitors: Sequence[Key | None], ids: Sequence[str]) -> Hashes:
        """The seeds for which `choose` gives what `decide` gives these visitors and ids."""
        return np.array(self._seeds(map(_spelling, visitors), ids), np.uint64)

    def held_out(self, seeds: Hashes) -> Flags:
        """Which of these seeds `choose` puts in the holdout."""
        return seeds * np.uint64(GOLDEN_RATIO) < np.uint64(self._holdout_below)

    def best(self, context: Context | None = None) -> Layout:
        """The best layout by posterior mean, of those still served; with no context, on average over those seen."""
        search, weights = self._search, self._mean()
        if context is None:  # add each context's weights to the variants' own, in proportion to its traffic
            for place, key, column in self._contexts.keys[: len(self.snapshot.catalog.context_columns)]:
                seen = self.snapshot.summary.context_seen.get(key, {})
                total = sum(seen.values()) or 1
                for value, code in column.codes.items():
                    in_context = weights[search.singles[search.context_rows[place] + code]]
                    weights[search.singles[0]] += seen.get(value, 0) / total * in_context
        contexts = search.checked(None, 1) if context is None else self._contexts.many([context])
        allowed = search.allowed({}, self._withdrawn)
        return self._layout(search.best_thoroughly(weights[None], contexts, _BEST_RESTARTS, allowed).tobytes()).copy()

    def _seeds(self, spellings: Iterable[bytes], ids: Sequence[str]) -> list[int]:
        """Visitors who are unknown, and so have a placeholder, must not all share one layout."""
        return [xxh3_64_intdigest(who or _spelling(id), self._salt) for who, id in zip(spellings, ids, strict=True)]

    def _decide_batch(
        self, visitors: Sequence[Key | None], contexts: Sequence[Context | None] | None, exclude: Exclude | None
    ) -> list[Decision]:
        ids, spellings = os.urandom(16 * len(visitors)).hex(" ", 16).split(), list(map(_spelling, visitors))
        seeds = np.array(own_seeds := self._seeds(spellings, ids), np.uint64)
        codes = self._search.checked(None, len(ids)) if contexts is None else self._contexts.many(contexts)
        allowed = self._search.allowed(exclude or {}, self._avoid)
        arm_codes = self.held_out(seeds).astype(np.int8)
        if self._share_below is None:
            picks = self._pick(seeds, codes, allowed)
        else:
            off = seeds * np.uint64(_SHARE_MIXER) >= np.uint64(self._share_below)
            picks, arm_codes[off] = self._for_control(seeds, codes, allowed), _ARMS.index("off")
            picks[~off] = self._pick(seeds[~off], codes[~off], allowed)
        rows = picks.view(f"V{picks.itemsize * picks.shape[1]}").ravel().tolist()  # as bytes
        layouts, arms = map(dict.copy, map(self._layout, rows)), list(map(_ARMS.__getitem__, arm_codes.tolist()))
        propensities: list[float | None] = [None] * len(ids)
        if self._propensities is not None:
            propensities = [
                1.0 if arm == "off" else self._propensities.of(own, context, allowed, self._pick)
                for arm, own, context in zip(arms, picks, codes, strict=True)
            ]
        issued: Iterable[str | None] = repeat(None)
        if tokens := self._tokens:
            issued = (
                tokens.pinning(arm, row, chance, who, seed)
                if self._running and arm != "off"
                else tokens.blank(who, seed)
                for arm, row, chance, who, seed in zip(arms, rows, propensities, spellings, own_seeds, strict=True)
            )
        return list(map(Decision, ids, layouts, arms, repeat(self._sequence), repeat(None), propensities, issued))

    def _allows(self, pin: Pin, allowed: Allowed) -> bool:
        """The rules were checked as the token was read."""
        return not allowed.excluded or allowed.excluded.isdisjoint(memoryview(pin.picks).cast("q"))

    def _forced(
        self, force: Mapping[str, str], usual: Decision, context: Context | None, exclude: Exclude | None
    ) -> Decision:
        """The other slots keep what the visitor would see, as far as the rules allow. The token stays the usual one."""
        search, experiment = self._search, self.snapshot.experiment
        if not isinstance(force, Mapping):
            raise InputError('force: give variants by slot, such as {"title": "urgent"}')
        experiment.check_choices(force, "force")
        pinned = search.picks_of(usual.layout | dict(force))
        others = {pick for slot in force for name, pick in search.picks[slot].items() if name != force[slot]}
        avoid = tuple(pick for pick in self._withdrawn if pick not in pinned)
        try:
            allowed = search.leaving_out(search.allowed(exclude or {}).excluded | others, avoid)
        except InputError:
            raise InputError(f"force: a forbid rule or `exclude` bans every layout with {spell(force)}") from None
        contexts = self._contexts.one(context) if context else self._contexts.none
        picks = self._nearest(pinned, np.zeros(1, np.uint64), contexts, allowed, informed=True)
        return msgspec.structs.replace(
            usual,
            layout=self._layout(picks.tobytes()).copy(),
            arm="forced",
            snapshot=self._sequence,
            propensity=1.0 if experiment.propensities else None,
            token_status="overruled" if usual.token_status == "kept" else usual.token_status,
        )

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
                others = self._search.leaving_out(
                    allowed.excluded, tuple(pick for pick in self._withdrawn if pick not in own)
                )
                picks[rows] = self._nearest(pinned, seeds[rows], contexts[rows], others, informed=True)
        return picks

    def _for_control(self, seeds: Hashes, contexts: Codes, allowed: Allowed) -> Ints:
        assert self._control is not None  # there is no pause or share without one
        return self._nearest(self._control, seeds, contexts, allowed, informed=False)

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


def _spelling(key: Key | None) -> bytes:
    """The one spelling of a visitor or an id. It is empty for none, and for a placeholder."""
    if key is None:
        return b""
    return canonical(key if type(key) is str else _text(key, "visitor")).encode("utf-8", "backslashreplace")


def _text(value: object, place: str) -> str:
    if isinstance(value, bool) or not isinstance(value, _KEYS):
        raise InputError(f"{place}: must be text or an integer, not {type(value).__name__}")
    return str(value)
