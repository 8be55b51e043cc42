"""All that passes from the learner to the workers, and to the commands that only read.

A snapshot is stored as version 1, which workers of 0.1.0 serve, unless it has a goal, guardrails, propensities, binned
keys, a share or a withdrawn variant, or is shipped by context. They take a pause for a shipped control.
"""

from collections.abc import Mapping
from functools import cached_property, lru_cache
from itertools import chain, repeat
from typing import Annotated, NamedTuple, TypeAlias

import msgspec

from stream.arrays import Array
from stream.errors import FormatError, InputError, suggest
from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.experiment.file import Experiment, Layout
from stream.experiment.revisions import State, state_of
from stream.experiment.shipping import ContextLayout, RuleContext, check_shipped, unlisted
from stream.experiment.spans import Span
from stream.records.checkpoint import Outage
from stream.records.counts import CappedValues, Counts
from stream.records.definitions import Additions, StoredCatalog, StoredExperiment
from stream.records.envelope import read, seal
from stream.records.health import Finding, OpenCounts
from stream.records.posterior import Posterior, StoredPosterior
from stream.records.reactions import Reactions
from stream.records.secret import Secret
from stream.records.trial_index import TrialIndex
from stream.records.withdrawals import ControlTraffic, Withdrawal, as_served

# A topic, the time up to which it has been read, and whether that holds the watermark back.
SourceProgress: TypeAlias = tuple[str, int, bool]


class Origin(msgspec.Struct, frozen=True, kw_only=True):
    """Who published a snapshot, and when."""

    name: str
    sequence: int
    group: str = ""
    started_ms: int = 0  # when the experiment was first applied; orders snapshots should Kafka be wiped
    published_ms: int = 0
    era: str = ""  # changes when the experiment is reset; tells its trials from those before

    def follows(self, other: "Origin") -> bool:
        return (self.started_ms, self.sequence) > (other.started_ms, other.sequence)


class CommandsRead(NamedTuple):
    """The learner had dealt with every record of the commands topic before this offset."""

    topic_id: str
    offset: int


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """What the learner has seen so far."""

    counts: Counts = msgspec.field(default_factory=Counts)
    watermark_ms: int | None = None
    context_seen: dict[str, dict[str, int]] = {}  # impressions by context key and value; "" is "none"
    delays: list[tuple[int, int]] = []  # settled conversions by delay: (bin's upper end in ms, how many)
    dropped_context: list[tuple[str, str | None, int]] = []  # key, value (None if the key is undeclared), how often
    metrics_seen: dict[str, int] = {}  # the group's conversions by metric: this experiment's, and the commonest others
    by_metric: dict[str, int] = {}  # settled trials in which each signal or guardrail's metric happened
    shipped_spans: tuple[Span, ...] = ()  # when the bandit was off; while it is, the last has no end
    shares: tuple[tuple[int, float], ...] = ()  # from when each share of the visitors took part; 0 in a pause
    unconverged: int = 0  # fits that stopped at their limit of steps
    relearned: float | None = None  # while the posterior is behind the trials, the share of them that has been read
    set_aside: str | None = None  # why the learner has stopped work on the experiment
    notices: list[str] = []  # what is wrong with the group's commands
    sources: list[SourceProgress] = []  # those that `ingest` relays to the group
    capped_values: CappedValues | None = None  # for a goal with a value
    health: list[Finding] = []
    open_counts: OpenCounts | None = None
    shared_ids: int = 0  # how often the group has found a visitor id to be shared by a crowd


class TrialRecord(msgspec.Struct, frozen=True):
    """Where the experiment's trials are, and which of them do not count."""

    index: TrialIndex = TrialIndex()
    ignored: tuple[Span, ...] = ()
    outages: tuple[Outage, ...] = ()


class _Pause(msgspec.Struct, frozen=True):
    shipped: Layout | None  # what was shipped before it; the body's `shipped` is the control meanwhile


class _Body(msgspec.Struct, frozen=True):
    experiment: StoredExperiment
    catalog: StoredCatalog
    posterior: StoredPosterior
    revision: int
    shipped: Layout | None
    summary: Summary
    additions: Additions = Additions()
    trials: TrialRecord | None = None
    withdrawn: tuple[Withdrawal, ...] = ()
    control_traffic: ControlTraffic = ControlTraffic()
    shipped_by_context: list[list[int]] = []  # as rows of the catalog's codes: names might not fit beside the weights
    shipped_unlisted: list[RuleContext] = []  # for each of those rules, what it asks of number and text keys
    pause: _Pause | None = None
    commands_read: CommandsRead | None = None
    secret: Annotated[bytes, msgspec.Meta(max_length=32)] = b""
    reactions: Reactions = Reactions()


class _Head(msgspec.Struct, frozen=True):
    origin: Origin


class _Record(msgspec.Struct, frozen=True):
    origin: Origin
    body: _Body | None  # None says that the experiment was deleted


class Snapshot(msgspec.Struct, frozen=True, kw_only=True, eq=False, dict=True):
    origin: Origin
    experiment: Experiment
    catalog: Catalog
    posterior: Posterior
    revision: int = 1
    shipped: Layout | None = None  # for everyone who matches no rule of `shipped_by_context`
    shipped_by_context: tuple[ContextLayout, ...] = ()  # the first that matches counts
    summary: Summary = msgspec.field(default_factory=Summary)
    trials: TrialRecord | None = None  # None if a learner of 0.1.0 published it
    withdrawn: tuple[Withdrawal, ...] = ()  # by a guardrail or by hand, oldest first
    control_traffic: ControlTraffic = ControlTraffic()
    reactions: Reactions = Reactions()  # to falls in conversions
    paused: bool = False  # everyone sees the control, whatever is shipped
    commands_read: CommandsRead | None = None  # None unless a learner of this release published it to Kafka
    secret: Secret | None = None  # signs tokens

    @property
    def state(self) -> State:
        return state_of(self.paused, self.shipped)

    @property
    def sequence(self) -> int:
        return self.origin.sequence

    @property
    def counts(self) -> Counts:
        return self.summary.counts

    @cached_property
    def served(self) -> Experiment:
        """The experiment without its withdrawn variants. A shipped layout is served whether or not it has any."""
        return as_served(self.experiment, self.withdrawn)

    @cached_property
    def features(self) -> Features:
        return _features(self.catalog, self.experiment.model.interactions)

    def probability(self, layout: Mapping[str, str], context: Mapping[str, object] | None = None) -> float:
        """The posterior's conversion rate. A missing or undeclared context value adds no weight."""
        return float(self.posterior.rates(self._active(layout, context))[0])

    def value(self, layout: Mapping[str, str], context: Mapping[str, object] | None = None) -> float:
        """The expected value for each trial, after capping, in the unit of most amounts. 0 before the first order."""
        if not self.experiment.goal.value:
            raise InputError("goal.value: is not set, so amounts are not learned; set it, or use `probability`")
        active, parts = self._active(layout, context), self.posterior.value
        return 0.0 if parts is None else float(parts.values(active)[0])

    def _active(self, layout: Mapping[str, str], context: Mapping[str, object] | None) -> Array:
        slots = {column.name: column for column in self.catalog.columns if column.is_slot}
        for slot, variant in layout.items():
            if slot not in slots:
                raise InputError(f"layout: {slot!r} is not a slot; {suggest(slot, slots)}")
            if variant not in slots[slot].values:
                hint = suggest(str(variant), slots[slot].values)
                raise InputError(f"layout.{slot}: {variant!r} is not a variant; {hint}")
        for slot, column in slots.items():
            if column.required and slot not in layout:
                raise InputError(f"layout: slot {slot!r} is missing")
        return self.features.active(self.catalog.encode(layout, context)[None])

    def to_bytes(self) -> bytes:
        body = _Body(
            experiment=StoredExperiment.of(self.experiment),
            catalog=StoredCatalog.of(self.catalog),
            posterior=self.posterior.stored(),
            revision=self.revision,
            shipped=self.experiment.control_layout if self.paused else self.shipped,
            pause=_Pause(self.shipped) if self.paused else None,
            commands_read=self.commands_read,
            secret=self.secret.key if self.secret else b"",
            summary=self.summary,
            additions=Additions.of(self.experiment),
            trials=self.trials,
            withdrawn=self.withdrawn,
            control_traffic=self.control_traffic,
            shipped_by_context=[self._listed_codes(rule) for rule in self.shipped_by_context],
            shipped_unlisted=[unlisted(self.experiment, rule.context) for rule in self.shipped_by_context],
            reactions=self.reactions,
        )
        is_new = body.additions.matter_to_workers or body.shipped_by_context or body.withdrawn or self.catalog.bins
        version = 2 if is_new else 1
        return seal("snapshot", version, _Record(self.origin, body))

    def _listed_codes(self, rule: ContextLayout) -> list[int]:
        codes = self.catalog.encode(rule.layout, rule.context)
        codes[self.catalog.binned_places] = 0
        return list(codes.tolist())

    @classmethod
    def from_bytes(cls, data: bytes) -> "Snapshot":
        """Raises FormatError, a ValueError, for anything but a whole snapshot of a known format."""
        origin, snapshot = read_record(data)
        if snapshot is None:
            raise FormatError(f"not a snapshot: it says that {origin.name!r} was deleted")
        return snapshot


def read_origin(data: bytes | None) -> Origin:
    """Whose record it is, at a small part of the cost of `read_record`. Raises FormatError."""
    return read("snapshot", data, _Head).origin


def read_record(data: bytes | None) -> tuple[Origin, Snapshot | None]:
    """A record of the snapshot topic: a snapshot, or None for a deleted experiment. Raises FormatError."""
    record = read("snapshot", data, _Record)
    body = record.body
    if body is None:
        return record.origin, None
    shipped = body.pause.shipped if body.pause else body.shipped
    try:
        experiment = body.experiment.opened(body.additions)
        catalog = body.catalog.opened().with_goal_of(experiment)
        if catalog.extended(experiment) != catalog or record.origin.name != experiment.name:
            raise InputError("its names do not fit its experiment")
        parts = zip(
            map(catalog.decode, body.shipped_by_context), chain(body.shipped_unlisted, repeat({})), strict=False
        )
        rules = tuple(ContextLayout({**listed, **others}, layout) for (layout, listed), others in parts)
        if shipped is not None or rules:
            check_shipped(experiment, shipped or {}, rules, "shipped")
        if body.pause and experiment.control_layout is None:
            raise InputError("it is paused, and has no control")
        for each in body.withdrawn:
            experiment.check_choices({each.slot: each.variant}, "withdrawn")
    except InputError as error:
        raise FormatError(f"not a readable snapshot: {error}") from None
    return record.origin, Snapshot(
        origin=record.origin,
        experiment=experiment,
        catalog=catalog,
        posterior=Posterior.restore(body.posterior, _features(catalog, experiment.model.interactions).size),
        revision=body.revision,
        shipped=shipped,
        paused=body.pause is not None,
        commands_read=body.commands_read,
        secret=Secret(body.secret) if body.secret else None,
        shipped_by_context=rules,
        summary=body.summary,
        trials=body.trials,
        withdrawn=body.withdrawn,
        control_traffic=body.control_traffic,
        reactions=body.reactions,
    )


def deletion_record(origin: Origin) -> bytes:
    return seal("snapshot", 1, _Record(origin, None))


# Snapshots arrive every second and their names seldom change.
_features = lru_cache(maxsize=1024)(Features)
