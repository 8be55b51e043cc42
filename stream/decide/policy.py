"""Which arm a visitor is in, and so which layout they see."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import repeat

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from stream.arrays import Codes, Flags, Hashes
from stream.decide.chooser import Chooser
from stream.decide.contexts import Context
from stream.decide.decision import Decision, TokenStatus
from stream.decide.keys import Key, key_text, random_id, random_ids, spelling
from stream.decide.layouts import layouts_of
from stream.decide.probe import Demoted
from stream.decide.propensity import Propensities
from stream.decide.search import ROUNDS, Exclude
from stream.decide.tokens import Tokens
from stream.errors import InputError
from stream.events.ids import PLACEHOLDERS
from stream.experiment.arm import ArmName
from stream.experiment.file import Layout
from stream.experiment.revisions import share_in_force
from stream.hashing import GOLDEN_RATIO
from stream.records.snapshot import Snapshot

_SHARE_MIXER = 0xD6E8FEB86659FD93  # not the holdout's, so that each share has a fair sample of both arms
_ARMS: tuple[ArmName, ...] = ("bandit", "holdout", "off")


class _Arrays:
    """For one decision at a time. Making and filling new ones would take as long as the search of a small page."""

    def __init__(self, chooser: Chooser) -> None:
        self.seeds, self.contexts = np.zeros(1, np.uint64), chooser.contexts.none.copy()
        self.picks = np.zeros((1, len(chooser.search.slots)), np.int64)
        self.seed, self.codes = self.seeds.data, self.contexts[0].data  # quicker to write than the arrays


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
        experiment, secret = snapshot.experiment, snapshot.secret
        self.snapshot = snapshot
        self._chooser = chooser = Chooser(snapshot, restarts, rounds)
        self._restarts, self._rounds = restarts, rounds
        self._sequence = snapshot.sequence
        self._salt = xxh3_64_intdigest(experiment.name.encode())
        self._layout = layouts_of(chooser.search, tuple(experiment.slots)).of
        self._tokens = Tokens(secret, experiment.name, snapshot.sequence, chooser.search) if secret else None
        self._demoted = Demoted(snapshot, chooser.search) if snapshot.reactions.demoted else None
        self._running = snapshot.state == "running"
        share = share_in_force(snapshot.state, experiment)
        self._share_below = int(share * 2**64) if share < 1 else None
        self._propensities = Propensities(snapshot, chooser) if experiment.propensities else None
        self._spare: list[_Arrays] = []  # those that no thread is using

    def __reduce__(self) -> tuple[Callable[[Snapshot], "Policy"], tuple[Snapshot]]:
        """Its tables are held by numba and cannot be copied, so a copy makes its own."""
        return partial(Policy, restarts=self._restarts, rounds=self._rounds), (self.snapshot,)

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
        id = None if id is None else key_text(id, "id")
        if id is None or id in PLACEHOLDERS:
            id = random_id()
        who, tokens, chooser = spelling(visitor), self._tokens, self._chooser
        # Visitors who are unknown, and so have a placeholder, must not all share one layout.
        seed = xxh3_64_intdigest(who or spelling(id), self._salt)
        allowed = chooser.allowed(exclude) if exclude else chooser.usual
        status: TokenStatus | None = None
        ticket = pin = None
        if token:
            status = "invalid"
            if tokens and (ticket := tokens.read(token, who)):
                status, pin, seed = "replaced", ticket.pin, seed if ticket.seed is None else ticket.seed
        if pin and self._demoted and pin.arm == "bandit" and (gone := self._demoted.among(pin.picks, context)):
            pin.picks, pin.row = [pick for pick in pin.picks if pick not in gone], None
        is_off = self._share_below is not None and seed * _SHARE_MIXER % 2**64 >= self._share_below
        may_pin = self._running and not is_off
        if pin and may_pin and pin.row and allowed.excluded.isdisjoint(pin.picks):
            layout = self._layout(pin.row).copy()
            return Decision(id, layout, pin.arm, pin.snapshot, None, pin.propensity, token, "kept")

        try:
            arrays = self._spare.pop()
        except IndexError:
            arrays = _Arrays(chooser)
        arrays.seed[0], seeds, contexts = seed, arrays.seeds, chooser.contexts.none
        if context:
            chooser.contexts.write(context, arrays.codes)
            contexts = arrays.contexts
        arm: ArmName = "bandit"
        if is_off:
            arm, picks = "off", chooser.for_control(seeds, contexts, allowed)
        elif chooser.holdout_below and seed * GOLDEN_RATIO % 2**64 < chooser.holdout_below:
            arm, picks = "holdout", chooser.for_holdout(seeds, contexts, allowed)
        elif pin and may_pin and pin.arm == arm and self._propensities is None:
            # Losing an image must not change a visitor's discount. But a propensity is that of a whole new draw.
            picks = chooser.completed(pin.picks, seeds, contexts, allowed)
        else:
            picks = chooser.for_bandit(seeds, contexts, allowed, arrays.picks)
        row, propensity = picks.tobytes(), None
        if self._propensities is not None:
            propensity = 1.0 if is_off else self._propensities.of(picks, contexts, allowed)
        self._spare.append(arrays)
        if tokens is None:
            token = None
        elif may_pin:
            token = tokens.issue(arm, row, propensity, who, seed)
        elif ticket:
            status = "overruled"
        else:
            token = tokens.issue("off", b"", None, who, seed)
        return Decision(id, self._layout(row).copy(), arm, self._sequence, None, propensity, token, status)

    def decide_many(
        self,
        visitors: Sequence[Key | None],
        contexts: Sequence[Context | None] | None = None,
        exclude: Exclude | None = None,
        *,
        force: Mapping[str, str] | None = None,
        tokens: Sequence[str | None] | None = None,
    ) -> list[Decision]:
        """What `decide` gives each visitor, in less time. `exclude` and `force` hold for all of them.

        Signing a token takes as long as the rest, so decisions have one only if `tokens` or `force` is given.
        """
        if isinstance(visitors, str):
            raise InputError("visitors: give a list; for one visitor, call decide")
        for name, given in (("context", contexts), ("token", tokens)):
            if given is not None and (isinstance(given, Mapping | str) or len(given) != len(visitors)):
                raise InputError(f"{name}s: give a list with one {name}, or None, for each visitor")
        if force is None and tokens is None:
            return self._decide_batch(visitors, contexts, exclude)
        each = (repeat(None) if given is None else given for given in (contexts, tokens))
        return [
            self.decide(visitor, context, exclude, force=force, token=token)
            for visitor, context, token in zip(visitors, *each, strict=False)
        ]

    def choose(self, seeds: Hashes, context_codes: Codes | None = None) -> Codes:
        """Decisions as arrays, for visitors who take part: it heeds neither the share nor a pause.

        A seed stands for a visitor, and each row has the catalog's codes, context included.
        """
        chooser, seeds = self._chooser, np.ascontiguousarray(seeds, np.uint64)
        if seeds.ndim != 1:
            raise InputError("seeds: give a list with one for each layout wanted")
        contexts = chooser.search.checked(context_codes, len(seeds))
        return chooser.search.codes(chooser.pick(seeds, contexts, chooser.usual), contexts)

    def seeds(self, visitors: Sequence[Key | None], ids: Sequence[str]) -> Hashes:
        """The seeds for which `choose` gives what `decide` gives these visitors and ids."""
        keys = [spelling(visitor) or spelling(id) for visitor, id in zip(visitors, ids, strict=True)]
        return np.fromiter(map(xxh3_64_intdigest, keys, repeat(self._salt)), np.uint64, len(keys))

    def held_out(self, seeds: Hashes) -> Flags:
        """Which of these seeds `choose` puts in the holdout."""
        return self._chooser.held_out(seeds)

    def best(self, context: Context | None = None) -> Layout:
        """The best layout by posterior mean, of those still served; with no context, on average over those seen."""
        return self._layout(self._chooser.best(context).tobytes()).copy()

    def _decide_batch(
        self, visitors: Sequence[Key | None], contexts: Sequence[Context | None] | None, exclude: Exclude | None
    ) -> list[Decision]:
        chooser, ids = self._chooser, random_ids(len(visitors))
        seeds, allowed = self.seeds(visitors, ids), chooser.allowed(exclude)
        codes = chooser.contexts.none.repeat(len(ids), axis=0) if contexts is None else chooser.contexts.many(contexts)
        arm_codes = chooser.held_out(seeds).astype(np.int8)
        if self._share_below is None:
            picks = chooser.pick(seeds, codes, allowed)
        else:
            off = seeds * np.uint64(_SHARE_MIXER) >= np.uint64(self._share_below)
            picks, arm_codes[off] = chooser.for_control(seeds, codes, allowed), _ARMS.index("off")
            picks[~off] = chooser.pick(seeds[~off], codes[~off], allowed)
        rows = picks.view(f"V{picks.itemsize * picks.shape[1]}").ravel().tolist()  # as bytes
        layouts, arms = map(dict.copy, map(self._layout, rows)), map(_ARMS.__getitem__, arm_codes.tolist())
        decisions = list(map(Decision, ids, layouts, arms, repeat(self._sequence)))
        if propensities := self._propensities:
            for made, own, context in zip(decisions, picks, codes, strict=True):
                made.propensity = 1.0 if made.arm == "off" else propensities.of(own, context, allowed)
        return decisions

    def _forced(
        self, force: Mapping[str, str], usual: Decision, context: Context | None, exclude: Exclude | None
    ) -> Decision:
        """The token stays the usual one, so that a forced layout does not outlast its request."""
        picks = self._chooser.forced(force, usual.layout, self._chooser.contexts.many([context]), exclude)
        return msgspec.structs.replace(
            usual,
            layout=self._layout(picks.tobytes()).copy(),
            arm="forced",
            snapshot=self._sequence,
            propensity=None if self._propensities is None else 1.0,
            token_status="overruled" if usual.token_status == "kept" else usual.token_status,
        )
