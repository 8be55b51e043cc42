"""A learner's checkpoint: a head for its group, and for each experiment its state and its model's.

None of them grows with traffic. Open windows are in the journal, aliases and past orders in the visitor journal, and
settled trials in the trials topic.
"""

import secrets
from typing import Literal, TypeAlias, TypeVar

import msgspec
from msgspec import field

from stream.arrays import Packed
from stream.experiment.spans import MAX_TIME_MS
from stream.records.counts import Counts
from stream.records.definitions import StoredCatalog, StoredDefinition, StoredGoal, StoredModel
from stream.records.envelope import read, seal
from stream.records.health import HealthState
from stream.records.reactions import FallWatchState, LatenessState, ReactorState
from stream.records.trial_index import TrialIndex
from stream.records.withdrawals import EvidenceState, GuardrailsState

T = TypeVar("T")

Cause: TypeAlias = Literal["lost", "stopped", "late"]  # what happened to the conversions
Outage: TypeAlias = tuple[int, int, Cause]  # with the span of trials whose outcome is unknown for it


class Window(msgspec.Struct, frozen=True, array_like=True):
    lane: int  # what the join's rows call this window of this experiment
    from_ms: int  # it holds for impressions dated from then on
    window_ms: int
    last_old_ms: int = 0  # those that were already open keep the window before, and none is dated after this


class Timing(msgspec.Struct):
    """One experiment's rules, as the join has them."""

    windows: list[Window]  # oldest first; an earlier one is kept until its trials are gone
    grace_ms: int
    skew_ms: int
    closed_ms: int = 0  # windows that end before this have closed, though a grace raised since would leave them open
    metrics: list[str | None] = field(default_factory=lambda: [""])  # the goal's, then the catalog's; None if retired
    valued: bool = False  # whether the goal has a value


class RememberedState(msgspec.Struct):
    """See join/remembered.py."""

    expired_ms: int = 0  # rows dated before this are too old to matter
    forgotten_ms: int = 0  # rows dated before this were dropped to save memory
    unjournalled: bytes = b""  # the latest changes, until there are enough for a record of the visitor journal


class AliasesState(msgspec.Struct):
    table: RememberedState = field(default_factory=RememberedState)
    decided_ms: int = 0  # aliases dated before this have been accepted or refused for good
    accepted: int = 0  # with those that are yet to be decided
    duplicate: int = 0
    refused: int = 0
    shared_ids: int = 0  # how often an id was found to be shared


class JoinState(msgspec.Struct):
    """The part of a join that its journal does not hold."""

    timings: dict[int, Timing] = {}  # by the experiment's number
    last_lane: int = 0
    metric_codes: dict[str, int] = {}  # what the join's rows call each metric
    last_metric_code: int = 0
    watermark_ms: int = 0
    latest_ms: int = 0  # no event so far is dated after this
    keep_journal_until_ms: int = 0  # rows journalled before a grace was raised are needed for longer than they said
    forgotten_ms: int = 0  # conversions dated before this were dropped to save memory, unless an open trial had them
    floods: int = 0  # how often that happened
    conversions: int = 0
    matched: int = 0
    late_conversions: int = 0
    duplicate_conversions: int = 0
    aliases: AliasesState = field(default_factory=AliasesState)
    orders: RememberedState = field(default_factory=RememberedState)


class GroupState(msgspec.Struct):
    join: JoinState = field(default_factory=JoinState)
    rejected: dict[str, int] = {}  # by reason
    foreign: int = 0
    unheeded: int = 0
    metrics: dict[str, int] = {}  # conversions by name: every metric that is heeded, and some others
    sequences: dict[str, int] = {}  # each experiment's last snapshot number, which outlives a reset
    exact_ids_until_ms: int = 0  # until then, windows that 0.1.0 opened may be waiting under ids as they were spelled
    secret: bytes = field(default_factory=secrets.token_bytes)  # each experiment's is derived from it
    lateness: LatenessState = field(default_factory=LatenessState)


class CommandsState(msgspec.Struct):
    topic_id: str = ""
    offset: int = 0
    owners: dict[str, str] = {}  # the group of every experiment, this group's or not
    salt: str = ""  # in every era, so that commands replayed after losing the checkpoints start a new one
    set_aside: dict[str, tuple[int, str]] = {}  # by experiment, when and why its last command was not carried out
    versions: dict[str, int] = {}  # of this group's experiments and the others'; see `version_after`


class JournalState(msgspec.Struct):
    offset: int = 0  # at or before the first record needed
    first: int = 0  # keys have a serial number, so that a missing record is noticed
    next: int = 0
    writers: list[tuple[int, str]] = []  # from this serial number on, records are by this leader
    gaps: int = 0


class Head(msgspec.Struct):
    group: GroupState = field(default_factory=GroupState)
    commands: CommandsState = field(default_factory=CommandsState)
    journal: JournalState = field(default_factory=JournalState)
    progress: msgspec.Raw = msgspec.Raw(b"\x80")  # the input consumer's own state; at first an empty map
    attempts: dict[str, list[str]] = {}  # the processes that began each piece of work that is not yet finished
    visitor_journal: JournalState = field(default_factory=JournalState)


class Run(msgspec.Struct, array_like=True):
    """A stretch of trials with no quick conversion."""

    start_ms: int
    end_ms: int
    proven: bool  # late conversions dated in it can be taken to be its own
    late: int = 0  # how many there were


class Bucket(msgspec.Struct, array_like=True):
    """What happened in a short span of time."""

    converted: int = 0  # trials
    unchecked: int = 0  # conversions that came lately, when their trials were no longer remembered
    unchecked_at_ms: int = 0  # the watermark when the last of them came
    missed: int = 0  # trials that settled before their conversion came
    missed_at_ms: int = 0
    first_ms: int = MAX_TIME_MS  # of those trials
    last_ms: int = 0


class OutagesState(msgspec.Struct):
    """See learn/outages.py."""

    found: list[Outage] = []
    tracker: list[float] = []
    visitors: bytes = b""
    runs: list[Run] = []
    buckets: dict[int, Bucket] = {}  # by their start


class ExperimentState(msgspec.Struct):
    definition: StoredDefinition
    number: int  # its name in the join; a reset takes a new one
    since_ms: int  # impressions appended before this were for an earlier experiment of its name
    first_sizes: tuple[int, ...]  # of its catalog, when its record of trials began
    received: int = 0  # usable impressions, whatever became of them
    counts: Counts = field(default_factory=Counts)
    by_metric: dict[str, int] = {}  # settled trials in which each signal or guardrail's metric happened
    latest_ms: int = 0  # the time of its latest settled trial
    edition: int = 0  # raised whenever what was learned has to be learned again
    fault: str | None = None  # why it is set aside
    outages: OutagesState = field(default_factory=OutagesState)
    dropped_context: list[tuple[str, str | None, int]] = []
    counters: dict[str, tuple[int, int]] = {}  # for metrics: what each last was, and by how much it has ever fallen
    index: TrialIndex = TrialIndex()
    superseded: list[int] = []  # pages to delete once no snapshot names them
    guardrails: GuardrailsState = field(default_factory=GuardrailsState)
    health: HealthState = field(default_factory=HealthState)
    fall_watch: FallWatchState = field(default_factory=FallWatchState)
    reactor: ReactorState = field(default_factory=ReactorState)
    spellings: dict[str, dict[int, str]] = {}  # of common texts, by key and reading


class LeftOut(msgspec.Struct):
    """Settled trials that are not learned from."""

    ignored: int = 0
    capped: int = 0
    unknown_converted: int = 0
    unknown_unconverted: int = 0
    value: float = 0.0  # of the ignored and unknown trials, but not of tables


class BinningState(msgspec.Struct):
    """See learn/binning.py."""

    reservoir: dict[str, Packed]
    settled: StoredCatalog
    with_open: StoredCatalog
    settled_trials: int
    with_open_trials: int
    spellable: list[int]


class TrainerState(msgspec.Struct):
    """A model, and how far into the record of trials it has read."""

    era: str
    edition: int
    position: int
    sizes: tuple[int, ...]
    settings: StoredModel
    window_ms: int
    model: dict[str, Packed]
    delays: dict[str, Packed]
    visitors: dict[str, Packed]
    context_seen: dict[str, dict[str, int]]
    by_arm: list[list[int]]
    left_out: LeftOut = field(default_factory=LeftOut)
    unconverged: int = 0
    guardrails: EvidenceState | None = None
    goal: StoredGoal = field(default_factory=StoredGoal)  # not the experiment's, while a successor relearns
    signal_delays: dict[int, dict[str, Packed]] = {}  # by index in the catalog's metrics
    bins: StoredCatalog = field(default_factory=StoredCatalog)  # those that the model has
    binning: BinningState | None = None


def checkpoint_record(part: Head | ExperimentState | TrainerState) -> bytes:
    return seal("checkpoint", 2, part)


def read_checkpoint(data: bytes, shape: type[T]) -> T:
    return read("checkpoint", data, shape)
