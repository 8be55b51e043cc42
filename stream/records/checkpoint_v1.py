"""The checkpoint of 0.1.0, and its translation into today's."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from stream.arrays import Packed
from stream.records.checkpoint import (
    CommandsState,
    ExperimentState,
    GroupState,
    Head,
    JoinState,
    JournalState,
    OutagesState,
    Timing,
    TrainerState,
    Window,
    read_checkpoint,
)
from stream.records.counts import Counts
from stream.records.definitions import StoredDefinition
from stream.records.envelope import decode


class Checkpoint(NamedTuple):
    head: Head
    experiments: list[ExperimentState]
    trainers: dict[str, TrainerState]


class _Join(msgspec.Struct):
    watermark_ms: int
    conversions: int
    matched: int
    late_conversions: int
    floods: int
    blind: list[tuple[int, int]]  # times from which conversions were lost, both ends included


class _Engine(msgspec.Struct):
    join: _Join
    rejected: dict[str, int]
    foreign: int
    sequences: dict[str, int]
    last_number: int


class _Head(msgspec.Struct):
    engine: _Engine
    progress: msgspec.Raw
    commands: CommandsState
    parts: dict[str, int]  # how many records each experiment's state takes
    journal_offset: int
    journal_first: int
    journal_next: int
    journal_writers: list[tuple[int, str]]
    journal_gaps: int


class _Study(msgspec.Struct):
    definition: StoredDefinition
    number: int
    since_ms: int
    received: int
    counts: Counts
    context_seen: dict[str, dict[str, int]]
    by_arm: list[list[int]]
    model: dict[str, Packed]
    delays: dict[str, Packed]
    visitors: dict[str, Packed]


class _Partition(msgspec.Struct):
    seen_ms: int


class _Topic(msgspec.Struct):
    partitions: list[_Partition]


class _Progress(msgspec.Struct):
    topics: dict[str, _Topic]


def translated(records: Mapping[str, bytes]) -> Checkpoint:
    """From the topic's latest value for each key. The experiments have no trials yet: their tallies become those."""
    old = read_checkpoint(records["head"], _Head)
    studies = {
        name: read_checkpoint(b"".join(records.get(f"study/{name}/{n}", b"") for n in range(parts)), _Study)
        for name, parts in old.parts.items()
    }
    engine, timings = old.engine, {study.number: _timing(study) for study in studies.values()}
    topics = decode("checkpoint", bytes(old.progress), _Progress).topics.values()
    seen_ms = max((partition.seen_ms for topic in topics for partition in topic.partitions), default=0)
    latest_ms = seen_ms + max((timing.grace_ms for timing in timings.values()), default=0)
    join = JoinState(timings, engine.last_number, watermark_ms=engine.join.watermark_ms, latest_ms=latest_ms)
    join.floods = engine.join.floods
    join.conversions, join.matched = engine.join.conversions, engine.join.matched
    join.late_conversions = engine.join.late_conversions
    longest_ms = max((timing.windows[0].window_ms for timing in timings.values()), default=0)
    group = GroupState(join, engine.rejected, engine.foreign, sequences=engine.sequences)
    group.exact_ids_until_ms = latest_ms + longest_ms
    journal = JournalState(
        old.journal_offset, old.journal_first, old.journal_next, old.journal_writers, old.journal_gaps
    )
    return Checkpoint(
        Head(group, old.commands, journal, old.progress.copy()),
        [_experiment(study, timings[study.number], engine.join.blind) for study in studies.values()],
        {name: _trainer(study, timings[study.number]) for name, study in studies.items()},
    )


def _timing(study: _Study) -> Timing:
    experiment = study.definition.opened().experiment
    return Timing([Window(study.number, 0, experiment.window_ms)], experiment.grace_ms, experiment.clock_skew_ms)


def _experiment(study: _Study, timing: Timing, lost: list[tuple[int, int]]) -> ExperimentState:
    window_ms = timing.windows[0].window_ms
    outages = OutagesState([(start - window_ms, end + timing.skew_ms + 1, "lost") for start, end in lost])
    sizes = study.definition.catalog.opened().sizes
    return ExperimentState(
        study.definition, study.number, study.since_ms, sizes, study.received, study.counts, outages=outages
    )


def _trainer(study: _Study, timing: Timing) -> TrainerState:
    return TrainerState(
        era=study.definition.era,
        edition=0,
        position=0,
        sizes=study.definition.catalog.opened().sizes,
        settings=study.definition.experiment.model,
        window_ms=timing.windows[0].window_ms,
        model=study.model,
        delays=study.delays,
        visitors=study.visitors,
        context_seen=study.context_seen,
        by_arm=study.by_arm,
    )
