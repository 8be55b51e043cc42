"""Learns any number of experiments from one pair of topics. The Kafka loop and `Learner` are both faces on it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain

import msgspec
import numpy as np
from msgspec.structs import replace

from stream.arrays import Flags, Ints
from stream.events.arrays import Conversions, Impressions
from stream.events.reader import Reader, Reading
from stream.events.schema import Schema
from stream.experiment.revisions import Apply, Command, Definition, Import, carry_out
from stream.join.join import Join, JoinState
from stream.join.journal import Entry, Journal
from stream.join.rows import NUMBER
from stream.learn.ledger import Ledger
from stream.learn.study import Study, StudyState
from stream.records.counts import Counts
from stream.records.snapshot import Origin, Snapshot, Summary
from stream.records.trials import Trials


class EngineState(msgspec.Struct):
    """All but the studies and the journal."""

    join: JoinState = msgspec.field(default_factory=JoinState)
    rejected: dict[str, int] = {}  # by reason
    foreign: int = 0
    sequences: dict[str, int] = {}  # outlives a reset or a deletion
    last_number: int = 0


class Engine:
    def __init__(self, journal: Journal | None = None) -> None:
        """With a journal it also keeps tallies, and the caller must drain both."""
        self.journal = journal
        self.join = Join(journal)
        self.state = EngineState(self.join.state)
        self.studies: dict[str, Study] = {}
        self.changed: set[str] = set()  # experiments whose own state has changed; the caller empties it
        self.stirred: set[str] = set()  # the same for those with only a new snapshot to give
        self._by_number: dict[int, Study] = {}
        self._schemas: dict[int, Schema] = {}
        self._reader: Reader | None = None
        self._graces_ms: frozenset[int] = frozenset()

    def run(self, command: Command, time_ms: int = 0, table: Callable[[], Trials] | None = None) -> list[str]:
        """Returns what changed, in words. Raises InputError, having changed nothing, to refuse."""
        name, study = command.name, self.studies.get(command.name)
        definition, changes = carry_out(command, study.definition if study else None, time_ms)
        if not changes:
            return changes
        if definition is None:
            del self.studies[name]
        elif study is None or study.definition.era != definition.era:
            again = name in self.state.sequences or (isinstance(command.action, Apply) and command.action.last_sequence)
            ledger = Ledger() if self.journal else None
            self.studies[name] = Study(definition, self._new_number(), ledger, time_ms if again else 0)
        else:
            if isinstance(command.action, Import) and table is not None:
                study.fold(table())
            study.redefine(definition)
        if isinstance(command.action, Apply):
            self.state.sequences[name] = max(self.state.sequences.get(name, 0), command.action.last_sequence)
        self.changed.add(name)
        self._reader = None
        return changes

    def add_impressions(self, records: Sequence[bytes | None], append_ms: Ints | None = None) -> Reading:
        batch, reading = self._ready().impressions(records, append_ms)
        self.add_decoded(batch, None)
        return self._count(reading)

    def add_conversions(self, records: Sequence[bytes | None], append_ms: Ints | None = None) -> Reading:
        batch, reading = self._ready().conversions(records, append_ms)
        self.add_decoded(None, batch)
        return self._count(reading)

    def add_decoded(self, impressions: Impressions | None, conversions: Conversions | None) -> None:
        self._ready()
        if impressions is not None and len(impressions.key):
            self._count_impressions(impressions, self.join.add_impressions(impressions))
        if conversions is not None and len(conversions.key):
            self.join.add_conversions(conversions)
            self.stirred.update(name for name, study in self.studies.items() if self.join.open(study.number)[0])

    def advance(self, watermark_ms: int) -> None:
        self._ready()
        for number, trials, unknown in self.join.advance(watermark_ms):
            study = self._by_number[number]
            study.settle(trials, unknown)
            self.changed.add(study.definition.experiment.name)

    def graces_ms(self) -> frozenset[int]:
        self._ready()
        return self._graces_ms

    def stream_counts(self, counts: Counts) -> Counts:
        """These counts, with those that belong to no one experiment."""
        join = self.join.state
        # After a restart, those that matched an experiment since reset or deleted look as if they were waiting.
        spare = join.conversions - join.matched - join.late_conversions
        waiting = min(self.join.waiting, spare)
        return replace(
            counts,
            waiting=waiting,
            matched=join.matched,
            late_conversions=join.late_conversions,
            unmatched=spare - waiting,
            rejected=sum(self.state.rejected.values()),
            foreign=self.state.foreign,
        )

    def counts(self, name: str) -> Counts:
        study = self.studies[name]
        own = study.counts
        open_trials, open_converted = self.join.open(study.number)
        duplicate = study.received - open_trials - own.converted - own.unconverted - own.unknown - own.late
        return self.stream_counts(replace(own, open=open_trials, open_converted=open_converted, duplicate=duplicate))

    def snapshots(self, names: Collection[str], now_ms: int = 0) -> list[Snapshot]:
        """The next snapshot of each of these experiments."""
        self._ready()
        watermark_ms = self.join.state.watermark_ms
        open_trials = self.join.open_trials() if any(self.studies[name].model.learns_early for name in names) else {}
        snapshots = []
        for name in names:
            study = self.studies[name]
            definition = study.definition
            summary = Summary(
                counts=self.counts(name),
                watermark_ms=watermark_ms or None,
                context_seen={key: dict(seen) for key, seen in study.context_seen.items()},
                delays=study.delays.histogram(),
            )
            snapshot = Snapshot(
                origin=self.next_origin(definition, now_ms),
                experiment=definition.experiment,
                catalog=definition.catalog,
                posterior=study.posterior(open_trials.get(study.number) if summary.counts.open else None, watermark_ms),
                revision=definition.revision,
                shipped=definition.shipped,
                summary=summary,
            )
            snapshots.append(snapshot)
        return snapshots

    def next_origin(self, definition: Definition, now_ms: int) -> Origin:
        name = definition.experiment.name
        self.state.sequences[name] += 1
        return Origin(
            name=name,
            sequence=self.state.sequences[name],
            group=definition.group,
            started_ms=definition.started_ms,
            published_ms=now_ms,
            era=definition.era,
        )

    @classmethod
    def restored(cls, state: EngineState, studies: Iterable[StudyState], entries: Iterable[Entry]) -> "Engine":
        engine = cls(Journal())
        engine.state = state
        engine.studies = {study.definition.experiment.name: Study.restored(study) for study in studies}
        engine._ready()
        engine.join.restore(state.join, entries)
        for study in engine.studies.values():  # zero, unless the journal was lost
            study.counts.unknown += study.counts.open - engine.join.open(study.number)[0]
        engine.changed.update(engine.studies)
        return engine

    def _ready(self) -> Reader:
        """Brings reader and join up to date, once however many commands have come."""
        if self._reader is None:
            self._by_number = {study.number: study for study in self.studies.values()}
            definitions = {number: study.definition for number, study in self._by_number.items()}
            self._schemas = {number: self._schema(number, definition) for number, definition in definitions.items()}
            self._reader = Reader(self._schemas, {number: study.since_ms for number, study in self._by_number.items()})
            spans = {n: (d.experiment.window_ms, d.experiment.grace_ms) for n, d in definitions.items()}
            self.join.configure(spans)
            self._graces_ms = frozenset(grace_ms for _, grace_ms in spans.values())
        return self._reader

    def _schema(self, number: int, definition: Definition) -> Schema:
        known = self._schemas.get(number)
        return (
            known
            if known and known.experiment is definition.experiment
            else Schema(definition.experiment, definition.catalog)
        )

    def _new_number(self) -> int:
        """Numbers go round, so that the journal's rows of a dropped experiment are long gone before one returns."""
        taken = {study.number for study in self.studies.values()}
        numbers = chain(range(self.state.last_number + 1, NUMBER + 1), range(1, NUMBER + 1))
        self.state.last_number = next(number for number in numbers if number not in taken)
        return self.state.last_number

    def _count(self, reading: Reading) -> Reading:
        for error in reading.rejected.values():
            self.state.rejected[error.reason] = self.state.rejected.get(error.reason, 0) + 1
        self.state.foreign += reading.foreign
        self.stirred.update(self.studies if reading.rejected else ())
        return reading

    def _count_impressions(self, batch: Impressions, late: Flags) -> None:
        numbers = np.broadcast_to(batch.experiment, late.shape)
        received = np.bincount(numbers)
        too_late = np.bincount(numbers[late], minlength=len(received))
        bare = np.bincount(numbers[self._ready().lack_context(batch.codes, numbers)], minlength=len(received))
        for number in np.flatnonzero(received).tolist():
            study = self._by_number[number]
            study.received += int(received[number])
            study.counts.late += int(too_late[number])
            study.counts.without_context += int(bare[number])
            self.changed.add(study.definition.experiment.name)
